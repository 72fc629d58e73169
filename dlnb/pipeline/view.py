"""Shows a run's events."""

import warnings
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

from dlnb.core.errors import Notice
from dlnb.core.events import Ended, Event, Noted, Printed, Started
from dlnb.core.interrupts import in_main_thread
from dlnb.ui import static_output
from dlnb.ui.board import Board
from dlnb.ui.live import Live
from dlnb.ui.stopping import Background
from dlnb.ui.training import TrainingBoard

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class View:
    def __init__(self, progress: Any, background: bool) -> None:
        self._live = Live(TrainingBoard(), progress)
        self._background, self._unheard = background, background and not progress

    def planning(self) -> AbstractContextManager[None]:
        return (
            self._live.slot.waiting("Planning: trying and timing the model …") if self._live.in_cell else nullcontext()
        )

    def open(self, events: Iterable[Event], stop: Callable[[], object] | None = None) -> None:
        """`stop` is for where an interrupt would not reach the run."""
        apart = stop and (self._background or not in_main_thread())
        background = Background(stop, "run.stop() stops it") if stop and apart else None
        self._live.open([event for event in events if not self._diverted(event)], background)

    def emit(self, event: Event) -> None:
        if not self._diverted(event):
            self._live.emit(event)

    def close(self, ended: Ended) -> None:
        self._live.emit(ended)
        self._live.close()
        if ended.error and self._unheard:
            warnings.warn(f"A background run failed:\n{ended.error}", Notice, stacklevel=1)

    def figure(self) -> "Figure":
        return self._live.figure()

    def bundle(self) -> dict[str, str]:
        return self._live.bundle()

    def _diverted(self, event: Event) -> bool:
        """With no cell to show a warning in, it goes through Python's warnings. A rank's output is printed."""
        if isinstance(event, Printed) and not self._live.in_cell:
            print(event.text, end="", flush=True)
            return True
        if isinstance(event, Noted) and event.warning and not self._live.in_cell:
            warnings.warn(event.text, Notice, stacklevel=1)
            return True
        return False


def planned(started: Started, notes: Iterable[Noted]) -> Board:
    board = TrainingBoard()
    events: list[Event] = [started, *notes, Ended("planned", 0.0)]
    for event in events:
        board.fold(event)
    return board


def bundle(board: Board) -> dict[str, str]:
    return static_output.bundle(board, static_output.picture(board))
