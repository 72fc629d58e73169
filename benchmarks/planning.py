"""The schedules against their theory, and the planner's predictions against runs."""

import statistics
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

import dlnb
from benchmarks.models import workloads
from benchmarks.speed import DEVICES, by_hand
from benchmarks.timing import Stopwatch, print_table

_NAP = 0.02  # Seconds, for each of a layer's three jobs.
_NAPS: list[float] = []


def _nap() -> None:
    start = time.perf_counter()
    time.sleep(_NAP)
    _NAPS.append(time.perf_counter() - start)  # A sleep lasts longer than it was asked to.


class _Nap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        _nap()
        return gradient


class Sleeper(nn.Module):
    """Sleeps for its output, for its input's gradient and for its weight's, so it needs no core."""

    def __init__(self, first: bool) -> None:
        super().__init__()
        self.weight, self.first = nn.Parameter(torch.ones(4)), first

    def forward(self, x: Tensor) -> Tensor:
        _nap()
        weight = _Nap.apply(self.weight)
        return x * _Nap.apply(weight) if self.first else _Nap.apply(x) * weight


def idle() -> None:
    """By the run's timeline, and by the stricter count in which all but the layers' sleep is idle."""
    stages, chunks = 8, 32
    theories = {
        "gpipe": (stages - 1) / (chunks + stages - 1),
        "1f1b": (stages - 1) / (chunks + stages - 1),
        "interleaved": (stages / 2 - 1) / (2 * chunks + stages / 2 - 1),
        "zero-bubble": (stages - 1) / (3 * chunks + stages - 1),
    }
    rows = []
    for schedule, theory in theories.items():
        model = nn.Sequential(*(Sleeper(not number) for number in range(stages)))
        data = Stopwatch((torch.randn(chunks, 4), torch.randn(chunks, 4)), steps=3, warm_up=1)
        layout = {"balance": [1] * stages, "chunks": chunks, "schedule": schedule, "recompute": "never"}
        run = dlnb.fit(model, data, loss="mse", devices="cpu", progress=False, **layout)
        with run._view._live.current() as board:
            plan, measured = run.plan, statistics.median(share for _, share in board._stages._recent)
        asleep = sum(_NAPS[-3 * (3 * chunks * stages) :]) / 3  # In each of the three timed steps.
        awake = 1 - asleep / plan.lanes / data.seconds_per_step
        rows.append([f"`{schedule}`", *(f"{share:.1%}" for share in (theory, plan.forecast.idle, measured, awake))])
    print_table(["Idle share", "Theory", "Predicted", "Measured", "All but sleep"], rows)


def predictions() -> None:
    def rows() -> Iterator[list[object]]:
        layouts = {
            "auto": {},
            "two stages": {"devices": DEVICES},
            "two stages, `always`": {"devices": DEVICES, "chunks": 8, "recompute": "always"},
        }
        for name, work in workloads().items():
            plain = statistics.median(by_hand(work) for _ in range(3))
            for label, layout in layouts.items():
                seconds, planning = [], []
                for _ in range(3):
                    model, data, start = work.make(), Stopwatch(work.batch, 6), time.perf_counter()
                    plan = dlnb.plan(model, [work.batch], loss="cross_entropy", **layout)
                    planning.append((time.perf_counter() - start) / plain)
                    dlnb.fit(model, data, loss="cross_entropy", progress=False, **layout)
                    seconds.append(plan.forecast.seconds / data.seconds_per_step - 1)
                yield [
                    name,
                    label,
                    ", ".join(f"{error:+.0%}" for error in sorted(seconds)),
                    f"{statistics.median(planning):.0f}",
                ]

    print_table(
        [
            "Model",
            "Plan",
            "Error in the step's time",
            "Planning time, in steps of the plain loop",
        ],
        rows(),
    )
