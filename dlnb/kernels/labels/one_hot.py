"""Finds out whether zeros and ones are one-hot vectors, and counts the classes that those stand for."""

import numpy as np

from dlnb.core.errors import BadValue
from dlnb.kernels.common.tiles import Array


class OneHot:
    def __init__(self, has_rows: bool, rows_are_known: bool) -> None:
        """With `has_rows`, the first axis is taken for the samples. `rows_are_known` says whether that is certain."""
        self._first, self._rows_are_known = int(has_rows), rows_are_known
        self._counts: dict[int, Array] | None = None  # For each axis along which all vectors so far are one-hot.
        self._ndim = 0

    def add(self, values: Array, are_binary: bool) -> None:
        if self._counts == {} or not values.size:
            return
        if self._counts is None:  # The classes come last, or first as channels do.
            axes = {self._first, values.ndim - 1} if values.ndim > self._first else set()
            self._counts = {axis: np.zeros(values.shape[axis], np.int64) for axis in axes if values.shape[axis] > 1}
            self._ndim = values.ndim
        for axis, counts in list(self._counts.items()):
            fits = are_binary and values.ndim == self._ndim and values.shape[axis] == len(counts)
            if fits and np.count_nonzero(values) * len(counts) == values.size and values.any(axis).all():
                counts += np.count_nonzero(np.moveaxis(values, axis, 0), tuple(range(1, values.ndim)))
            else:
                del self._counts[axis]

    def counts(self, size: int | None) -> Array | None:
        """The count of each class if all labels are one-hot, else None. `size` is the number of classes, if known."""
        found = [counts for counts in (self._counts or {}).values() if counts.sum() > 1]
        if size is not None:
            found = [counts for counts in found if len(counts) == size or (size != 2 and len(counts) < size)]
        if not found:
            return None
        if len(found) == 1 and (size is not None or (self._rows_are_known and self._ndim == self._first + 1)):
            return np.pad(found[0], (0, (size or len(found[0])) - len(found[0])))
        # A mask of a thin line has a single 1 in each row too.
        binary = "pass `size=2`" if len(found[0]) > 2 else "flatten them"
        raise BadValue(
            f"These labels are zeros and ones, with a single 1 in each {len(found[0])}. If they are one-hot, pass "
            f"`size={len(found[0])}`, or their argmax as `target`. To count the zeros and ones, {binary}."
        )
