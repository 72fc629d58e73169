"""The profiler's public functions: `profile`, `load` and `compare`."""

import asyncio
import os
import time
from collections.abc import Callable
from numbers import Real
from types import TracebackType
from typing import Any

from dlnb.core.errors import BadType, BadValue, Busy
from dlnb.core.interrupts import deferred
from dlnb.core.units import parse_duration
from dlnb.profiler import recording
from dlnb.profiler.comparison import Comparison
from dlnb.profiler.findings.ranking import diagnose
from dlnb.profiler.recording import Recording
from dlnb.profiler.session import Session
from dlnb.profiler.store import file_format, origin, recordings_folder
from dlnb.profiler.store.history import History
from dlnb.profiler.store.records import End, Facts, Mark, Record
from dlnb.profiler.view import View, notebook_and_kernel

_DIAGNOSIS_PAUSE = 1000  # After updating the live findings, wait this many times as long as the update took.
_LOOP_FACTS = ("loader", "stages", "background", "syncs", "backend", "ops", "ranks")  # A new cell starts without them.

INTERVAL = 0.1  # The default number of seconds between two samples.


class Profile:
    """The context manager that `profile` returns. The magics also keep it open across cells."""

    def __init__(self, interval: Any, ops: Any, progress: Any, title: str = "") -> None:
        if not isinstance(ops, bool):
            raise BadType(f"`ops` must be True or False; got {ops!r:.60}.")
        self._view = View(progress)
        self._session = Session(_seconds(interval), ops, title, self._on_records)
        self._recording = Recording(self._session.history, self._view, self._session.lock)
        self._cell: History | None = None  # The latest cell's own history, from which the live findings come.
        self._in_cell = self._entered = False
        self._due = 0.0

    def __enter__(self) -> Recording:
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

    def __exit__(self, kind: Any, error: BaseException | None, trace: TracebackType | None) -> None:
        ended_well = error is None or (isinstance(error, SystemExit) and not error.code)
        interrupted = isinstance(error, KeyboardInterrupt | asyncio.CancelledError)  # A cell that awaits is cancelled.
        self._close("finished" if ended_well else "interrupted" if interrupted else "failed")

    def _close(self, status: str) -> None:
        if self._session.pid != os.getpid():  # A forked child that leaves the block.
            return
        with deferred():
            try:
                self._session.close(status)
            finally:
                self._view.show([], self._recording.findings)
                self._view.close()

    def _close_view(self) -> None:
        self._view.show([End(self._session.now(), "stopped")], None)
        self._view.close()

    def _begin_cell(self, label: str) -> None:
        self._session.flush(Mark(round(self._session.now(), 4), label))

    def _end_cell(self) -> History | None:
        """Returns the history since `_begin_cell`."""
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
                facts = {name: value for name, value in self._session.history.facts.items() if name not in _LOOP_FACTS}
                self._cell, self._in_cell = History([Facts(facts)], record.time), True
            elif self._cell and self._in_cell:
                self._cell.add(record)
        findings = None
        if self._view.is_shown and time.perf_counter() >= self._due and (self._in_cell or not self._cell):
            start = time.thread_time()
            findings = diagnose(self._cell or self._session.history)
            self._due = time.perf_counter() + min(20.0, _DIAGNOSIS_PAUSE * (time.thread_time() - start))
        self._view.show(new, findings)


def profile(interval: float | str = INTERVAL, ops: bool = False, progress: bool | str = True) -> Profile:
    """Watch a block as it runs, and find what slows it down: `with dlnb.profile() as rec: ...`.

    Args:
        interval: The time between two samples, in seconds or as a string such as "250ms".
        ops: Also find the costliest operators and modules, from three steps under torch.profiler.
        progress: True for the live view, "plain" for one without widgets, or False for none.
    """
    return Profile(interval, ops, progress)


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


def _seconds(interval: Any) -> float:
    if isinstance(interval, bool) or not isinstance(interval, Real | str):
        raise BadType(f"`interval` must be a number of seconds, or a string such as 250ms; got {interval!r:.60}.")
    has_unit = isinstance(interval, str) and interval.strip()[-1:].isalpha()
    try:
        seconds = parse_duration(str(interval)) if has_unit else float(interval)
    except ValueError:
        raise BadValue(f"`interval` is {interval!r}. Write it like 0.5 or 250ms.") from None
    if not 0.01 <= seconds <= 3600:
        raise BadValue(f"`interval` must be from 10ms to 1h; got {interval!r}.")
    return seconds
