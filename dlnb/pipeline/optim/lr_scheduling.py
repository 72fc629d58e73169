"""Steps a learning-rate scheduler, whether it is torch's kind or timm's."""

import weakref
from collections import Counter
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from dlnb.core.errors import BadType, BadValue
from dlnb.pipeline.metrics.best import BestMetric

# timm's schedulers don't count steps. The counts are kept here, so that a later `fit` continues them.
_COUNTS: weakref.WeakKeyDictionary[Any, Counter[str]] = weakref.WeakKeyDictionary()


class LrScheduling:
    def __init__(
        self, given: Any, optimizer: Optimizer, lr_every: str, goal: BestMetric | None, validates: bool
    ) -> None:
        scheduler = self.scheduler = given(optimizer) if is_scheduler_factory(given) else given
        self._every, self._goal = lr_every, goal
        if scheduler is None:
            return
        if not hasattr(scheduler, "step"):
            raise BadType(
                f"`lr_scheduler` must be a scheduler, or a function(optimizer) that returns one; "
                f"got a {type(scheduler).__name__}."
            )
        if getattr(scheduler, "optimizer", optimizer) is not optimizer:
            raise BadValue(
                "`lr_scheduler` was made for another optimizer. Pass that one as `optimizer`, "
                "or give a function(optimizer) that makes the scheduler."
            )
        if isinstance(scheduler, ReduceLROnPlateau) and lr_every != "val":
            raise BadValue('ReduceLROnPlateau follows validation. Give `val` and `lr_every="val"`.')
        if _plateau(scheduler) and not validates:
            raise BadValue(f"{type(scheduler).__name__} follows validation. Give `val`.")

    def after(self, moment: str, metrics: dict[str, float] | None) -> None:
        """`moment` is "step", "epoch" or "val". `metrics` are those of a validation at this step."""
        scheduler = self.scheduler
        if _is_timm(scheduler):
            # A timm scheduler is told of both steps and epochs, and knows which of them it follows.
            counts = _COUNTS.setdefault(scheduler, Counter())
            counts[moment] += 1
            if moment == "step":
                scheduler.step_update(counts[moment])
            elif moment == ("val" if self._every == "val" else "epoch"):
                scheduler.step(counts[moment], self._monitored_value(metrics))
        elif scheduler is not None and moment == self._every:
            scheduler.step(self._monitored_value(metrics)) if _plateau(scheduler) else scheduler.step()

    def _monitored_value(self, metrics: dict[str, float] | None) -> float | None:
        plateau, goal = _plateau(self.scheduler), self._goal
        if not plateau or metrics is None:
            return None
        name = "val_accuracy" if plateau.mode == "max" else "val_loss"
        name = goal.key_in(metrics) if goal and goal.mode == plateau.mode else name
        if name not in metrics:
            kind = type(self.scheduler).__name__
            raise BadValue(f"{kind} follows {name}, and there is none. Name a metric in `best`.")
        return metrics[name]


def state_of(scheduler: Any) -> dict[str, Any]:
    state = {"lr_scheduler": None if scheduler is None else scheduler.state_dict()}
    if _is_timm(scheduler):
        plateau = _plateau(scheduler)  # timm leaves its patience out of the state_dict.
        state["timm"] = {"counts": dict(_COUNTS.get(scheduler, {})), "plateau": plateau and plateau.state_dict()}
    return state


def load_state(scheduler: Any, saved: dict[str, Any]) -> None:
    if scheduler is not None:
        scheduler.load_state_dict(saved["lr_scheduler"])
    if _is_timm(scheduler):
        _COUNTS[scheduler] = Counter(saved["timm"]["counts"])
        if plateau := _plateau(scheduler):
            plateau.load_state_dict(saved["timm"]["plateau"])


def is_scheduler_factory(given: Any) -> bool:
    return isinstance(given, type) or (callable(given) and not hasattr(given, "step"))


def _is_timm(scheduler: Any) -> bool:
    return hasattr(scheduler, "step_update")


def _plateau(scheduler: Any) -> ReduceLROnPlateau | None:
    inner = getattr(scheduler, "lr_scheduler", None) if _is_timm(scheduler) else scheduler
    return inner if isinstance(inner, ReduceLROnPlateau) else None
