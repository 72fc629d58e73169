"""Keeps a recording's records in bounded memory. Older records are merged, and keep their sums, means and extremes."""

import itertools
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeVar

from dlnb.profiler.store.records import NO_STEPS, PHASES, End, Facts, Loop, Mark, Record, Sample, Steps

_RECENT, _OLDER, _MARKS, _LOOPS = 2048, 1024, 500, 200
Span = TypeVar("Span", Sample, Steps)


class Track(Generic[Span]):
    """The records of one kind, in order of time. The latest are kept as they came."""

    def __init__(self, width: float = 0) -> None:
        self.recent: deque[Span] = deque()
        self._older: list[Span] = []
        self.width = width  # Seconds that an older record may cover.

    def __iter__(self) -> Iterator[Span]:
        return itertools.chain(self._older, self.recent)

    def add(self, record: Span) -> None:
        self.recent.append(record)
        if len(self.recent) > _RECENT:
            self._merge_into_older(self.recent.popleft())
            if len(self._older) > _OLDER:
                older, self._older = self._older, []
                self.width = 3 * (older[-1].end - older[0].start) / _OLDER
                for each in older:
                    self._merge_into_older(each)

    def _merge_into_older(self, record: Span) -> None:
        if self._older and record.end - self._older[-1].start <= self.width:
            self._older[-1] = self._older[-1].merged(record)
        else:
            self._older.append(record)


class History:
    def __init__(self, records: Iterable[Record] = (), start: float = 0) -> None:
        self.start = self.end = start
        self.status = "running"
        self.facts: dict[str, Any] = {}
        self.marks: deque[Mark] = deque(maxlen=_MARKS)
        self.loops: dict[float, Loop] = {}  # By their start, in order.
        self.steps: Track[Steps] = Track()
        self.total = NO_STEPS
        self._samples: dict[str, Track[Sample]] = {}
        self._overall: dict[str, Sample] = {}
        self._widths: dict[str, float] = {}  # The tracks' widths in the history that a file was written from.
        for record in records:
            self.add(record)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A recording that a job returned under release 0.1.0 was pickled without loops."""
        vars(self).update({"loops": {}} | state)

    @property
    def seconds(self) -> float:
        return self.end - self.start

    def add(self, record: Record) -> None:
        if isinstance(record, Sample):
            if record.group not in self._samples:
                self._samples[record.group] = Track(self._widths.get(record.group, 0))
                self._overall[record.group] = record
            else:
                self._overall[record.group] = self._overall[record.group].merged(record)
            self._samples[record.group].add(record)
            self.end = max(self.end, record.end)
        elif isinstance(record, Steps):
            self.steps.add(record)
            self.total = self.total.merged(record)
            self.end = max(self.end, record.end)
        elif isinstance(record, Facts):
            self.facts |= record.values
            self._widths = self.facts.pop("widths", self._widths)
            self.steps.width = max(self.steps.width, self._widths.get("steps", 0))
        elif isinstance(record, Mark):
            self.marks.append(record)
        elif isinstance(record, Loop):
            self.loops[record.start] = record
            if len(self.loops) > _LOOPS:
                del self.loops[next(iter(self.loops))]
        else:
            self.end, self.status = record

    def records(self) -> Iterator[Record]:
        """All the records. A History that is built from them goes on merging exactly as this one does."""
        widths = {name: each.width for name, each in self._samples.items()} | {"steps": self.steps.width}
        yield Facts(self.facts | ({"widths": widths} if any(widths.values()) else {}))
        yield from self.marks
        yield from self.loops.values()
        for track in self._samples.values():
            yield from track
        yield from self.steps
        if self.status != "running":
            yield End(self.end, self.status)

    def part(self, start: float, end: float, facts: dict[str, Any]) -> "History":
        """The records whose midpoint lies between the two times, with other facts."""
        found = History([Facts(facts)], start)
        for record in self.records():
            if isinstance(record, Sample | Steps | Loop) and 2 * start <= record.start + record.end < 2 * end:
                found.add(record)
        found.end, found.status = min(end, self.end), self.status if end >= self.end else "finished"
        return found

    def lines(self) -> dict[tuple[str, str], list[float]]:
        """The seconds in each phase of each sampled line, by its place and text, over all loops."""
        found: dict[tuple[str, str], list[float]] = defaultdict(lambda: [0.0] * len(PHASES))
        for loop in self.loops.values():
            for place, text, seconds in loop.values["lines"]:
                found[place, text] = [a + b for a, b in zip(found[place, text], seconds, strict=True)]
        return found

    def worker_lines(self) -> dict[tuple[str, str], float]:
        """The seconds of each line that was sampled in a DataLoader's workers."""
        found: dict[tuple[str, str], float] = defaultdict(float)
        for loop in self.loops.values():
            for place, text, seconds in loop.values["worker_lines"]:
                found[place, text] += seconds
        return found

    def samples(self, name: str, start: float, end: float) -> list[Sample]:
        """The samples that have the reading `name`, and whose midpoint lies between the two times."""
        overall = self._summary(name)
        track = self._samples[overall.group] if overall else ()
        return [each for each in track if 2 * start <= each.start + each.end <= 2 * end and name in each.values]

    def mean(self, name: str, start: float | None = None, end: float | None = None) -> float | None:
        """A reading's mean over the whole recording, or between two times. None if it was never read."""
        if start is None or end is None:
            return overall.values[name] if (overall := self._summary(name)) else None
        samples = self.samples(name, start, end)
        seconds = sum(each.end - each.start for each in samples)
        return sum(each.values[name] * (each.end - each.start) for each in samples) / seconds if seconds else None

    def highest(self, name: str) -> float | None:
        return overall.range(name)[1] if (overall := self._summary(name)) else None

    def lowest(self, name: str) -> float | None:
        return overall.range(name)[0] if (overall := self._summary(name)) else None

    def latest(self, name: str) -> float | None:
        return self._samples[overall.group].recent[-1].values.get(name) if (overall := self._summary(name)) else None

    def by_core(self, latest: bool = False) -> list[float]:
        """How busy each core was, including other programs' work."""
        sample = self._samples["slow"].recent[-1] if latest and "slow" in self._samples else self._overall.get("slow")
        return [value for name, value in sample.values.items() if name.startswith("core")] if sample else []

    def _summary(self, name: str) -> Sample | None:
        return next((each for each in self._overall.values() if name in each.values), None)
