"""Turns the steps and the CPU, memory and GPU use that the ranks on workers report into records."""

import functools
from time import perf_counter
from typing import Any

from dlnb.core.broadcast import RankSteps
from dlnb.core.events import Used
from dlnb.profiler.store import records
from dlnb.profiler.store.records import NO_STEPS, Facts, Sample, Steps

_LONGEST = 1.5  # The most seconds that one reading may cover. Workers send one at least every second.


class RankUsage:
    def __init__(self) -> None:
        self._places: dict[int, str] = {}
        self._last_report = self._last_step = 0.0
        self._totals: dict[int, Steps] = {}
        self._shown: int | None = None

    def on_steps(self, event: RankSteps) -> list[Facts | Steps]:
        """The profile's own steps are those of the first rank that has any. Its clock is another machine's."""
        found: list[Any] = list(map(records.decode, event.records))
        steps = [each for each in found if isinstance(each, Steps)]
        self._totals[event.rank] = functools.reduce(Steps.merged, steps, self._totals.get(event.rank, NO_STEPS))
        self._places.setdefault(event.rank, event.place)
        totals = {f"rank{rank}": [each.steps, *each.phases] for rank, each in sorted(self._totals.items())}
        facts = Facts({"rank_steps": totals, "ranks": self._named_places()})
        if self._shown is None and self._totals[event.rank].steps:
            self._shown = event.rank
        if self._shown not in (None, event.rank):
            return [facts]
        placed, end = [], max(self._last_step, perf_counter() - sum(each.seconds for each in steps))
        for each in steps:
            placed.append(each._replace(start=end, end=(end := end + each.seconds)))
        self._last_step = min(end, perf_counter())
        return [facts, *(each for each in found if isinstance(each, Facts)), *placed * (self._shown is not None)]

    def on_event(self, used: Used) -> list[Facts | Sample]:
        """The sample's times are values of `perf_counter`."""
        now = perf_counter()
        start, self._last_report = max(self._last_report, now - _LONGEST), now
        self._places |= {use.rank: use.place for use in used.ranks}
        values = {
            f"rank{use.rank}.{name}": round(value, 3)
            for use in used.ranks
            for name, value in zip(("cpu", "memory", "use", "gpu_memory"), use[2:], strict=True)
            if value is not None
        }
        return [Facts({"ranks": self._named_places()}), Sample(start, now, "ranks", values)]

    def _named_places(self) -> dict[str, str]:
        return {f"rank{rank}": place for rank, place in sorted(self._places.items())}
