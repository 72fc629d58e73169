"""Tracks the best validation so far, for `best` and `patience`."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from dlnb.core.errors import BadValue, suggest
from dlnb.core.events import Confusion


@dataclass(frozen=True)
class BestMetric:
    mode: str  # "min" or "max"
    name: str
    patience: int | None

    @classmethod
    def of(cls, best: Any, patience: int | None) -> "BestMetric | None":
        if best is None:
            return None if patience is None else cls("min", "val_loss", patience)
        mode, _, name = str(best).partition(":")
        if mode not in ("min", "max") or not name:
            raise BadValue(f"`best` is min:NAME or max:NAME, such as min:val_loss; got {best!r:.60}.")
        return cls(mode, name, patience)

    def __str__(self) -> str:
        return f"{self.mode}:{self.name}"

    def key_in(self, names: Collection[str]) -> str:
        """Finds this metric among a validation's `names`, with or without the prefix val_."""
        for name in (self.name, f"val_{self.name}", self.name.removeprefix("val_")):
            if name in names:
                return name
        raise BadValue(f"`best` names {self.name}, and validation gives {', '.join(names)}.{suggest(self.name, names)}")


@dataclass
class Best:
    goal: BestMetric
    step: int = 0
    value: float = math.nan
    stale: int = 0  # How many validations have followed the best one.
    weights: dict[str, Any] = field(default_factory=dict)  # Frozen weights that never change are left out.
    confusion: Confusion | None = None

    @property
    def out_of_patience(self) -> bool:
        return self.goal.patience is not None and self.stale >= self.goal.patience

    def beaten_by(self, metrics: dict[str, float]) -> bool:
        value = metrics[self.goal.key_in(metrics)]
        better = value < self.value if self.goal.mode == "min" else value > self.value
        return better or (not self.step and not math.isnan(value))

    def update(self, step: int, metrics: dict[str, float]) -> bool:
        """Records the validation of `step`, and returns whether it is the new best."""
        self.stale += 1
        if self.beaten_by(metrics):
            self.step, self.value, self.stale = step, metrics[self.goal.key_in(metrics)], 0
        return not self.stale

    def state(self) -> dict[str, Any]:
        return {"goal": str(self.goal), "step": self.step, "value": self.value, "stale": self.stale}
