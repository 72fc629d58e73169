"""Folds events into a board and keeps a surface showing it, without ever holding up the work."""

import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from dlnb.core.errors import BadValue, Notice, suggest
from dlnb.core.interrupts import deferred
from dlnb.ui import markup, notebook, static_output, surfaces
from dlnb.ui.board import Board
from dlnb.ui.markup import Onward
from dlnb.ui.slot import Slot
from dlnb.ui.stopping import Background, Control

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_AGAIN = [("Run the cell again.", "")]


class Live:
    def __init__(self, board: Board, progress: Any, slower: float = 1) -> None:
        """A board that is `slower` is drawn less often."""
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
        self._control: Control | None = None
        self._painter: threading.Thread | None = None

    def open(
        self, events: Iterable[Any], background: Background | None = None, listed: bool = True, onward: Onward = ()
    ) -> None:
        """If `listed`, the side panel has it, whether or not the cell shows it.

        A notebook that is saved before the end shows the ways `onward`.
        """
        try:
            with deferred():
                self._events.extend(events)
                self._control = Control(background) if listed else None
                with self.current() as board:
                    if self._progress:
                        stop, plain = self._control.html() if self._control else "", self._progress == "plain"
                        self._surface = surfaces.choose(board, plain, self.slot, stop, onward or _AGAIN)
                self._painter = threading.Thread(target=self._paint, name="dlnb-view", daemon=True)
                self._painter.start()
        except BaseException:
            self.close()
            self.slot.clear()  # Or it would say "running" for good.
            raise

    def emit(self, event: Any) -> None:
        self._events.append(event)

    def close(self) -> None:
        """Leave the final output."""
        self._closing.set()
        with deferred():
            if self._painter:
                self._painter.join()
            self._show(lambda surface, board: surface.finish(board))
            self._surface = None

    def figure(self) -> "Figure":
        with self.current() as board:
            return board.figure()

    @property
    def is_in_this_cell(self) -> bool:
        return notebook.is_this_cell(self._cell) and not self.slot.was_cleared

    def bundle(self) -> dict[str, str]:
        """A result's rich display, but not in the cell that shows it already."""
        if self.is_in_this_cell:
            return {}
        with self.current() as board:
            shown = static_output.bundle(board, static_output.picture(board))
        is_running = self._painter and not self._closing.is_set()
        return {**shown, "text/html": markup.dated(shown["text/html"])} if is_running else shown

    @contextmanager
    def current(self) -> Iterator[Board]:
        """The board, up to date, and still while inside."""
        with self._lock:
            for _ in range(len(self._events)):
                self._board.fold(self._events.popleft())
            yield self._board

    def _paint(self) -> None:
        interval, frames, draws = self._surface.interval if self._surface else 1, 0, True
        try:
            self._post()
            while not self._closing.wait(interval * (self._slower if frames > 3 else 1)):
                draws = draws and self._show(lambda surface, board: surface.draw(board))
                self._post()
                frames += 1
        finally:
            if self._control:
                self._control.close()

    def _post(self) -> None:
        if self._control:
            with suppress(Exception), self.current() as board:  # The drawing reports a fault of the board's.
                self._control.update(board.bar)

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
