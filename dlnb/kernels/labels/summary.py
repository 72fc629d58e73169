"""The figures that `%bincount` derives from the counts, and the event that carries them to the view."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dlnb.kernels.common.tiles import Array


@dataclass(frozen=True, eq=False)
class Summary:
    counts: Array
    names: Sequence[str] | None = None
    ignored: int = 0

    @cached_property
    def total(self) -> int:
        return int(self.counts.sum())

    @cached_property
    def ranked(self) -> Array:
        """The classes that occur, the commonest first."""
        return np.argsort(-self.counts, kind="stable")[: np.count_nonzero(self.counts)]

    @property
    def empty(self) -> Array:
        return np.flatnonzero(self.counts == 0)

    @property
    def imbalance(self) -> float:
        return float(self.counts[self.ranked[0]] / self.counts[self.ranked[-1]]) if self.total else float("nan")

    @cached_property
    def weights(self) -> Array:
        """Weights that give each class that occurs the same total, with a mean of 1 over all labels."""
        weights = np.zeros(len(self.counts))
        weights[self.ranked] = self.total / max(1, len(self.ranked)) / self.counts[self.ranked]
        return weights


@dataclass(frozen=True)
class Counted:
    """The only event of `%bincount`. Each one carries all that is known so far."""

    summary: Summary
    status: str = "running"
    source: str = ""
    done: int = 0
    total: int | None = None
    unit: str = ""  # What `done` and `total` count: "batch" or "item". Empty for a single array.
    warning: str = ""
