"""Runs a live view. The work only queues events, and a thread applies them to a board and redraws it."""

import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from dlnb.core.errors import BadValue, Notice, suggest
from dlnb.core.interrupts import deferred
from dlnb.ui import notebook
from dlnb.ui.drawing import markup, static_output
from dlnb.ui.drawing.board import Board
from dlnb.ui.drawing.markup import NextSteps
from dlnb.ui.live import surfaces
from dlnb.ui.live.slot import Slot
from dlnb.ui.live.stop_button import Background, Description, StopButton

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_AGAIN = [("Run the cell again.", "")]


class Live:
    def __init__(self, board: Board, progress: Any, slower: float = 1) -> None:
        """The time between two redraws grows, until it is `slower` times as long."""
        if progress not in (True, False, "plain"):
            raise BadValue(f"`progress` is True, False or plain; got {progress!r}.{suggest(str(progress), ['plain'])}")
        self._board, self._progress, self._slower = board, progress, slower
        self.slot = Slot()
        self.in_cell = bool(progress) and notebook.in_notebook()
        self._cell = notebook.cell_number() if self.in_cell else None
        self._events: deque[Any] = deque()
        self._lock = threading.RLock()
        self._closing = threading.Event()
        self._surface: surfaces.Surface | None = None
        self._stop_button: StopButton | None = None
        self._draw_thread: threading.Thread | None = None

    def open(
        self,
        events: Iterable[Any],
        background: Background | None = None,
        listed: bool = True,
        next_steps: NextSteps = (),
    ) -> None:
        """Starts the view. If `listed`, the side panel lists the run, even if the cell shows nothing.

        `next_steps` tells the reader of a notebook that was saved in mid-run how to continue.
        """
        try:
            with deferred():
                self._events.extend(events)
                self._stop_button = StopButton(background) if listed else None
                with self.current() as board:
                    if self._progress:
                        stop, plain = self._stop_button.html() if self._stop_button else "", self._progress == "plain"
                        self._surface = surfaces.choose(board, plain, self.slot, stop, next_steps or _AGAIN)
                self._draw_thread = threading.Thread(target=self._draw_loop, name="dlnb-view", daemon=True)
                self._draw_thread.start()
        except BaseException:
            self.close()
            self.slot.clear()  # Otherwise the view would say "running" for ever.
            raise

    def emit(self, event: Any) -> None:
        self._events.append(event)

    def close(self) -> None:
        """Stops redrawing, and leaves the final output in the cell."""
        self._closing.set()
        with deferred():
            if self._draw_thread:
                self._draw_thread.join()
            self._show(lambda surface, board: surface.finish(board))
            self._surface = None

    def figure(self) -> "Figure":
        with self.current() as board:
            return board.figure()

    @property
    def is_in_this_cell(self) -> bool:
        return notebook.is_this_cell(self._cell) and not self.slot.was_cleared

    def bundle(self) -> dict[str, str]:
        """A result's rich display. It is empty in the cell that already shows this view."""
        if self.is_in_this_cell:
            return {}
        with self.current() as board:
            shown = static_output.bundle(board, static_output.picture(board))
        is_running = self._draw_thread and not self._closing.is_set()
        return {**shown, "text/html": markup.dated(shown["text/html"])} if is_running else shown

    @contextmanager
    def current(self) -> Iterator[Board]:
        """The board with all queued events applied. It doesn't change inside the block."""
        with self._lock:
            for _ in range(len(self._events)):
                self._board.apply(self._events.popleft())
            yield self._board

    def _draw_loop(self) -> None:
        interval, frames, can_draw = self._surface.interval if self._surface else 1, 0, True
        try:
            self._post()
            while not self._closing.wait(interval * min(self._slower, 1 + frames // 4)):
                can_draw = can_draw and self._show(lambda surface, board: surface.draw(board))
                self._post()
                frames += 1
        finally:
            if self._stop_button:
                with suppress(Exception), self.current() as board:
                    self._stop_button.close(board.ending(), self._describe)
                self._stop_button.close()

    def _describe(self) -> Description:
        title, done, total, words = self._board.bar()
        return self._board.listed_as or title, done, total, words

    def _post(self) -> None:
        if self._stop_button:
            with suppress(Exception), self.current():  # If the board has a bug, `_show` reports it.
                self._stop_button.update(self._describe)

    def _show(self, action: Callable[[surfaces.Surface, Board], None]) -> bool:
        """A fault in drawing must not cost the user their run."""
        try:
            with self.current() as board:
                if self._surface:
                    action(self._surface, board)
        except Exception as error:
            warnings.warn(f"dlnb could not draw its view: {error!r}", Notice, stacklevel=1)
            return False
        return True
