"""Turns the CPU, memory and GPU use that the ranks on workers report into samples."""

from time import perf_counter

from dlnb.core.events import Used
from dlnb.profiler.store.records import Facts, Sample

_LONGEST = 1.5  # The most seconds that one reading may cover. Workers send one at least every second.


class RankUsage:
    def __init__(self) -> None:
        self._places: dict[int, str] = {}
        self._last_report = 0.0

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
        places = {f"rank{rank}": place for rank, place in sorted(self._places.items())}
        return [Facts({"ranks": places}), Sample(start, now, "ranks", values)]
