"""The profiler's public functions: `profile`, `load` and `compare`."""

import asyncio
import os
import sys
import time
from collections.abc import Callable
from numbers import Real
from types import TracebackType
from typing import Any

from dlnb.core.errors import BadType, BadValue, Busy
from dlnb.core.interrupts import InterruptSafe, deferred, interruptible
from dlnb.core.units import parse_duration
from dlnb.profiler import recording
from dlnb.profiler.comparison import Comparison
from dlnb.profiler.findings.ranking import diagnose
from dlnb.profiler.recording import Recording
from dlnb.profiler.session import Session
from dlnb.profiler.source.frames import is_users, stack
from dlnb.profiler.store import file_format, origin, recordings_folder
from dlnb.profiler.store.history import History
from dlnb.profiler.store.records import LOOP_FACTS, End, Facts, Mark, Record
from dlnb.profiler.tuning.observed_loop import ObservedLoop
from dlnb.profiler.view import View, cell_number, notebook_and_kernel

_DIAGNOSIS_PAUSE = 1000  # After updating the live findings, wait this many times as long as the update took.
_CELL_FACTS = (*LOOP_FACTS, "ops", "ranks", "rank_steps", "out_of_memory")  # A new cell starts without them.
_TUNING = 60.0  # Seconds.

INTERVAL = 0.1  # The default number of seconds between two samples.


class Profile(InterruptSafe[Recording]):
    """The context manager that `profile` returns. The magics also keep it open across cells."""

    def __init__(self, interval: Any, ops: Any, progress: Any, title: str = "", tune: Any = False) -> None:
        if not isinstance(ops, bool):
            raise BadType(f"`ops` must be True or False; got {ops!r:.60}.")
        self._view = View(progress)
        self._session = Session(_seconds("interval", interval, 0.01, "10ms"), ops, title, self._on_records, cell_number)
        self._tuning = _TUNING * tune if isinstance(tune, bool) else _seconds("tune", tune, 5, "5s")
        self._observed = self._session.observer = ObservedLoop() if self._tuning else None
        self._recording = Recording(self._session.history, self._view, self._session.lock)
        self._cell: History | None = None  # The latest cell's own history, from which the live findings come.
        self._in_cell = self._entered = False
        self._due = 0.0

    def _enter(self) -> Recording:
        return self._open()

    def _open(self, stop: Callable[[], None] | None = None) -> Recording:
        """A monitor passes `stop`, for its stop button. It also counts background runs that began earlier."""
        if self._entered:
            raise Busy("This profile has been used. Call dlnb.profile() again for a new one.")
        self._entered = True
        is_open = False
        try:
            with deferred():
                self._session.open(_origin(), lambda: self._view.open(stop), every_run=bool(stop))
                is_open = True
        except BaseException:
            self._close("interrupted") if is_open else self._view.close()
            raise
        return self._recording

    def _exit(self, kind: Any, error: BaseException | None, trace: TracebackType | None) -> None:
        ended_well = error is None or (isinstance(error, SystemExit) and not error.code)
        interrupted = isinstance(error, KeyboardInterrupt | asyncio.CancelledError)  # A cell that awaits is cancelled.
        self._close("finished" if ended_well else "interrupted" if interrupted else "failed", error)

    def _close(self, status: str, error: BaseException | None = None) -> None:
        if self._session.pid != os.getpid():  # A forked child that leaves the block.
            return
        observed, self._observed, self._session.observer = self._observed, None, None
        try:
            with deferred():
                try:
                    self._session.note_error(error)
                finally:
                    self._session.close(status)
            if observed:
                self._view.show([], self._recording.findings)
                interruptible(self._tune, observed, status)
        finally:
            with deferred():
                self._view.show([], self._recording.findings)
                self._view.close()

    def _tune(self, observed: ObservedLoop, status: str) -> None:
        def show(state: dict[str, Any]) -> None:
            self._session.add_afterwards({"tuning": state})

        if reason := observed.why_not(self._session.history, status):
            return show({"skipped": reason})
        from dlnb.profiler.tuning.client import Tuner
        from dlnb.profiler.tuning.code_lines import CodeLines

        opener = next((each for each in reversed(stack(sys._getframe())) if is_users(each.f_code.co_filename)), None)
        return Tuner(observed.loop, CodeLines(observed.loop, opener, cell_number), self._tuning, show).run()

    def _close_view(self) -> None:
        self._view.show([End(self._session.now(), "stopped")], None)
        self._view.close()

    def _begin_cell(self, label: str) -> None:
        self._session.flush(Mark(round(self._session.now(), 4), label))

    def _end_cell(self, error: BaseException | None) -> History | None:
        """Returns the history since `_begin_cell`."""
        self._session.note_error(error)
        self._session.flush()
        with self._session.lock:
            cell, self._in_cell = self._cell if self._in_cell else None, False
            if cell:
                cell.status = "finished"
                self._view.show([], diagnose(cell))
            return cell

    def _on_records(self, new: list[Record]) -> None:
        for record in new:
            if isinstance(record, Mark):
                facts = {name: value for name, value in self._session.history.facts.items() if name not in _CELL_FACTS}
                self._cell, self._in_cell = History([Facts(facts)], record.time), True
            elif self._cell and self._in_cell:
                self._cell.add(record)
        findings = None
        if self._view.is_shown and time.perf_counter() >= self._due and (self._in_cell or not self._cell):
            start = time.thread_time()
            findings = diagnose(self._cell or self._session.history)
            self._due = time.perf_counter() + min(20.0, _DIAGNOSIS_PAUSE * (time.thread_time() - start))
        self._view.show(new, findings)


