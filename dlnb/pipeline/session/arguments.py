"""Checks the arguments of `fit` or `plan` against each other, and groups them in a `Request`."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch

from dlnb.core import checks
from dlnb.core.errors import BadType, BadValue
from dlnb.pipeline.checkpoints import location
from dlnb.pipeline.checkpoints.save_load import CheckpointFolder
from dlnb.pipeline.common.torch_internals import RANDOM_OPS, SAVED_TENSORS
from dlnb.pipeline.metrics import metrics_argument
from dlnb.pipeline.metrics.best import BestMetric
from dlnb.pipeline.optim.named_schedulers import NamedScheduler
from dlnb.pipeline.optim.train_state import TrainState
from dlnb.pipeline.planning import device_maps, planner
from dlnb.pipeline.plans.options import PlanOptions
from dlnb.pipeline.run_state.callbacks import Callback
from dlnb.pipeline.session import trainers
from dlnb.pipeline.session.backend import BackendOptions
from dlnb.pipeline.training import comparison
from dlnb.pipeline.training.intervals import Intervals
from dlnb.pipeline.training.validation import ValidationOptions


@dataclass(frozen=True)
class Request:
    train_state: TrainState
    data: Any
    val_data: Any
    batch_size: int | None
    collate: Callable[[Any], Any] | None
    prepare: Callable[[Any], Any] | None
    augment: Callable[[Any], Any] | None
    val_options: ValidationOptions
    intervals: Intervals
    plan_options: PlanOptions
    loss_count: Callable[[Any], Any] | None
    lr_scheduler: Any
    named_scheduler: NamedScheduler | None
    callbacks: tuple[Callback, ...]
    clip: float | None
    seed: int | None
    check: bool
    backend_options: BackendOptions
    folder: CheckpointFolder | None
    bucket: str | None  # An s3:// address, which a detached job may have in place of `folder`.
    resume: bool
    background: bool
    warnings: list[str]
    settings: dict[str, Any]  # For `compare`.

    @property
    def detached(self) -> bool:
        return self.background and self.backend_options.cluster is not None

    @classmethod
    def of(cls, arguments: dict[str, Any]) -> "Request":
        """`arguments` has every argument of `fit`, by name."""
        given = SimpleNamespace(**arguments)
        intervals = Intervals.of(given.epochs, given.steps, given.val_every, given.save_every, given.lr_every)
        if given.save is None and not intervals.save_every.epoch:
            raise BadValue("`save_every` needs `save`, the folder for the checkpoint.")
        if isinstance(given.resume, str | os.PathLike):
            raise BadType(f'`resume` takes no folder. Write `save="{given.resume}"` and `resume=True`.')
        seed = checks.whole_or_none("seed", given.seed, least=0)
        if seed is not None and seed >= 2**64:
            raise BadValue(f"`seed` must be below 2**64; got {seed}.")
        lr = checks.positive("lr", given.lr, or_zero=True)
        warnings = trainers.check(given.model, given.loss)
        train_state = TrainState.of(given.model, given.loss, given.optimizer, lr)
        plan_options, val_options = PlanOptions.of(given), _val_options(given, intervals)
        bucket = location.bucket(given.save) if given.background and given.on is not None else None
        path = None if bucket else location.folder(given.save)
        _check_precision(train_state, plan_options, here=given.on is None)
        if given.check or given.background:
            RANDOM_OPS.require()
        if plan_options.memory:
            SAVED_TENSORS.require()
        planner.refuse_early(train_state.model, plan_options)
        return cls(
            train_state=train_state,
            data=given.data,
            val_data=None if val_options.function else given.val,
            batch_size=checks.whole_or_none("batch_size", given.batch_size),
            collate=checks.function("collate", given.collate, "rows"),
            prepare=checks.function("prepare", given.prepare, "batch"),
            augment=checks.function("augment", given.augment, "batch"),
            val_options=val_options,
            intervals=intervals,
            plan_options=plan_options,
            loss_count=checks.function("loss_count", given.loss_count, "chunk"),
            lr_scheduler=given.lr_scheduler,
            named_scheduler=NamedScheduler.of(given.lr_scheduler, given.warmup, intervals.lr_every),
            callbacks=_callbacks(given.callbacks),
            clip=checks.positive("clip", given.clip),
            seed=seed,
            check=checks.switch("check", given.check),
            backend_options=BackendOptions.of(given),
            folder=CheckpointFolder(path) if path else None,
            bucket=bucket,
            resume=checks.switch("resume", given.resume),
            background=checks.switch("background", given.background),
            warnings=warnings,
            settings=comparison.settings_of(arguments) | comparison.optimizer_settings(train_state.optimizer),
        )


def _val_options(given: SimpleNamespace, intervals: Intervals) -> ValidationOptions:
    goal = BestMetric.of(given.best, checks.whole_or_none("patience", given.patience))
    metrics = metrics_argument.resolve(given.metrics)
    if given.val is None:
        needs = {
            "val_every": not intervals.val_every.epoch,
            'lr_every="val"': intervals.lr_every == "val",
            "metrics": metrics,
            "best": given.best,
            "patience": goal,
        }
        for name in filter(needs.get, needs):
            raise BadValue(f"`{name}` needs `val`, the validation data.")
    if callable(given.val) and not isinstance(given.val, Iterable) and not hasattr(given.val, "__getitem__"):
        if metrics:
            raise BadValue("`metrics` needs data, and `val` is a function. Return the metrics from that function.")
        return ValidationOptions(checks.function("val", given.val, "model"), {}, goal)
    if goal and not any(goal.name.startswith(f"{name}_") for name in metrics):
        goal.key_in(["val_loss", "val_accuracy", *metrics])
    return ValidationOptions(None, metrics, goal)


def _callbacks(given: Any) -> tuple[Callback, ...]:
    found = tuple(given if isinstance(given, Iterable) else [] if given is None else [given])
    if not all(map(callable, found)):
        raise BadType("`callbacks` must be a list of function(run, logs).")
    return found


def _check_precision(train_state: TrainState, plan_options: PlanOptions, here: bool) -> None:
    if plan_options.precision is torch.float16:
        for name, weight in train_state.weights.items():
            if weight.requires_grad and weight.dtype is torch.float16:
                raise BadValue(f'`precision="fp16"` needs float32 weights, and {name} is float16. Call model.float().')
    for device in device_maps.given_devices(plan_options) if here else ():
        if plan_options.precision is torch.bfloat16 and device.type == "cuda":
            with torch.cuda.device(device):
                if not torch.cuda.is_bf16_supported(including_emulation=False):
                    raise BadValue(f'{device} has no bfloat16. Use `precision="fp16"`.')
