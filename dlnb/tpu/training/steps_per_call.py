"""Chooses how many steps go into one call. Joining steps saves overhead, but must be compiled and may be slower."""

import statistics

_TRIALS, _STEPS = 8, 16
_QUICK = 5e-3  # Seconds. Joining longer steps gains too little, except on a TPU.
_BYTES = 256e6  # The most bytes of batches in one call.


class StepsPerCall:
    def __init__(self, on_tpu: bool) -> None:
        self._on_tpu, self._size = on_tpu, 0
        # Seconds for each step, by the number of steps in a call. Each list's first time includes compiling.
        self._times: dict[int, list[float]] = {1: []}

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
        # Leave out an epoch's last batch, which may be short and have its own compiled function.
        count = int(min(_STEPS, _BYTES / (self._size or 1), (per_epoch or _STEPS + 1) - 1))
        saving = 0.3 * min(single, _QUICK) * (left or float("inf"))
        return count if count > 1 and (self._on_tpu or single < _QUICK) and saving > self._times[1][0] else 1
