"""Draws a board's charts as SVG, for the static copy of a live view.

The copy is renewed every few seconds while the user's code runs. matplotlib would hold the GIL a hundred times as long.
"""

import base64
import math
from collections.abc import Callable
from html import escape

from dlnb.core.units import format_count, format_duration, format_size
from dlnb.ui.drawing.board import GREY, Chart, rows_of

_WIDTH, _LEFT, _RIGHT, _TOP, _BOTTOM = 780, 62, 14, 24, 22  # Pixels: of the picture, and around each plot.


def source(charts: list[Chart]) -> str:
    """The charts as a data URL for an image's `src`, or '' if there is nothing to draw."""
    parts, top = [], 0
    for row in rows_of([chart for chart in charts if any(line.series for line in chart.lines)]):
        width, height = _WIDTH // len(row), 200 if row[0].wide and not row[0].axis else 120
        for column, chart in enumerate(row):
            parts.append(f'<g transform="translate({column * width} {top})">{_chart(chart, width, height)}</g>')
        top += height
    style = f'font-family="sans-serif" font-size="11" fill="{GREY}"'
    svg = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {top}" {style}>{"".join(parts)}</svg>'
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}" if parts else ""


def _chart(chart: Chart, width: int, height: int) -> str:
    lines = [(line, points) for line in chart.lines if (points := line.series.points())]
    values = [mean for _, points in lines for _, mean, _, _ in points]
    low, high = min(values), max(values)
    if chart.axis or math.isclose(low, high, rel_tol=1e-4):  # Such as memory, or a constant learning rate.
        low, high = (min(0.0, low), max(0.0, high) or 1.0)
    is_log = chart.log and low > 0
    scale: Callable[[float], float] = math.log if is_log else float
    end = chart.axis.end if chart.axis else max(points[-1][0] for _, points in lines)
    right, bottom = width - _RIGHT, height - _BOTTOM

    def place(x: float, y: float) -> tuple[float, float]:
        share = (scale(y) - scale(low)) / (scale(high) - scale(low))
        return round(_LEFT + (right - _LEFT) * x / (end or 1), 1), round(bottom - (bottom - _TOP) * share, 1)

    keys = "".join(f'<tspan dx="12" fill="{line.colour}">■</tspan> {escape(line.name)}' for line, _ in lines)
    last = format_duration(end) if chart.axis else f"{chart.x} {end:,.0f}"
    parts = [
        f'<text y="14" font-weight="bold" font-size="13">{escape(chart.title)}{" (log scale)" * is_log}</text>',
        f'<text x="{right}" y="14" text-anchor="end">{keys}</text>' * (len(lines) > 1),
        f'<path d="M{_LEFT} {_TOP}H{right}M{_LEFT} {bottom}H{right}" stroke="{GREY}" opacity="0.3"/>',
        f'<text x="{_LEFT - 6}" y="{_TOP + 4}" text-anchor="end">{_label(chart, high)}</text>',
        f'<text x="{_LEFT - 6}" y="{bottom + 4}" text-anchor="end">{_label(chart, low)}</text>',
        f'<text x="{_LEFT}" y="{bottom + 14}">0</text>',
        f'<text x="{right}" y="{bottom + 14}" text-anchor="end">{escape(last)}</text>',
    ]
    for line, points in lines:
        places = [place(x, mean) for x, mean, _, _ in points]
        path = " ".join(f"{x:g},{y:g}" for x, y in places)
        parts.append(f'<polyline points="{path}" fill="none" stroke="{line.colour}" stroke-width="1.5"/>')
        if len(places) == 1 or (line.dots and len(places) < 60):
            parts += [f'<circle cx="{x:g}" cy="{y:g}" r="2.5" fill="{line.colour}"/>' for x, y in places]
    return "".join(parts)


def _label(chart: Chart, value: float) -> str:
    if chart.percent:
        return f"{100 * value:.3g}%"
    if chart.unit == "s":
        return format_duration(value)
    if chart.unit.startswith("B"):
        return format_size(value) + escape(chart.unit[1:])
    return format_count(value) if value >= 1000 else f"{value:.4g}"
