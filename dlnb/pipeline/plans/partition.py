"""Cuts a sequence of costs into consecutive parts that cost about the same."""

from collections.abc import Sequence

import numpy as np


def partition(weights: Sequence[float] | np.ndarray, parts: int) -> tuple[int, ...]:
    """The lengths of `parts` consecutive parts whose largest sum is least. Among ties, the most even parts win."""
    sums = _sums_of_slices(weights)
    worst = sums[0]
    for _ in range(parts - 1):
        worst = np.maximum(worst[:, None], sums).min(0)
    squares = np.where(sums <= worst[-1], sums**2, np.inf)
    best, starts = squares[0], []
    for _ in range(parts - 1):
        totals = best[:, None] + squares
        best = totals.min(0)
        starts.append(totals.argmin(0))
    return _lengths(starts, len(weights))


def with_transfers(seconds: np.ndarray, slowness: Sequence[float], transfers: Sequence[np.ndarray]) -> tuple[int, ...]:
    """The lengths of the parts whose longest time is least, if part k runs `slowness[k]` times as slowly.

    `transfers[k][i]` is the time that ending part k before item i adds to the parts on both sides of that cut.
    """
    sums = _sums_of_slices(seconds)
    free = np.zeros(len(sums))
    worst, starts = np.array([0.0] + [np.inf] * len(seconds)), []
    for slow, before, after in zip(slowness, [free, *transfers], [*transfers, free], strict=True):
        totals = np.maximum(worst[:, None], sums * slow + before[:, None] + after)
        worst = totals.min(0)
        starts.append(totals.argmin(0))
    return _lengths(starts[1:], len(seconds))


def _sums_of_slices(values: Sequence[float] | np.ndarray) -> np.ndarray:
    """Entry [start, stop] is sum(values[start:stop]), or infinity if that slice is empty."""
    sums = np.concatenate([[0], np.cumsum(values, dtype=float)])
    return np.where(np.tri(len(sums), dtype=bool), np.inf, sums - sums[:, None])


def _lengths(starts: list[np.ndarray], count: int) -> tuple[int, ...]:
    """`starts` has a table for each part after the first: for each place where the part may stop, its best start."""
    edges = [count]
    for start in reversed(starts):
        edges.append(int(start[edges[-1]]))
    return tuple(np.diff([0, *edges[::-1]]).tolist())
