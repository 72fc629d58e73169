"""The result of a profile, as the user gets it."""

import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dlnb.core import files
from dlnb.core.errors import BadType, WriteFailed
from dlnb.core.units import format_duration, plural
from dlnb.profiler.findings.evidence import Finding
from dlnb.profiler.findings.ranking import diagnose
from dlnb.profiler.report import summary
from dlnb.profiler.store import chrome_trace, file_format, origin, trial
from dlnb.profiler.store.history import History
from dlnb.profiler.store.records import PHASES
from dlnb.profiler.store.trial import Trial
from dlnb.profiler.view import View

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Recording:
    """What a cell, a block or a script did. While it still runs, the figures are up to half a second old."""

    def __init__(self, history: History, view: View, lock: AbstractContextManager[Any] | None = None) -> None:
        self._history, self._view, self._lock = history, view, lock or threading.RLock()

    @property
    def steps(self) -> int:
        """The number of optimizer steps. If several optimizers take turns, those of the one that steps most often."""
        return self._history.total.steps

    @property
    def phases(self) -> dict[str, float]:
        """The loop's seconds in data, forward, backward, optimizer and other."""
        return dict(zip(PHASES, map(float, self._history.total.phases), strict=True))

    @property
    def peak_memory(self) -> int | None:
        """The most bytes that the process and its children held, or None if memory could not be read."""
        with self._lock:
            return summary.peak_memory(self._history)

    @property
    def findings(self) -> list[Finding]:
        """What slows the work down or endangers it, worst first."""
        with self._lock:
            return diagnose(self._history)

    @property
    def trials(self) -> list[Trial]:
        """The changes that `tune` has tried, and last the best combination of them, if any helps."""
        return trial.stored(self._history.facts)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file that dlnb.profiler.load reads."""
        self._write(path, lambda path: file_format.write(path, self._history))

    def export_trace(self, path: str | os.PathLike[str]) -> None:
        """Write a JSON file that Perfetto opens."""
        self._write(path, lambda path: files.replace(path, chrome_trace.encode(self._history)))

    def plot(self) -> "Figure":
        """The charts as a matplotlib Figure."""
        return self._view.figure()

    def __repr__(self) -> str:
        kinds = ", ".join(finding.kind for finding in self.findings) or "no finding"
        status, length = self._history.status, format_duration(self._history.seconds)
        whose = f"; by {words}" if (words := origin.in_words(self._history.facts)) else ""
        return f"<Recording, {status}: {length}, {plural(self.steps, 'step')}, {kinds}{whose}>"

    def __str__(self) -> str:
        with self._lock:
            return summary.text(self._history, self.findings)

    def __reduce__(self) -> tuple[Any, ...]:
        with self._lock:
            return stored, (History(self._history.records()),)

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        return {**self._view.bundle(), "text/plain": repr(self)}

    def _write(self, given: Any, write: Callable[[Path], None]) -> None:
        path = as_path(given)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with self._lock:
                write(path)
        except OSError as error:
            raise WriteFailed(f"{path} could not be written: {error.strerror}. Choose another path.") from None


def stored(history: History) -> Recording:
    view = View(progress=False)
    view.show([*history.records()], diagnose(history))
    return Recording(history, view)


def as_path(given: Any) -> Path:
    if not isinstance(given, str | os.PathLike):
        raise BadType(f"`path` must be the path of a file; got a {type(given).__name__}.")
    return Path(given).expanduser()
