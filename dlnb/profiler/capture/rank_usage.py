"""Turns what workers' processes use into samples."""

from time import perf_counter

from dlnb.core.events import Used
from dlnb.profiler.store.records import Facts, Sample

GROUP = "ranks"
_LONGEST = 1.5  # Seconds that a reading may cover. Workers send one each second or sooner.


class Ranks:
    def __init__(self) -> None:
        self._places: dict[int, str] = {}
        self._heard = 0.0

    def hear(self, used: Used) -> list[Facts | Sample]:
        """The times are by `perf_counter`."""
        now = perf_counter()
        start, self._heard = max(self._heard, now - _LONGEST), now
        self._places |= {use.rank: use.place for use in used.ranks}
        values = {
            f"rank{use.rank}.{name}": round(value, 3)
            for use in used.ranks
            for name, value in zip(("cpu", "memory", "use", "gpu_memory"), use[2:], strict=True)
            if value is not None
        }
        places = {f"rank{rank}": place for rank, place in sorted(self._places.items())}
        return [Facts({"ranks": places}), Sample(start, now, GROUP, values)]
