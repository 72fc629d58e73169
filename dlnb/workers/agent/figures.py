"""A Matplotlib backend that sends a `%%remote` cell's figures to the notebook. Outside such a cell, it acts as Agg."""

import io
import sys
from typing import Any

from matplotlib.backend_bases import FigureManagerBase
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from dlnb.workers.agent import pictures


def as_png(figure: Figure) -> bytes | None:
    if figure.get_children() == [figure.patch]:
        return None
    try:
        figure.savefig(file := io.BytesIO(), format="png", bbox_inches="tight")
    except Exception as error:  # A figure that can't be drawn must not cost the cell's results.
        print(f"A figure could not be drawn: {error}", file=sys.stderr)
        return None
    return file.getvalue()


def show(*also: Any, **_: object) -> None:
    """As in a notebook, this shows all of pyplot's figures, and closes them."""
    if not pictures.in_cell:
        return
    pyplot = sys.modules.get("matplotlib.pyplot")
    found = list(map(pyplot.figure, pyplot.get_fignums())) if pyplot else []
    for figure in dict.fromkeys([*found, *(each for each in also if isinstance(each, Figure))]):
        pictures.publish({"image/png": as_png(figure)})
    if pyplot:
        pyplot.close("all")


class FigureManager(FigureManagerBase):
    def show(self) -> None:
        """The figure appears with the others."""


class FigureCanvas(FigureCanvasAgg):
    manager_class = FigureManager
