"""Finds the costliest operators and modules, by running a few steps under torch.profiler."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.autograd import DeviceType  # type: ignore[attr-defined]
from torch.nn import Module
from torch.profiler import ProfilerActivity, record_function

from dlnb.core.patches import Patches
from dlnb.profiler.torch_internals import OPERATORS

_LISTED = 8
_PREFIX = "dlnb::"
_LOG_LEVEL = "KINETO_LOG_LEVEL"


class OperatorProfiler:
    def __init__(self, user_has_profiler: bool) -> None:
        if OPERATORS.is_profiling() or user_has_profiler:
            raise RuntimeError("torch.profiler is running already")
        self._on_gpu = torch.cuda.is_initialized()
        self._names: dict[int, str] = {}
        activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * self._on_gpu]
        config = OPERATORS.config(profile_all_threads=True)  # A pipeline's stages run in threads of their own.
        with warnings.catch_warnings(action="ignore"), _quietly():
            self._profiler = torch.profiler.profile(activities=activities, experimental_config=config)
            self._profiler.start()

    def label(self, module: Module, call: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a module's call, so that torch.profiler lists it under its path in the outermost module."""
        if torch.jit.is_tracing():  # type: ignore[attr-defined]
            return call  # A label would become part of the traced graph.
        if id(module) not in self._names:
            for path, part in module.named_modules():
                self._names.setdefault(id(part), f"{path} ({type(part).__name__})" if path else type(part).__name__)

        def labelled(*args: Any, **keywords: Any) -> Any:
            with record_function(_PREFIX + self._names[id(module)]):
                return call(*args, **keywords)

        return labelled

    def stop(self) -> None:
        with warnings.catch_warnings(action="ignore"):
            self._profiler.stop()

    def tables(self, steps: int) -> dict[str, Any]:
        """Each row has a name, its calls in a step, and its seconds in a step without those of nested calls."""
        with warnings.catch_warnings(action="ignore"):
            events = [event for event in self._profiler.events() if event.device_type == DeviceType.CPU]
        kind = "device" if self._on_gpu else "cpu"
        operators: dict[str, list[float]] = {}
        modules: dict[str, list[float]] = {}

        def add(table: dict[str, list[float]], name: str, calls: int, microseconds: float) -> None:
            row = table.setdefault(name.removeprefix(_PREFIX), [0, 0])
            row[0], row[1] = row[0] + calls / steps, row[1] + microseconds / 1e6 / steps

        for event in events:
            if event.name.startswith(_PREFIX):
                add(modules, event.name, 1, total := getattr(event, f"{kind}_time_total"))
                parent = event.cpu_parent
                while parent and not parent.name.startswith(_PREFIX):
                    parent = parent.cpu_parent
                if parent:
                    add(modules, parent.name, 0, -total)
            elif not event.name.startswith(("autograd::engine", "enumerate(", "Optimizer.")):
                add(operators, event.name, 1, getattr(event, f"self_{kind}_time_total"))
        return {"steps": steps, "on_gpu": self._on_gpu, "operators": _top(operators), "modules": _top(modules)}


def user_profilers(patches: Patches) -> set[int]:
    """Collects the ids of the user's profilers. A scheduled one is off while it waits, so only `step` reveals it."""
    seen: set[int] = set()
    plain = torch.profiler.profile.step

    def step(profiler: Any) -> None:
        seen.add(id(profiler))
        plain(profiler)

    patches.wrap(torch.profiler.profile, "step", step)
    return seen


@contextmanager
def _quietly() -> Iterator[None]:
    """Keeps torch's tracer from logging into the cell. The tracer reads this variable when it first starts."""
    ours = _LOG_LEVEL not in os.environ
    os.environ.setdefault(_LOG_LEVEL, "6")
    try:
        yield
    finally:
        if ours:
            del os.environ[_LOG_LEVEL]


def _top(table: dict[str, list[float]]) -> list[list[Any]]:
    rows = sorted(table.items(), key=lambda row: -row[1][1])[:_LISTED]
    return [[name, calls, seconds] for name, (calls, seconds) in rows if seconds > 0]
