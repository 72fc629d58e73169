"""Compares two recordings."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dlnb.core.units import format_count, format_duration, format_size
from dlnb.profiler import view
from dlnb.profiler.findings.evidence import Evidence
from dlnb.profiler.findings.ranking import diagnose
from dlnb.profiler.report import summary
from dlnb.profiler.report.table import Table
from dlnb.profiler.store.history import History
from dlnb.profiler.store.records import PHASES

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MEASURES = {"samples/s": "samples a second", "step": "a step's time", "time": "the whole time"}  # The best first.
_FORMATS: dict[str, Callable[[float], str]] = {
    "samples/s": format_count,
    "peak memory": format_size,
    "cores in use": "{:.1f}".format,
}


class Comparison:
    """Two recordings side by side, without their warm-up.

    The speed-up is by samples a second if both have that figure, or else by the time of a step, or else by the whole
    time.
    """

    def __init__(self, before: History, after: History) -> None:
        first, second = _figures(before), _figures(after)
        self._figures = {name: (value, second[name]) for name, value in first.items() if name in second}
        self._measure = next(name for name in _MEASURES if name in self._figures)
        old, new = self._figures[self._measure][:: -1 if self._measure == "samples/s" else 1]
        self._speedup = old / new if new else float("nan")
        self._findings = [", ".join(found.kind for found in diagnose(each)) or "none" for each in (before, after)]

    def plot(self) -> "Figure":
        """A step's phases before and after, as a matplotlib Figure."""
        names = [name for name in PHASES if name in self._figures] or ["step" if "step" in self._figures else "time"]
        return view.compared({name: self._figures[name] for name in names})

    def __repr__(self) -> str:
        return f"<Comparison: {self._headline()}>"

    def __str__(self) -> str:
        return "\n".join([self._headline(), *self._table().lines()])

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        return {"text/html": view.comparison(self._headline(), self._table()), "text/plain": repr(self)}

    def _headline(self) -> str:
        return f"{self._speedup:.2f}x as fast, by {_MEASURES[self._measure]}"

    def _table(self) -> Table:
        rows = [
            [name, *map(_FORMATS.get(name, format_duration), (old, new)), f"{new / old - 1:+.0%}" if old else ""]
            for name, (old, new) in self._figures.items()
        ]
        return Table(["", "before", "after", "change"], [*rows, ["findings", *self._findings, ""]])


def _figures(history: History) -> dict[str, float]:
    found: dict[str, float | None] = {"time": history.seconds}
    steady = Evidence(history).total
    total = steady if steady.steps else history.total
    if total.steps and total.seconds:
        found["step"] = total.seconds / total.steps
        if summary.phases(history):
            found |= {name: seconds / total.steps for name, seconds in zip(PHASES, total.phases, strict=True)}
        found["samples/s"] = total.rows / total.seconds or None
    found |= {"cores in use": history.mean("cpu"), "peak memory": summary.peak_memory(history)}
    return {name: value for name, value in found.items() if value is not None}
