"""Checks the arguments of `fit`, and groups them: those that fix the plan, and those that say when to do what."""

import math
import numbers
import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from dlnb.core.checks import whole, whole_or_none
from dlnb.core.errors import BadType, BadValue, one_of
from dlnb.core.units import parse_duration, parse_size
from dlnb.pipeline.common import devices as known_devices
from dlnb.pipeline.plans import plan
from dlnb.pipeline.plans import schedule as schedules
from dlnb.pipeline.plans.topology import Topology

_PRECISIONS = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


def positive(name: str, value: Any, or_zero: bool = False) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise BadType(f"`{name}` must be a number; got {value!r:.60}.")
    if not (0 < float(value) < math.inf or (or_zero and value == 0)):
        raise BadValue(f"`{name}` must be a finite number above zero; got {value!r}.")
    return float(value)


def function(name: str, value: Any, signature: str) -> Any:
    if value is not None and not callable(value):
        raise BadType(f"`{name}` must be a function({signature}); got a {type(value).__name__}.")
    return value


def switch(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise BadType(f"`{name}` is True or False; got {value!r:.60}.")
    return bool(value)


def bucket(value: Any) -> str | None:
    if not (isinstance(value, str) and value.startswith("s3://")):
        return None
    if "/" not in value[5:].strip("/"):
        raise BadValue(f"A checkpoint in S3 needs a folder in the bucket, as in s3://bucket/run-1; got {value}.")
    return value.rstrip("/").removesuffix("/checkpoint.json")


def folder(value: Any) -> Path | None:
    if value is None:
        return None
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise BadType(f"`save` must be the path of a folder; got {value!r:.60}.")
    if "://" in os.fspath(value):
        detached = "Only a detached job, with `on` and `background`, saves to s3://."
        raise BadValue(f"`save` must be a folder on this machine; got {value}. {detached}")
    return Path(value).expanduser().absolute()  # So that a later os.chdir doesn't move the checkpoint.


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
    earlier_chunks: int | None = None  # The `chunks` of the earlier call that this call continues.
    topology: Topology | None = None  # The processes of a distributed run.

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
        )
        if _is_auto(balance := given.balance):
            return options
        if not isinstance(balance, Iterable):
            raise BadType(f"`balance` lists the number of layers in each stage, like [3, 2]; got {balance!r}.")
        balance = [name.strip() for name in balance.split(",")] if isinstance(balance, str) else list(balance)
        if balance and all(isinstance(name, str) for name in balance):
            return replace(options, starts=tuple(balance))
        return options.with_balance(tuple(whole("balance", count) for count in balance))

    def with_balance(self, balance: tuple[int, ...]) -> "PlanOptions":
        if not balance or self.stages not in (None, len(balance)):
            wanted = f"`stages` is {self.stages}" if self.stages else "needs one or more"
            raise BadValue(f"`balance` has {len(balance)} stages, and {wanted}. Give one entry for each stage.")
        return replace(self, stages=len(balance), balance=balance, starts=())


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


@dataclass(frozen=True)
class Every:
    """An interval of `steps` steps or of `seconds` seconds. With neither, the interval is one epoch."""

    steps: int | None = None
    seconds: float | None = None

    @classmethod
    def of(cls, name: str, value: Any) -> "Every":
        if not isinstance(value, str):
            return cls(steps=whole(name, value))
        if value == "epoch":
            return cls()
        if value.isdecimal():
            return cls(steps=whole(name, int(value)))
        try:
            return cls(seconds=parse_duration(value))
        except BadValue:
            raise BadValue(f"`{name}` is a number of steps, epoch, or a duration like 10m; got {value!r}.") from None

    @property
    def epoch(self) -> bool:
        return self.steps is None and self.seconds is None

    def due(self, step: int, seconds_since: float) -> bool:
        if self.steps is not None:
            return step % self.steps == 0
        return self.seconds is not None and seconds_since >= self.seconds


@dataclass(frozen=True)
class Intervals:
    """How long the run is, and how often it validates, saves and steps the learning-rate scheduler."""

    epochs: int | None
    steps: int | None
    val_every: Every
    save_every: Every
    lr_every: str

    @classmethod
    def of(cls, epochs: Any, steps: Any, val_every: Any, save_every: Any, lr_every: Any) -> "Intervals":
        return cls(
            1 if epochs is None and steps is None else whole_or_none("epochs", epochs),
            whole_or_none("steps", steps),
            Every.of("val_every", val_every),
            Every.of("save_every", save_every),
            one_of("lr_every", lr_every, ("step", "epoch", "val")),
        )

    def total_steps(self, epoch_length: int | None) -> int | None:
        by_epochs = self.epochs * epoch_length if self.epochs and epoch_length else None
        return min(filter(None, [self.steps, by_epochs]), default=None)
