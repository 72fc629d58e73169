"""The view of `dlnb.compare`: a table of runs, and their curves in the same charts."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import cycle
from typing import TYPE_CHECKING

from dlnb.core.events import Restored
from dlnb.ui.drawing import markup
from dlnb.ui.drawing.board import BLUE, GREEN, GREY, ORANGE, PURPLE, RED, Board, Chart, Line
from dlnb.ui.drawing.series import Series

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_COLOURS = (BLUE, ORANGE, GREEN, PURPLE, RED, GREY)


class ComparedRuns(Board):
    def __init__(self, header: list[str], rows: list[list[str]], runs: Sequence[tuple[str, Restored]]) -> None:
        self._table, self._lines = markup.table(header, rows), defaultdict[str, list[Line]](list)
        for (name, history), colour in zip(runs, cycle(_COLOURS)):
            curves = defaultdict[str, Series](Series)
            for step, loss in enumerate(history.losses, 1):
                curves["loss"].add(step, loss)
            for step, metrics in history.validations.items():
                for metric, value in metrics.items():
                    curves[metric].add(step, value)
            for metric, series in curves.items():
                self._lines[metric] += [Line(name, colour, series, dots=metric != "loss")] if series else []

    def apply(self, event: object) -> None:
        """It shows the runs as they were when they were compared."""

    def top(self) -> str:
        return self._table

    def charts(self) -> list[Chart]:
        return [
            Chart(name.replace("_", " "), "step", tuple(lines), percent=name.endswith("accuracy"), wide=name == "loss")
            for name, lines in self._lines.items()
            if lines
        ]

    def figure(self) -> "Figure":
        from dlnb.ui.drawing.figure import draw

        return draw(self.charts(), None)

    def bottom(self) -> str:
        return ""

    def bar(self) -> tuple[str, int, int | None, str]:
        return "comparison", 0, None, ""

    def text(self) -> str:
        return ""
