"""Draws counts: a labelled bar for each of a few classes, or an outline and a ranking for many."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, get_font
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter

from dlnb.core.units import format_count
from dlnb.ui.drawing import figure
from dlnb.ui.drawing.board import BLUE, GREY, ORANGE

Counts = np.ndarray[Any, Any]

_NAMED = 32
_COLUMNS = 250


def draw(counts: Counts, names: Sequence[str] | None, what: str, x: str) -> Figure:
    if not counts.any():
        return figure.blank(1)
    if len(counts) <= _NAMED:
        drawing = figure.blank(0.55 + 0.2 * len(counts))
        _named(drawing.add_subplot(), counts, names or (), f"{what} by {x}")
    else:
        drawing = figure.blank(4.2)
        above, below = drawing.subplots(2)
        log = counts.max() > 100 * counts[counts > 0].min()
        _outline(above, counts, f"{what} by {x}", x, log)
        _ranking(below, counts, f"{what} by rank", log)
    return drawing


def _named(axes: Axes, counts: Counts, names: Sequence[str], title: str) -> None:
    figure.style(axes, title, "")
    places = range(len(counts))
    bars = axes.barh(places, counts, height=0.72, color=BLUE)
    for text, count in zip(axes.bar_label(bars, padding=4, fontsize=9), counts, strict=True):
        text.set(text=f"{count:,}" if count else "empty", color=GREY if count else ORANGE)
    labels = [_label(names[place] if place < len(names) else "") or str(place) for place in places]
    axes.set_yticks(places, labels, parse_math=False)
    axes.set(xlim=(0, 1.14 * counts.max()), ylim=(len(counts) - 0.5, -0.5), xticks=[])
    axes.grid(False)


def _label(name: str) -> str:
    """The name, shortened. Empty if the font lacks one of its characters."""
    font, name = get_font(findfont(FontProperties())), name.strip()
    if not all(font.get_char_index(ord(letter)) for letter in name):
        return ""
    return name if len(name) <= 28 else f"{name[:27]}…"


def _outline(axes: Axes, counts: Counts, title: str, x: str, log: bool) -> None:
    """A column of several bins shows their mean and also their maximum, so that no spike is averaged away."""
    figure.style(axes, title + (" (log scale)" if log else ""), x)
    width = -(-len(counts) // _COLUMNS)
    starts = np.arange(0, len(counts), width)
    edges = np.append(starts, len(counts))
    means = np.add.reduceat(counts, starts) / np.diff(edges)
    axes.stairs(means, edges - 0.5, fill=True, color=BLUE, linewidth=0)
    if width > 1:
        axes.stairs(np.maximum.reduceat(counts, starts), edges - 0.5, fill=True, color=BLUE, alpha=0.3, linewidth=0)
        shades = [(1.0, f"mean of {width:,}"), (0.3, "largest")]
        figure.legend(axes, [Patch(color=BLUE, alpha=alpha, linewidth=0, label=label) for alpha, label in shades])
    axes.set_xlim(-0.5, len(counts) - 0.5)
    axes.xaxis.set_major_locator(MaxNLocator(8, integer=True, steps=[1, 2, 5, 10]))
    _scale(axes, counts, log, floor=min(1.0, means[means > 0].min()))


def _ranking(axes: Axes, counts: Counts, title: str, log: bool) -> None:
    figure.style(axes, title + (" (log scale)" if log else ""), "rank")
    ranked = np.sort(counts[counts > 0])[::-1]
    ranks = np.arange(1, len(ranked) + 1)
    if len(ranks) > 4 * _COLUMNS:
        ranks = np.unique(np.r_[np.geomspace(1, len(ranks), 400), np.linspace(1, len(ranks), 400)].round().astype(int))
    axes.plot(ranks, ranked[ranks - 1], color=BLUE, linewidth=1.6, marker="o" * (len(ranks) < 40), markersize=3.5)
    if len(ranked) < len(counts):
        span = axes.axvspan(len(ranked) + 0.5, len(counts) + 0.5, color=ORANGE, alpha=0.3, linewidth=3, label="empty")
        figure.legend(axes, [span])
    if log and len(counts) > _COLUMNS:
        axes.set_xscale("log")
    axes.set_xlim(0.9, len(counts) + 0.5)
    _scale(axes, counts, log, floor=ranked[-1])


def _scale(axes: Axes, counts: Counts, log: bool, floor: float) -> None:
    if log:
        axes.set_yscale("log")
        axes.set_ylim(floor / 2, 1.5 * counts.max())
    else:
        axes.set_ylim(0, 1.08 * counts.max())
        axes.yaxis.set_major_locator(MaxNLocator(4, integer=True, steps=[1, 2, 5, 10]))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(FuncFormatter(lambda value, _: format_count(value)))
        axis.set_minor_formatter(NullFormatter())
