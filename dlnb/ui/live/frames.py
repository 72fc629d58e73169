"""Turns a board into the messages (frames) that update the widget. labextension/src/frame.ts reads them."""

from typing import Any

from dlnb.ui.drawing.board import ACTIONS, Board

# Snapshots repeat, since the server drops messages in a flood of prints, and a new view of the widget starts empty.
_SNAPSHOT_EVERY = 10
_LOADING = 8  # The widget's script may load too late for the first frames, so these are snapshots too.


class Frames:
    """Each frame is numbered. A snapshot holds everything, and the others only what changed."""

    def __init__(self) -> None:
        self._number = 0
        self._parts: dict[str, Any] = {}
        self._sent: dict[str, tuple[int, int]] = {}  # A line's stride and length.

    def next(self, board: Board, stop: str = "") -> dict[str, Any]:
        snapshot = self._number % _SNAPSHOT_EVERY == 0 or self._number < _LOADING
        if snapshot:
            self._parts, self._sent = {}, {}
        specs, lines, axis = [], {}, None
        for chart in board.charts():
            styles = []
            for line in chart.lines:
                key = f"{chart.title}/{line.name}"
                styles.append({"key": key, "name": line.name, "colour": line.colour, "dots": line.dots})
                stride, length = self._sent.get(key, (0, 0))
                start = length - 1 if stride == line.series.stride else 0  # The last bucket may have grown.
                lines[key] = {"start": start, "points": line.series.points(start)}
                self._sent[key] = line.series.stride, len(line.series)
            specs.append({**vars(chart), "lines": styles, "axis": chart.axis is not None})
            axis = chart.axis or axis
        gantt = board.gantt()
        parts = {
            "stop": stop,
            "top": board.top(),
            "bottom": board.bottom(),
            "detail": board.detail(),
            "charts": specs,
            "end": axis and axis.end,
            "marks": axis and axis.marks,
            "gantt": gantt and {**vars(gantt), "colours": ACTIONS},
        }
        changed = {name: part for name, part in parts.items() if self._parts.get(name, ...) != part}
        self._parts, self._number = parts, self._number + 1
        return {"number": self._number, "snapshot": snapshot, "lines": lines, **changed}