def profile(
    interval: float | str = INTERVAL, ops: bool = False, progress: bool | str = True, tune: bool | float | str = False
) -> Profile:
    """Watch a block as it runs, and find what slows it down: `with dlnb.profile() as rec: ...`.

    Args:
        interval: The time between two samples, in seconds or as a string such as "250ms".
        ops: Also find the costliest operators and modules, from three steps under torch.profiler.
        progress: True for the live view, "plain" for one without widgets, or False for none.
        tune: Afterwards, try likely changes on copies of the model and its batches, and report what each gains.
            True allows a minute for that, and a time such as "3min" allows that long.
    """
    return Profile(interval, ops, progress, tune=tune)


def load(path: str | os.PathLike[str]) -> Recording:
    """Open a recording that was saved to a file."""
    return recording.stored(file_format.read(recording.as_path(path)))


def latest() -> Recording:
    """The latest recording, even if its process was killed."""
    return load(recordings_folder.last(_origin()))


def latest_of_notebook() -> Recording:
    """This notebook's latest recording. If the front end doesn't name notebooks, it may be from one beside it."""
    history = file_format.read(recordings_folder.last_of_notebook(ours := _origin()))
    if not origin.is_own(history.facts, ours):
        history.add(Facts({"unclaimed": True}))
    return recording.stored(history)


def _origin() -> origin.Origin:
    return origin.here(*notebook_and_kernel())


def compare(before: Recording | str | os.PathLike[str], after: Recording | str | os.PathLike[str]) -> Comparison:
    """Show what changed between two recordings. Each may also be given as the path of its file."""

    def history(name: str, given: Any) -> History:
        if not isinstance(given, Recording | str | os.PathLike):
            raise BadType(f"`{name}` must be a recording or its path; got a {type(given).__name__}.")
        rec = given if isinstance(given, Recording) else load(given)
        with rec._lock:
            return History(rec._history.records())

    return Comparison(history("before", before), history("after", after))


def _seconds(name: str, given: Any, least: float, in_words: str) -> float:
    example = "250ms" if least < 1 else "3min"
    if isinstance(given, bool) or not isinstance(given, Real | str):
        raise BadType(f"`{name}` must be a number of seconds, or a string such as {example}; got {given!r:.60}.")
    has_unit = isinstance(given, str) and given.strip()[-1:].isalpha()
    try:
        seconds = parse_duration(str(given)) if has_unit else float(given)
    except ValueError:
        raise BadValue(f"`{name}` is {given!r}. Write it in seconds, or like {example}.") from None
    if not least <= seconds <= 3600:
        raise BadValue(f"`{name}` must be from {in_words} to 1h; got {given!r}.")
    return seconds
