"""`Board`, the state of a view. The widget, the terminal and the saved output all draw from it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from dlnb.core.events import Span
from dlnb.ui.drawing.series import Series

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Okabe and Ito's palette, which colour-blind readers can tell apart, on light and on dark.
BLUE, ORANGE, GREEN, PURPLE, RED, GREY = "#3d94cc", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#858585"
ACTIONS = {"forward": BLUE, "recompute": PURPLE, "backward": ORANGE, "weights": GREEN}


@dataclass(frozen=True)
class Line:
    name: str
    colour: str
    series: Series
    dots: bool = False


@dataclass(frozen=True)
class TimeAxis:
    """Seconds from 0, shared by charts that lie above each other."""

    end: float
    marks: tuple[tuple[float, str], ...] = ()


@dataclass(frozen=True)
class Chart:
    title: str
    x: str
    lines: tuple[Line, ...]
    log: bool = False
    percent: bool = False
    wide: bool = False
    unit: str = ""  # A unit that takes SI prefixes, such as s or B.
    axis: TimeAxis | None = None


@dataclass(frozen=True)
class Gantt:
    title: str
    rows: tuple[str, ...]
    spans: tuple[Span, ...]


class Board(Protocol):
    """The state of one view, whose size is bounded however many events come. A subclass inherits the parts it lacks."""

    listed_as: str = ""  # A name for the side panel, in place of the title.

    def ending(self) -> str:
        """How the work has ended, if the side panel is to keep it."""
        return ""

    def apply(self, event: Any) -> None:
        """Updates the state with one event."""

    def top(self) -> str:
        """HTML above the charts."""

    def charts(self) -> list[Chart]:
        return []

    def gantt(self) -> Gantt | None:
        return None

    def figure(self) -> "Figure":
        """The picture that the notebook saves. It has no axes while there is nothing to draw."""

    def bottom(self) -> str:
        """HTML below the charts."""

    def detail(self) -> str:
        """HTML at the very end, for what changes seldom and so need not be sent with each frame."""
        return ""

    def bar(self) -> tuple[str, int, int | None, str]:
        """For a terminal's progress bar and the side panel: a title, the steps done, their total, and a status."""

    def text(self) -> str: ...


def rows_of(charts: list[Chart]) -> list[list[Chart]]:
    """Each wide chart in a row of its own, and then the others in pairs."""
    wide, small = [chart for chart in charts if chart.wide], [chart for chart in charts if not chart.wide]
    return [[chart] for chart in wide] + [small[start : start + 2] for start in range(0, len(small), 2)]
