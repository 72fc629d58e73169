"""Keeps what `dlnb.compare` needs of each run."""

import math
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from dlnb.core.errors import BadValue
from dlnb.pipeline.metrics.best import BestMetric

if TYPE_CHECKING:
    from dlnb.pipeline.run_state.history import History


@dataclass(eq=False)
class Record:
    """It has no tensors, so keeping it doesn't keep a model or an optimizer in memory."""

    name: str
    history: "History"
    status: str = "running"
    settings: dict[str, Any] = field(default_factory=dict)
    goal: BestMetric | None = None

    def describe(self, settings: dict[str, Any], goal: BestMetric | None = None) -> None:
        self.settings, self.goal = self.settings | settings, goal

    def best(self) -> str:
        """By the run's `best`, or else by its validation loss. Without validation, the last training loss."""
        validations, goal = dict(self.history.validations), self.goal or BestMetric("min", "val_loss", None)
        name = ""
        with suppress(BadValue):
            name = goal.key_in({name for metrics in validations.values() for name in metrics})
        values = {step: each[name] for step, each in validations.items() if not math.isnan(each.get(name, math.nan))}
        if not values:
            return f"last loss {self.history.losses[-1]:.4g}" if self.history.losses else ""
        step = (max if goal.mode == "max" else min)(values, key=values.__getitem__)
        return f"{name} {values[step]:.4g} at step {step:,}"


RECORDS: list[Record] = []  # Of all runs of this process.
