"""A board as output that needs no kernel and no script: what a saved notebook holds."""

import base64
from html import escape

from dlnb.ui import markup
from dlnb.ui.board import Board


def picture(board: Board) -> str:
    """The charts as a PNG in base 64, or '' if there are none yet."""
    from dlnb.ui import figure

    drawing = board.figure()
    return base64.b64encode(figure.png(drawing)).decode() if drawing.axes else ""


def bundle(board: Board, png: str, stop: str = "") -> dict[str, str]:
    """Viewers show the HTML. The bare picture is for those that can't, such as nbconvert to PDF."""
    about = escape(
        ", ".join(chart.title for chart in board.charts()) or ("timeline" if board.gantt() else board.bar()[0])
    )
    image = f'<img alt="Charts: {about}" style="width:100%;margin:6px 0 0" src="data:image/png;base64,{png}">'
    inside = stop + board.top() + (image if png else "") + board.bottom() + board.detail()
    return {"text/html": markup.result(inside), "text/plain": board.text(), **({"image/png": png} if png else {})}
