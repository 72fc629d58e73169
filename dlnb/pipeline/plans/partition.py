"""Cutting a row of costs into even parts."""

from collections.abc import Sequence

import numpy as np


def partition(weights: Sequence[float] | np.ndarray, parts: int) -> tuple[int, ...]:
    """The sizes of `parts` consecutive runs whose heaviest is lightest; among those, the most even."""
    sums = np.concatenate([[0], np.cumsum(weights, dtype=float)])
    places = np.arange(len(sums))
    runs = np.where(places[:, None] < places, sums - sums[:, None], np.inf)  # By start and stop.
    worst = runs[0]
    for _ in range(parts - 1):
        worst = np.maximum(worst[:, None], runs).min(0)
    squares = np.where(runs <= worst[-1], runs**2, np.inf)
    best, starts = squares[0], []
    for _ in range(parts - 1):
        totals = best[:, None] + squares
        best = totals.min(0)
        starts.append(totals.argmin(0))
    edges = [len(weights)]
    for start in reversed(starts):
        edges.append(int(start[edges[-1]]))
    return tuple(np.diff([0, *edges[::-1]]).tolist())


def with_tolls(seconds: np.ndarray, slowness: Sequence[float], tolls: Sequence[np.ndarray]) -> tuple[int, ...]:
    """The runs whose slowest is quickest, where run k is `slowness[k]` times as slow, and a cut costs both sides.

    `tolls[k][i]` is the cost of ending run k before item i.
    """
    sums = np.concatenate([[0], np.cumsum(seconds, dtype=float)])
    places = np.arange(len(sums))
    runs = np.where(places[:, None] < places, sums - sums[:, None], np.inf)
    free = np.zeros(len(sums))
    worst, starts = np.where(places == 0, 0.0, np.inf), []
    for slow, before, after in zip(slowness, [free, *tolls], [*tolls, free], strict=True):
        totals = np.maximum(worst[:, None], runs * slow + before[:, None] + after)
        worst = totals.min(0)
        starts.append(totals.argmin(0))
    edges = [len(seconds)]
    for start in reversed(starts):
        edges.append(int(start[edges[-1]]))
    return tuple(np.diff(edges[::-1]).tolist())
