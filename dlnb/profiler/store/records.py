"""Defines the records of a recording, whose fields are stored as they are. Times are seconds from its start."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

PHASES = ("data", "forward", "backward", "optimizer", "other")
DATA, FORWARD, BACKWARD, OPTIMIZER, OTHER = range(5)
# Keys under which a recording's facts say that a part failed. The report shows them, and also looks them up.
STEPS_PART, OPERATORS_PART, CPU_PART = "Steps", "Operators", "CPU"

# Facts that describe one loop. A new cell starts without them.
LOOP_FACTS = ("loader", "stages", "background", "syncs", "backend")


class Sample(NamedTuple):
    """Readings that were taken together. After merging, their means and extremes over a longer time."""

    start: float
    end: float
    group: str
    values: dict[str, float]
    extremes: dict[str, tuple[float, float]] | None = None

    def range(self, name: str) -> tuple[float, float]:
        return self.extremes[name] if self.extremes else (self.values[name], self.values[name])

    def merged(self, later: "Sample") -> "Sample":
        share = (later.end - later.start) / (later.end - self.start or 1)
        values = dict(self.values)
        extremes = dict(self.extremes) if self.extremes else {name: (value, value) for name, value in values.items()}
        for name, value in later.values.items():
            low, high = later.range(name)
            if name in values:
                value = values[name] + share * (value - values[name])
                low, high = min(low, extremes[name][0]), max(high, extremes[name][1])
            values[name], extremes[name] = value, (low, high)
        return Sample(self.start, later.end, self.group, values, extremes)


class Steps(NamedTuple):
    """One training step, or the sum of several. If `steps` is 0, work that no optimizer step followed."""

    start: float
    end: float
    steps: int
    phases: tuple[float, ...]
    rows: int
    aside: float  # Seconds spent on validation or on profiling. They lengthen a step, but don't make it a slow one.
    longest: float  # Seconds of the slowest step, without `aside`.
    compiles: int = 0
    restarts: float = 0  # The part of the data phase that was spent waiting for a loader's first batch.

    @property
    def seconds(self) -> float:
        return sum(self.phases)

    def merged(self, later: "Steps") -> "Steps":
        return Steps(
            self.start,
            later.end,
            self.steps + later.steps,
            tuple(map(operator.add, self.phases, later.phases)),
            self.rows + later.rows,
            self.aside + later.aside,
            max(self.longest, later.longest),
            self.compiles + later.compiles,
            self.restarts + later.restarts,
        )


NO_STEPS = Steps(0, 0, 0, (0,) * len(PHASES), 0, 0, 0)


class Facts(NamedTuple):
    """Values that seldom change, such as the number of cores. Each replaces the earlier value of that name."""

    values: dict[str, Any]


ReportFacts = Callable[[dict[str, Any]], None]


class Mark(NamedTuple):
    """The time at which a cell began."""

    time: float
    label: str


class Loop(NamedTuple):
    """An outermost loop of the user's code, or a long statement. It replaces an earlier record with the same start."""

    start: float
    end: float
    place: str
    text: str
    values: dict[str, Any]


class End(NamedTuple):
    time: float
    status: str


Record = Sample | Steps | Facts | Mark | Loop | End
_TYPES: dict[str, Any] = {"sample": Sample, "steps": Steps, "facts": Facts, "mark": Mark, "loop": Loop, "end": End}


def encode(record: Record) -> dict[str, Any]:
    return {"type": type(record).__name__.lower(), **record._asdict()}


def decode(fields: dict[str, Any]) -> Record:
    """The reverse of `encode`. It restores the tuples, which JSON has turned into lists."""
    record: Record = _TYPES[fields.pop("type")](**fields)
    if isinstance(record, Steps):
        return record._replace(phases=tuple(record.phases))
    if isinstance(record, Sample) and record.extremes:
        return record._replace(extremes={name: (low, high) for name, (low, high) in record.extremes.items()})
    return record
