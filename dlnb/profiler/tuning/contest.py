"""Times two contenders in turn, until it is clear whether one is faster."""

import math
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

FEWEST, _MOST = 5, 16  # Pairs of turns.
_LEAST_GAIN = 1.05  # The whole interval has to lie above this, since a step takes a little more or less in the kernel.
# Student's t for an interval of 99%, by the number of pairs. Many changes are tried, so 95% would often mislead.
_T = dict(enumerate((5.84, 4.6, 4.03, 3.71, 3.5, 3.36, 3.25, 3.17, 3.11, 3.05, 3.01, 2.98, 2.95), 4))
Contender = Callable[[int], float]  # Gets the number of a pair of turns, and returns seconds.


class Speedup(NamedTuple):
    value: float
    low: float
    high: float

    @property
    def is_gain(self) -> bool:
        return self.low > _LEAST_GAIN


def compare(before: Contender, after: Contender, until: float) -> Speedup | None:
    """None if the time ends before there is an answer."""
    logs: list[float] = []
    found, longest = None, 0.0
    while len(logs) < _MOST and (start := time.monotonic()) + longest < until:
        number = len(logs)
        # Whichever goes second finds the caches warm, so they swap.
        first, second = (before(number), after(number)) if number % 2 else (after(number), before(number))[::-1]
        logs.append(math.log(first / second))
        longest = time.monotonic() - start
        if len(logs) >= FEWEST - 1:
            found = estimate(logs)
            is_precise = found.is_gain and found.high < 1.2 * found.low and len(logs) >= FEWEST
            if is_precise or found.high < 1.08 or (found.value < 1.04 and len(logs) >= FEWEST + 1):
                break
    return found


def estimate(logs: list[float]) -> Speedup:
    """From the logarithms of the pairs' ratios. With enough pairs, the two extremes are trimmed (Yuen's method)."""
    ordered, trim = sorted(logs), int(len(logs) >= 7)
    kept = ordered[trim : len(ordered) - trim]
    spread = statistics.variance([kept[0]] * trim + kept + [kept[-1]] * trim) * (len(logs) - 1)
    mean, error = statistics.fmean(kept), _T[len(kept)] * math.sqrt(spread / len(kept) / (len(kept) - 1))
    return Speedup(*map(math.exp, (mean, mean - error, mean + error)))
