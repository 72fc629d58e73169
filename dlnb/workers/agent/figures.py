"""A Matplotlib backend for `%%remote` cells, which sends each figure that is shown to the notebook, as a PNG."""

import io
import sys
from typing import Any

from matplotlib.backend_bases import FigureManagerBase
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from dlnb.workers.agent import pictures


def send(figure: Figure) -> None:
    try:
        figure.savefig(file := io.BytesIO(), format="png", bbox_inches="tight")
    except Exception as error:  # A figure that can't be drawn must not cost the cell's results.
        print(f"A figure could not be drawn: {error}", file=sys.stderr)
    else:
        pictures.show(file.getvalue())


def show(*also: Any, **_: object) -> None:
    """As in a notebook, this shows all of pyplot's figures, and closes them."""
    pyplot = sys.modules.get("matplotlib.pyplot")
    figures = list(map(pyplot.figure, pyplot.get_fignums())) if pyplot else []
    if pyplot:
        pyplot.close("all")  # First, so that an interrupt leaves none for the next cell.
    for figure in dict.fromkeys([*figures, *filter(pictures.is_figure, also)]):
        send(figure)


class FigureManager(FigureManagerBase):
    def show(self) -> None:
        """The figure appears with the others."""


class FigureCanvas(FigureCanvasAgg):
    manager_class = FigureManager
