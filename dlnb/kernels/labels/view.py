"""The view of `%bincount`: its figures, its chart and its table of classes."""

from typing import TYPE_CHECKING, Any

import numpy as np

from dlnb.core.lines import format_table
from dlnb.core.units import plural
from dlnb.kernels.labels.summary import Counted, Summary
from dlnb.ui.drawing import markup
from dlnb.ui.drawing.board import Board
from dlnb.ui.live.live_view import Live

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LISTED = 12  # Up to this many classes, the table has them all.
_ENDS = 5


class View:
    latest: Counted

    def __init__(self, progress: Any) -> None:
        self.live = Live(CountBoard(), "plain" if progress is True else progress)  # The widget draws no bars.
        self._open = False

    def emit(self, event: Counted) -> None:
        self.latest = event
        if self._open:
            self.live.emit(event)
        else:
            self._open = True
            self.live.open([event])

    def close(self, event: Counted) -> None:
        """If the count failed before anything was shown, only the error appears."""
        if self._open or event.status != "failed":
            self.emit(event)
            self.live.close()


class CountBoard(Board):
    def __init__(self) -> None:
        self._latest = Counted(Summary(np.zeros(0, np.int64)))

    def apply(self, event: Counted) -> None:
        self._latest = event

    def top(self) -> str:
        latest = self._latest
        parts = [markup.heading("bincount", latest.status, self._source())]
        if latest.total and latest.status != "finished":
            parts.append(markup.progress(latest.done / latest.total, latest.status))
        parts.append(markup.figures(self._figures()))
        return "".join(parts + [markup.note(text, warning=True) for text in self._warnings()])

    def figure(self) -> "Figure":
        from dlnb.ui.content import bar_charts

        return bar_charts.draw(self._latest.summary.counts, self._latest.summary.names, "labels", "class")

    def bottom(self) -> str:
        if not self._latest.summary.total:
            return ""
        hint = "The weights make each class count the same in a loss. The result has them as .weights."
        return markup.table(*self._table()) + markup.small(hint)

    def bar(self) -> tuple[str, int, int | None, str]:
        return "bincount", self._latest.done, self._latest.total, plural(self._latest.summary.total, "label")

    def text(self) -> str:
        header, rows = self._table()
        lines = [f"bincount {self._latest.status}: {self._source()}"]
        lines += [", ".join(f"{name} {value}" for name, value in self._figures()), *self._warnings()]
        return "\n".join(lines + format_table([header, *rows]))

    def _source(self) -> str:
        latest = self._latest
        if not latest.unit:
            return latest.source
        if latest.total and latest.status != "finished":
            return f"{latest.source}, {latest.done:,} of {plural(latest.total, latest.unit)}"
        return f"{latest.source}, {plural(latest.done, latest.unit)}"

    def _figures(self) -> list[tuple[str, str]]:
        summary = self._latest.summary
        figures = [("labels", f"{summary.total:,}"), ("classes", f"{len(summary.counts):,}")]
        if summary.total:
            figures += [("imbalance", f"{_number(summary.imbalance)} to 1"), ("empty", f"{len(summary.empty):,}")]
        return [*figures, ("left out", f"{summary.ignored:,}")] if summary.ignored else figures

    def _warnings(self) -> list[str]:
        latest, empty = self._latest, self._latest.summary.empty
        found = [latest.warning] if latest.warning else []
        if len(empty) and latest.summary.total and latest.status == "finished":
            more = f", and {len(empty) - 8:,} more" if len(empty) > 8 else ""
            named = (f"{number} ({name})" if (name := self._name(number)) else str(number) for number in empty[:8])
            found.append(f"Empty classes: {', '.join(named)}{more}.")
        return found

    def _table(self) -> tuple[list[str], list[list[str]]]:
        summary = self._latest.summary

        def row(number: int) -> list[str]:
            count, name = int(summary.counts[number]), [self._name(number)] if summary.names else []
            share = f"{_number(100 * count / max(1, summary.total))}%"
            return [str(number), *name, f"{count:,}", share, _number(summary.weights[number])]

        header = ["class", *["name"] * bool(summary.names), "count", "share", "weight"]
        if len(summary.counts) <= _LISTED:
            return header, list(map(row, range(len(summary.counts))))
        if len(summary.ranked) <= _LISTED:
            return header, list(map(row, summary.ranked))
        gap = [f"{len(summary.ranked) - 2 * _ENDS:,} more", *[""] * (len(header) - 1)]
        return header, [*map(row, summary.ranked[:_ENDS]), gap, *map(row, summary.ranked[-_ENDS:])]

    def _name(self, number: int) -> str:
        names = self._latest.summary.names or ()
        name = names[number] if number < len(names) else ""
        name = name if name.isprintable() and name == name.strip() else repr(name)  # Tokens may be white space.
        return name if len(name) <= 60 else f"{name[:59]}…"


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else np.format_float_positional(value, 3, fractional=False, trim="-")
