"""Shows a run's events in the notebook, or prints them."""

import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

from dlnb.core.errors import BadType, Notice
from dlnb.core.events import Ended, Event, Noted, Printed, Restored, Started
from dlnb.core.interrupts import in_main_thread
from dlnb.ui import notebook
from dlnb.ui.content.compared_runs import ComparedRuns
from dlnb.ui.content.training import TrainingBoard
from dlnb.ui.drawing import static_output
from dlnb.ui.drawing.board import Board
from dlnb.ui.live.live_view import Live
from dlnb.ui.live.stop_button import Background
from dlnb.ui.magics import statement
from dlnb.ui.magics.split_words import split_words

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class View:
    def __init__(self, progress: Any, background: bool, saves: bool = False, name: Any = None) -> None:
        """`saves` says whether the run keeps a checkpoint."""
        if not isinstance(name, str | None) or (isinstance(name, str) and not name.strip()):
            raise BadType(f"`name` must be a text; got {name!r:.60}.")
        self.name, self._board = name, TrainingBoard(name or "")
        running = statement.take()
        self._variable = running.target if running else ""
        self._resume_hint = _resume_hint(running) if saves else []
        self._live = Live(self._board, progress)
        self._background, self._has_no_view = background, background and not progress

    def number(self, number: int) -> str:
        """Gives a run without a name its number. Returns its name."""
        self._board.listed_as = self.name or f"run {number}"
        return self._board.listed_as

    def planning(self) -> AbstractContextManager[None]:
        message = "Planning: trying and timing the model …"
        return self._live.slot.waiting(message) if self._live.in_cell else nullcontext()

    def open(self, events: Iterable[Event], stop: Callable[[], object] | None = None, cluster: str = "") -> None:
        """`stop` ends a run that an interrupt can't reach. `cluster` names the cluster of a detached job."""
        needs_stop_button = stop and (self._background or not in_main_thread())
        hint = f"{self._variable}.stop() stops it" if self._variable else "The run's stop() stops it"
        if notebook.drops_late_updates():
            hint = (
                f"This view stands still here. To see the progress, run {self._variable or 'dlnb.last_run()'}. {hint}"
            )
        background = Background(stop, hint) if stop and needs_stop_button else None
        if cluster:
            found = "The job goes on without a kernel. This shows it:", f"%load_ext dlnb\ndlnb.last_run({cluster!r})"
            next_steps = [found]
        else:
            next_steps = [("While its kernel lives, this shows the latest run:", "dlnb.last_run()"), *self._resume_hint]
        self._live.open(
            [event for event in events if not self._handled_elsewhere(event)], background, next_steps=next_steps
        )

    def emit(self, event: Event) -> None:
        if not self._handled_elsewhere(event):
            self._live.emit(event)

    def close(self, ended: Ended) -> None:
        self._live.emit(ended)
        self._live.close()
        if ended.error and self._has_no_view:
            warnings.warn(f"A background run failed:\n{ended.error}", Notice, stacklevel=1)

    def figure(self) -> "Figure":
        return self._live.figure()

    def bundle(self) -> dict[str, str]:
        return self._live.bundle()

    def _handled_elsewhere(self, event: Event) -> bool:
        """Outside a cell, sends warnings to `warnings.warn` and prints a rank's output. True if it did either."""
        if isinstance(event, Printed) and not self._live.in_cell:
            print(event.text, end="", flush=True)
            return True
        if isinstance(event, Noted) and event.warning and not self._live.in_cell:
            warnings.warn(event.text, Notice, stacklevel=1)
            return True
        return False


def _resume_hint(running: statement.Statement | None) -> list[tuple[str, str]]:
    """Tells how to resume in a new kernel, as an explanation and a line of code."""
    how = "In a new kernel, make the model and the data again. Then"
    if running is None:
        return [(f"{how} call dlnb.fit as before, with resume=True, to go on from the last save.", "")]
    given = split_words(running.line)
    for index, word in enumerate(given):
        if re.fullmatch(r"--(no[-_])?resume(=.*)?", word):
            # A word after the flag is its value, unless MODEL or DATA is still to come.
            has_value = word == "--resume" and index >= 2 and not "".join(given[index + 1 : index + 2]).startswith("--")
            del given[index : index + 1 + has_value]
            break
    line = f"{running.target} = " * bool(running.target) + f"%gpipe {' '.join(given)} --resume"
    return [(f"{how} this goes on from the last save:", line)]


def planned(started: Started, notes: Iterable[Noted]) -> Board:
    board = TrainingBoard()
    events: list[Event] = [started, *notes, Ended("planned", 0.0)]
    for event in events:
        board.apply(event)
    return board


def compared(header: list[str], rows: list[list[str]], runs: Sequence[tuple[str, Restored]]) -> Board:
    return ComparedRuns(header, rows, runs)


def bundle(board: Board) -> dict[str, str]:
    return static_output.bundle(board, static_output.picture(board))
