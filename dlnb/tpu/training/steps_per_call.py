"""How many steps go into one call. Several save a call's cost, but need compiling, and are not always faster."""

import statistics

_TRIALS, _STEPS = 8, 16
_QUICK = 5e-3  # Seconds. A longer step gains too little, unless the device is a TPU.
_BYTES = 256e6  # Of the batches in one call.


class Pace:
    def __init__(self, on_tpu: bool) -> None:
        self._on_tpu, self._size = on_tpu, 0
        self._times: dict[int, list[float]] = {1: []}  # A step's seconds, by the steps in a call. The first compiles.

    def is_timing(self, count: int) -> bool:
        return len(self._times.setdefault(count, [])) < _TRIALS

    def add(self, count: int, seconds: float, size: int) -> None:
        self._times[count].append(seconds / count)
        self._size = size

    def steps(self, left: int | None, per_epoch: int | None) -> int:
        if self.is_timing(1):
            return 1
        count = next((count for count in self._times if count > 1), 0)
        single = statistics.median(self._times[1][1:])
        if count:
            return count if self.is_timing(count) or statistics.median(self._times[count][1:]) < single else 1
        # The last batch of an epoch may be short, and have a function of its own.
        count = int(min(_STEPS, _BYTES / (self._size or 1), (per_epoch or _STEPS + 1) - 1))
        saving = 0.3 * min(single, _QUICK) * (left or float("inf"))
        return count if count > 1 and (self._on_tpu or single < _QUICK) and saving > self._times[1][0] else 1
