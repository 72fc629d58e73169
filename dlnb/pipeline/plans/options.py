"""Checks the arguments of `fit` that fix parts of the plan, such as `stages`, `chunks` and `memory`."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from dlnb.core.checks import positive, whole
from dlnb.core.errors import BadType, BadValue, one_of
from dlnb.core.units import parse_size
from dlnb.pipeline.common import devices as known_devices
from dlnb.pipeline.common import disk
from dlnb.pipeline.plans import plan
from dlnb.pipeline.plans import schedule as schedules
from dlnb.pipeline.plans.topology import Topology

_PRECISIONS = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


def _is_auto(value: Any) -> bool:
    return value is None or (isinstance(value, str) and value == "auto")


def _choice_or_auto(name: str, value: Any, choices: tuple[str, ...]) -> str | None:
    return None if _is_auto(value) else one_of(name, value, ("auto", *choices))


@dataclass(frozen=True)
class PlanOptions:
    """The parts of the plan that the user gave. The planner chooses each part that is None."""

    stages: int | None
    balance: tuple[int, ...] | None
    starts: tuple[str, ...]  # The modules that begin stages, if `balance` was given as names.
    chunks: int | None
    schedule: str | None
    recompute: str | None
    devices: tuple[torch.device, ...] | None
    memory: int | None
    precision: torch.dtype | None
    chunks_given: bool  # False also if `chunks` repeats the planner's own choice, as a resume does.
    earlier_chunks: int | None = None  # The `chunks` of the earlier call that this call continues.
    topology: Topology | None = None  # The processes of a distributed run.
    offload: Path | bool = True  # Whether a plan may offload, or the folder for that.
    host_memory: int | None = None

    @classmethod
    def of(cls, given: SimpleNamespace) -> "PlanOptions":
        precision = given.precision
        if precision is not None and precision not in (torch.bfloat16, torch.float16):
            precision = None if precision is torch.float32 else _PRECISIONS[one_of("precision", precision, _PRECISIONS)]
        if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
            raise BadValue("An autocast around the call would not reach every stage. Give `precision` instead.")
        options = cls(
            stages=None if _is_auto(given.stages) else whole("stages", given.stages),
            balance=None,
            starts=(),
            chunks=None if _is_auto(given.chunks) else whole("chunks", given.chunks),
            schedule=_choice_or_auto("schedule", given.schedule, schedules.NAMES),
            recompute=_choice_or_auto("recompute", given.recompute, plan.RECOMPUTE),
            devices=None if given.devices is None else known_devices.resolve(given.devices),
            memory=None if _is_auto(given.memory) else _size("memory", given.memory),
            precision=precision,
            chunks_given=not _is_auto(given.chunks),
            offload=_offload(given.offload),
            host_memory=None if _is_auto(given.host_memory) else _size("host_memory", given.host_memory),
        )
        if given.engine == "distributed" or given.on is not None:
            if isinstance(options.offload, Path) or options.host_memory:
                raise BadValue("Stages in processes don't offload. Leave out `offload` and `host_memory`.")
        elif options.host_memory and set(options.devices or known_devices.available()) == {known_devices.CPU}:
            options = replace(options, memory=min(options.memory or options.host_memory, options.host_memory))
        if _is_auto(balance := given.balance):
            return options
        if not isinstance(balance, Iterable):
            raise BadType(f"`balance` lists the number of layers in each stage, like [3, 2]; got {balance!r}.")
        balance = [name.strip() for name in balance.split(",")] if isinstance(balance, str) else list(balance)
        if balance and all(isinstance(name, str) for name in balance):
            return replace(options, starts=tuple(balance))
        return options.with_balance(tuple(whole("balance", count) for count in balance))

    @property
    def allow_plain_loop(self) -> bool:
        is_cut = (self.stages or 1) > 1 or self.starts or self.schedule == "interleaved"
        return not is_cut and (self.chunks or 1) == 1 and self.recompute != "always"

    def with_balance(self, balance: tuple[int, ...]) -> "PlanOptions":
        if not balance or self.stages not in (None, len(balance)):
            wanted = f"`stages` is {self.stages}" if self.stages else "needs one or more"
            raise BadValue(f"`balance` has {len(balance)} stages, and {wanted}. Give one entry for each stage.")
        return replace(self, stages=len(balance), balance=balance, starts=())


def _offload(value: Any) -> Path | bool:
    if isinstance(value, str) and value.lower() in ("true", "false", "on", "off", "no", "none"):  # As typed in a magic.
        return value.lower() in ("true", "on")
    if isinstance(value, bool) or _is_auto(value):
        return value is not False
    return disk.folder_argument("offload", value)


def _size(name: str, value: Any) -> int:
    if isinstance(value, str) and not value.isdecimal():
        try:
            value = parse_size(value)
        except BadValue as error:
            raise BadValue(f"`{name}`: {error}") from None
    size = positive(name, int(value) if isinstance(value, str) else value) or 0
    if size < 1000:
        raise BadValue(f"`{name}` is {value} bytes. Give it a unit, like 8GB.")
    return int(size)
