"""Counts a classifier's confusion matrix over one validation, and chooses the classes to show."""

import numpy as np
import torch
from torch import Tensor

from dlnb.core.errors import Refusal
from dlnb.core.events import Confusion
from dlnb.kernels.api import confusion_matrix

_MAX_CLASSES = 1000  # A vocabulary's matrix would take gigabytes.
_MAX_SHOWN_WHOLE = 20  # A matrix of up to this many classes is shown whole.
_SHOWN = 12  # How many classes of a larger matrix are shown.


class ConfusionCounter:
    def __init__(self) -> None:
        self._counts: Tensor | None = None
        self._valid = True

    def add(self, target: Tensor, predicted: Tensor, classes: int) -> None:
        self._valid &= 2 <= classes <= _MAX_CLASSES and (self._counts is None or len(self._counts) == classes)
        if self._valid:
            try:
                counts = confusion_matrix(target, predicted, classes)
            except Refusal:  # The user's own loss gives its labels another meaning.
                self._valid = False
                return
            self._counts = counts if self._counts is None else self._counts.add_(counts)

    def result(self) -> Confusion | None:
        if not self._valid or self._counts is None or not torch.any(self._counts):
            return None
        counts = self._counts.cpu().numpy()
        chosen = list(range(len(counts))) if len(counts) <= _MAX_SHOWN_WHOLE else _most_confused(counts)
        cells = tuple(map(tuple, counts[np.ix_(chosen, chosen)].tolist()))
        return Confusion(len(counts), tuple(chosen), cells, tuple(counts[chosen].sum(1).tolist()))


def _most_confused(counts: np.ndarray[tuple[int, ...], np.dtype[np.int64]]) -> list[int]:
    """Picks the classes that are most often mistaken for each other, and fills up with the commonest classes."""
    mixed = np.triu(counts + counts.T, 1)
    rows, columns = np.nonzero(mixed)
    worst = np.argsort(-mixed[rows, columns], kind="stable")[: _SHOWN**2]
    candidates = [*np.stack([rows[worst], columns[worst]], 1).flat, *np.argsort(-counts.sum(1), kind="stable")]
    return sorted(list(dict.fromkeys(map(int, candidates)))[:_SHOWN])
