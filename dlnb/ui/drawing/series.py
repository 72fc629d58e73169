"""Stores a curve of any length in bounded memory."""

import math

Point = tuple[float, float, float, float]  # x, mean, low, high


class Series:
    """Neighbouring values share a bucket, which keeps their extremes, so a spike stays visible."""

    def __init__(self, capacity: int = 512) -> None:
        self.stride = 1  # Values in a full bucket.
        self._capacity = capacity
        self._buckets: list[list[float]] = []  # count, sum of x, sum of y, low, high

    def __len__(self) -> int:
        return len(self._buckets)

    def add(self, x: float, y: float, low: float | None = None, high: float | None = None) -> None:
        """`low` and `high` are for a value that is itself a mean."""
        if not math.isfinite(y):
            return
        buckets, new = self._buckets, [1, x, y, y if low is None else low, y if high is None else high]
        if buckets and buckets[-1][0] < self.stride:
            buckets[-1] = _merge(buckets[-1], new)
            return
        if len(buckets) == self._capacity:
            buckets[:] = map(_merge, buckets[::2], buckets[1::2])
            self.stride *= 2
        buckets.append(new)

    def points(self, start: int = 0) -> list[Point]:
        return [(x / count, y / count, low, high) for count, x, y, low, high in self._buckets[start:]]


def _merge(a: list[float], b: list[float]) -> list[float]:
    return [a[0] + b[0], a[1] + b[1], a[2] + b[2], min(a[3], b[3]), max(a[4], b[4])]
