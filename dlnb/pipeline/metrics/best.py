"""The best validation so far, its weights, and how long it has stood."""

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

    def among(self, names: Collection[str]) -> str:
        """The measure's name in a validation's results, where it may have val_ before it or not."""
        for name in (self.name, f"val_{self.name}", self.name.removeprefix("val_")):
            if name in names:
                return name
        raise BadValue(f"`best` names {self.name}, and validation gives {', '.join(names)}.{suggest(self.name, names)}")


@dataclass
class Best:
    goal: BestMetric
    step: int = 0
    value: float = math.nan
    stale: int = 0  # Validations since.
    weights: dict[str, Any] = field(default_factory=dict)  # All but frozen ones that never change.
    confusion: Confusion | None = None

    @property
    def out_of_patience(self) -> bool:
        return self.goal.patience is not None and self.stale >= self.goal.patience

    def beaten_by(self, metrics: dict[str, float]) -> bool:
        value = metrics[self.goal.among(metrics)]
        better = value < self.value if self.goal.mode == "min" else value > self.value
        return better or (not self.step and not math.isnan(value))

    def judge(self, step: int, metrics: dict[str, float]) -> bool:
        """True if the weights of `step` are now to be kept."""
        self.stale += 1
        if self.beaten_by(metrics):
            self.step, self.value, self.stale = step, metrics[self.goal.among(metrics)], 0
        return not self.stale

    def state(self) -> dict[str, Any]:
        return {"goal": str(self.goal), "step": self.step, "value": self.value, "stale": self.stale}
