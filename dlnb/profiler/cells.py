"""Keeps a profile open across cells, for bare `%dperf` and `%dperf on`."""

import threading
from typing import Any

from dlnb.profiler import view
from dlnb.profiler.api import Profile
from dlnb.profiler.findings.ranking import diagnose


class CellWatcher:
    """Marks where each cell begins in the recording. With `badges`, it also shows a badge under each cell."""

    def __init__(self, shell: Any, profile: Profile, badges: bool) -> None:
        self._shell, self._profile, self._badges = shell, profile, badges
        self._badge: view.Badge | None = None  # The running cell's badge.
        self._depth = 0  # A cell may run other cells, as %run does.
        self._lock = threading.RLock()
        self._in_cell, self._stopping, self._closed = True, False, False
        profile._open(self._stop)
        shell.events.register("pre_run_cell", self._before)
        shell.events.register("post_run_cell", self._after)

    def close(self) -> None:
        with self._lock:
            if not self._closed:
                self._closed = True
                self._shell.events.unregister("pre_run_cell", self._before)
                self._shell.events.unregister("post_run_cell", self._after)
                self._profile._close("stopped")

    def _stop(self) -> None:
        """Is called from another thread. Hooks can't be removed under a running cell, so then only the view closes."""
        with self._lock:
            self._stopping = True
            self._profile._close_view() if self._in_cell else self.close()

    def _before(self, info: Any) -> None:
        with self._lock:
            self._depth, self._in_cell = self._depth + 1, True
            if self._depth == 1 and not self._closed:
                history = self._shell.history_manager.input_hist_raw
                self._profile._begin_cell(f"[{len(history)}]" if info.store_history else "")
                self._badge = view.Badge() if self._badges else None

    def _after(self, result: Any) -> None:
        with self._lock:
            self._depth -= 1
            if self._depth > 0:
                return
            self._depth, self._in_cell = 0, False  # The depth is -1 after the cell that opened the profile.
            if self._stopping:
                self.close()
            elif (cell := self._profile._end_cell(getattr(result, "error_in_exec", None))) and self._badge:
                # With a run in the background, the steps and the load are not this cell's.
                self._badge.show(cell, [] if cell.facts.get("background") else diagnose(cell))
