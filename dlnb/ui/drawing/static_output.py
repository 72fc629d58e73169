"""Renders a board as output that needs no kernel and no script, which is what a saved notebook holds."""

import base64
from html import escape

from dlnb.ui.drawing import markup, svg_charts
from dlnb.ui.drawing.board import Board


def picture(board: Board) -> str:
    """The charts as a PNG in base 64, or '' if there are none yet."""
    from dlnb.ui.drawing import figure

    drawing = board.figure()
    return base64.b64encode(figure.png(drawing)).decode() if drawing.axes else ""


def bundle(board: Board, png: str, stop: str = "", next_steps: str = "") -> dict[str, str]:
    """Viewers show the HTML. The bare picture is for those that can't, such as nbconvert to PDF."""
    html = _html(board, png and f"data:image/png;base64,{png}", stop, next_steps)
    return {"text/html": html, "text/plain": board.text(), **({"image/png": png} if png else {})}


def quick_bundle(board: Board, stop: str, next_steps: str) -> dict[str, str]:
    """Like `bundle`, but with simpler SVG charts that take almost no time to draw."""
    return {"text/html": _html(board, svg_charts.source(board.charts()), stop, next_steps), "text/plain": board.text()}


def _html(board: Board, source: str, stop: str, next_steps: str) -> str:
    about = ", ".join(chart.title for chart in board.charts()) or ("timeline" if board.gantt() else board.bar()[0])
    image = f'<img alt="Charts: {escape(about)}" style="width:100%;margin:6px 0 0" src="{source}">' if source else ""
    return markup.result(stop + board.top() + image + board.bottom() + board.detail() + next_steps)
