"""Draws a board's charts with matplotlib, in grey on no background, which suits light and dark themes."""

import io
from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import EngFormatter, FuncFormatter, MaxNLocator, NullFormatter

from dlnb.ui.drawing.board import ACTIONS, GREY, Chart, Gantt, TimeAxis, rows_of

_SIZE = 10


class _Figure(Figure):
    def _repr_png_(self) -> bytes:
        """Lets the figure display in a notebook that never imported pyplot."""
        return png(self)


def blank(height: float) -> Figure:
    return _Figure(figsize=(8, height), layout="constrained", facecolor="none")


def draw(charts: list[Chart], gantt: Gantt | None) -> Figure:
    rows = rows_of(charts)
    heights = [1.15 if row[0].axis else 2.3 if row[0].wide else 1.5 for row in rows]
    if gantt:
        heights.append(0.85 + min(3.0, 0.24 * len(gantt.rows)))
    figure = blank(sum(heights) or 1)
    if heights:
        grid = figure.add_gridspec(len(heights), 2, height_ratios=heights)
        for number, row in enumerate(rows):
            for column, chart in enumerate(row):
                _chart(figure.add_subplot(grid[number, column] if len(row) > 1 else grid[number, :]), chart)
        if gantt:
            _gantt(figure.add_subplot(grid[-1, :]), gantt)
    return figure


def stacked(title: str, rows: list[str], parts: Sequence[tuple[str, str, Sequence[float]]], unit: str = "s") -> Figure:
    """A bar for each row, from each part's name, colour and values."""
    figure = blank(0.9 + 0.35 * len(rows))
    axes, starts = figure.add_subplot(), [0.0] * len(rows)
    style(axes, title, "")
    for name, colour, values in parts:
        axes.barh(rows, values, 0.7, starts, color=colour, label=name)
        starts = [start + value for start, value in zip(starts, values, strict=True)]
    axes.invert_yaxis()
    axes.grid(False, axis="y")
    axes.xaxis.set_major_formatter(EngFormatter(unit))
    legend(axes, list(axes.containers))
    return figure


def png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130, transparent=True, metadata={"Software": None})
    return buffer.getvalue()


def style(axes: Axes, title: str, x: str) -> None:
    axes.set_title(title, loc="left", color=GREY, fontsize=_SIZE, fontweight="bold", parse_math=False)
    axes.set_xlabel(x, loc="right", color=GREY, fontsize=_SIZE - 1, labelpad=1)
    axes.tick_params(which="both", colors=GREY, labelsize=_SIZE - 1, length=0)
    axes.set_facecolor("none")
    axes.set_axisbelow(True)
    axes.grid(color=GREY, alpha=0.2, linewidth=0.6)
    axes.spines[:].set_visible(False)


def legend(axes: Axes, handles: list[Any]) -> None:
    place: dict[str, Any] = {"loc": "lower right", "bbox_to_anchor": (1, 1), "borderaxespad": 0, "borderpad": 0.2}
    axes.legend(handles=handles, ncols=6, frameon=False, labelcolor=GREY, fontsize=_SIZE - 1, handlelength=1, **place)


def _chart(axes: Axes, chart: Chart) -> None:
    style(axes, chart.title + (" (log scale)" if chart.log else ""), chart.x)
    for line in chart.lines:
        x, mean, low, high = zip(*line.series.points(), strict=True)
        marker = "o" if len(x) == 1 or (line.dots and len(x) < 60) else ""
        axes.plot(x, mean, color=line.colour, label=line.name, linewidth=1.4, marker=marker, markersize=3.5)
        if low != high:
            axes.fill_between(x, low, high, color=line.colour, alpha=0.22, linewidth=0)
    axes.set_xlim(left=0)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    values = {mean for line in chart.lines for _, mean, _, _ in line.series.points()}
    if min(values) > 0 and max(values) < 1.0001 * min(values) and not chart.percent:  # Such as a constant rate.
        axes.set_ylim(0, 2 * max(values))
    if chart.log:
        axes.set_yscale("log")
        axes.yaxis.set_minor_formatter(NullFormatter())
    else:
        axes.yaxis.set_major_locator(MaxNLocator(5 if chart.wide else 3, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda y, _: f"{100 * y:g}%" if chart.percent else f"{y:g}"))
    if len(chart.lines) > 1:
        legend(axes, list(axes.get_lines()))
    if chart.axis:
        _over_time(axes, chart, chart.axis)


def _over_time(axes: Axes, chart: Chart, axis: TimeAxis) -> None:
    size, name = next(unit for unit in [(3600, "h"), (60, "min"), (1, "s")] if axis.end >= 3 * unit[0] or unit[0] == 1)
    ticks = MaxNLocator(7, steps=[1, 2, 5, 10]).tick_values(0, axis.end / size)
    axes.set_xticks([size * tick for tick in ticks], [f"{tick:g} {name}" for tick in ticks])
    axes.set(xlim=(0, axis.end), xlabel="")
    highest = max(high for line in chart.lines for *_, high in line.series.points())
    axes.set_ylim(0, 1.08 * (1 if chart.percent else highest or 1))
    if chart.unit and not chart.percent:
        axes.yaxis.set_major_formatter(EngFormatter(chart.unit))
    labelled = -axis.end
    for time, label in axis.marks:
        axes.axvline(time, color=GREY, linewidth=0.7, linestyle=":")
        if axes is axes.figure.axes[0] and time - labelled > axis.end / 20:
            place = axes.get_xaxis_transform()
            axes.text(time, 1, f" {label}", transform=place, va="top", color=GREY, size=_SIZE - 2, parse_math=False)
            labelled = time


def _gantt(axes: Axes, gantt: Gantt) -> None:
    style(axes, gantt.title, "ms")
    edge: dict[str, Any] = {"edgecolor": (1, 1, 1, 0.55), "linewidth": 0.5 if len(gantt.spans) < 150 else 0}
    for row in range(len(gantt.rows)):
        spans = [span for span in gantt.spans if span.stage == row]
        bars = [(1000 * span.start, 1000 * (span.end - span.start)) for span in spans]
        axes.broken_barh(bars, (row - 0.4, 0.8), facecolors=[ACTIONS[span.action] for span in spans], **edge)
    every = -(-len(gantt.rows) // 12)
    axes.set_yticks(range(0, len(gantt.rows), every), gantt.rows[::every])
    axes.set_ylim(len(gantt.rows) - 0.5, -0.5)
    axes.set_xlim(0, 1000 * max(span.end for span in gantt.spans))
    axes.grid(False, axis="y")
    used = {span.action for span in gantt.spans}
    legend(axes, [Patch(color=colour, label=action) for action, colour in ACTIONS.items() if action in used])
