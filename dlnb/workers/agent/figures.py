"""A Matplotlib backend for `%%remote` cells, which keeps each figure that is shown as a PNG."""

import io
import sys

from matplotlib.backend_bases import FigureManagerBase
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from dlnb.workers.agent.pictures import shown


def keep(figure: Figure) -> None:
    try:
        figure.savefig(file := io.BytesIO(), format="png", bbox_inches="tight")
    except Exception as error:  # A figure that can't be drawn must not cost the cell's results.
        print(f"A figure could not be drawn: {error}", file=sys.stderr)
    else:
        shown.append(file.getvalue())


def show(**_: object) -> None:
    """As in a notebook, this shows all of pyplot's figures, and closes them."""
    from matplotlib import pyplot

    for number in pyplot.get_fignums():
        keep(pyplot.figure(number))
    pyplot.close("all")


class FigureManager(FigureManagerBase):
    def show(self) -> None:
        """The figure appears with the others."""


class FigureCanvas(FigureCanvasAgg):
    manager_class = FigureManager
