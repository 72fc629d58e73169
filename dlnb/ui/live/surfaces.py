"""The three ways to draw a live board: a widget, plain HTML that is replaced, and a terminal's progress bar."""

import sys
import time
from pathlib import Path
from typing import Protocol

from dlnb.ui.drawing import markup, static_output
from dlnb.ui.drawing.board import Board
from dlnb.ui.drawing.markup import NextSteps
from dlnb.ui.live.frames import Frames
from dlnb.ui.live.slot import Slot
from dlnb.ui.notebook import in_notebook

_COPY_EVERY = 2.0  # Seconds.


class Surface(Protocol):
    interval: float  # Seconds between two calls of `draw`.

    def draw(self, board: Board) -> None: ...

    def finish(self, board: Board) -> None: ...


def has_widget() -> bool:
    """Whether the widget's script was built. It is missing if dlnb was installed without Node."""
    return (Path(__file__).parents[1] / "static" / "widget.js").exists()


def choose(board: Board, plain: bool, slot: Slot, stop: str, next_steps: NextSteps) -> Surface:
    """`stop` is the HTML of the Stop button."""
    if not in_notebook():
        return Terminal(board)
    return (Widget if has_widget() and not plain else Plain)(board, slot, stop, next_steps)


class Widget:
    interval = 0.25

    def __init__(self, board: Board, slot: Slot, stop: str, next_steps: NextSteps) -> None:
        from dlnb.ui.live.widget import LiveWidget

        self._frames, self._widget = Frames(), LiveWidget(cover=slot.cover)
        self._slot, self._stop, self._next_steps = slot, stop, next_steps
        slot.show_widget(self._widget, self._copy(board))

    def draw(self, board: Board) -> None:
        self._widget.send(self._frames.next(board, self._stop))
        if time.monotonic() >= self._next_copy:
            self._slot.refresh(self._copy(board))

    def finish(self, board: Board) -> None:
        try:
            # Remove the Stop button first. Beside a cell that holds the GIL, the picture can take a minute.
            self._widget.send(self._frames.next(board))
            self._slot.refresh(static_output.quick_bundle(board, "", ""))
            self._slot.show(static_output.bundle(board, static_output.picture(board)))
        finally:
            self._widget.discard()

    def _copy(self, board: Board) -> dict[str, str]:
        self._next_copy = time.monotonic() + _COPY_EVERY
        return static_output.quick_bundle(board, self._stop, markup.next_steps(self._next_steps))


class Plain:
    interval = 1.0

    def __init__(self, board: Board, slot: Slot, stop: str, next_steps: NextSteps) -> None:
        self._png, self._next_picture = "", time.perf_counter()
        self._slot, self._stop, self._next_steps = slot, stop, next_steps
        self._show(board)

    def draw(self, board: Board) -> None:
        if time.perf_counter() >= self._next_picture:
            start = time.thread_time()
            self._png = static_output.picture(board)
            # Drawing holds the GIL, so it gets a small share of the time.
            self._next_picture = time.perf_counter() + min(30.0, 40 * (time.thread_time() - start))
        self._show(board)

    def finish(self, board: Board) -> None:
        self._slot.show(static_output.bundle(board, static_output.picture(board)))

    def _show(self, board: Board) -> None:
        self._slot.show(
            static_output.bundle(board, self._png, self._stop, markup.next_steps(self._next_steps)), live=True
        )


class Terminal:
    interval = 0.2

    def __init__(self, board: Board) -> None:
        from tqdm import tqdm

        class Bar(tqdm):  # type: ignore[type-arg]
            monitor_interval = 0  # Its thread would outlive the run.

        title, done, total, _ = board.bar()
        self._bar = Bar(desc=title, initial=done, total=total, unit="step", leave=False, disable=None)

    def draw(self, board: Board) -> None:
        _, done, _, words = board.bar()
        self._bar.set_postfix_str(words, refresh=False)
        self._bar.update(done - self._bar.n)

    def finish(self, board: Board) -> None:
        self._bar.close()
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        print(board.text().encode(encoding, "replace").decode(encoding), flush=True)
