"""Fetches each save of a detached run as it appears, in a thread of its own, so that the view goes on meanwhile."""

import threading
from pathlib import Path
from queue import SimpleQueue

from dlnb.core.errors import Error, Lost
from dlnb.core.events import Noted, Saved
from dlnb.pipeline.detached import download
from dlnb.workers.jobs.job import Job
from dlnb.workers.protocol.events import ignore


class SaveDownloader:
    def __init__(self, job: Job, place: str) -> None:
        self._job, self._place = job, place
        self._saves = 0  # How many the run had made when the last fetch began.
        self._thread: threading.Thread | None = None
        self._events: SimpleQueue[Noted | Saved] = SimpleQueue()
        self._warned: set[str] = set()

    def poll(self, saves: int, step: int) -> list[Noted | Saved]:
        """Starts a fetch if there is a new save and no fetch is under way. Returns the events of earlier fetches."""
        if saves != self._saves and not (self._thread and self._thread.is_alive()):
            self._saves = saves
            self._thread = threading.Thread(target=self._fetch, args=(step,), name="dlnb-saves", daemon=True)
            self._thread.start()
        return [self._events.get() for _ in range(self._events.qsize())]

    def join(self) -> None:
        if self._thread:
            self._thread.join()

    def _fetch(self, step: int) -> None:
        try:
            saved_in = self._job._fetch_save(ignore)
        except Lost:
            self._saves = 0  # So it is tried again once the worker answers.
        except (Error, OSError) as error:
            self._warn_once(Noted(f"A save could not be fetched. {error}", warning=True))
        else:
            if saved_in and saved_in.resolve() != Path(self._place).resolve():
                self._warn_once(download.saved_elsewhere(self._place, saved_in))
            if saved_in:
                self._events.put(Saved(step, str(saved_in)))

    def _warn_once(self, note: Noted) -> None:
        if note.text not in self._warned:
            self._warned.add(note.text)
            self._events.put(note)
