"""Answers a connection's requests about files. The gateway calls each public method by its name."""

import contextlib
import os
import shutil
from pathlib import Path
from typing import Any

from dlnb.core.errors import Busy
from dlnb.workers.agent.connection.job_requests import JobRequests
from dlnb.workers.agent.storage.results import Results
from dlnb.workers.agent.storage.worker_folder import JobFolder, WorkerFolder
from dlnb.workers.protocol import file_stream, no_overwrite
from dlnb.workers.protocol.job_status import CHECKPOINT, MANIFEST
from dlnb.workers.protocol.no_overwrite import Stamp
from dlnb.workers.protocol.wire import Wire

_SAME_MOMENT = 1000  # Nanoseconds. A file's time travels as a float, which is not exact.


class FileRequests:
    def __init__(self, home: WorkerFolder, wire: Wire, results: Results, queue: JobRequests) -> None:
        self._home, self._wire, self._results, self._queue = home, wire, results, queue
        self._last: dict[str, Stamp] = {}  # The stamps that the files of the last transfer had when they were sent.

    def put(self, path: str, into: str | None = None) -> str | None:
        """Receives a file, named `into` if `path` is a folder. Returns where any files in its way were moved."""
        target, root = self._home.place(path), self._home.files.resolve()
        target = (target / into if into and target.is_dir() else target).resolve()
        if target.parent == root.parent / "modules":
            file_stream.receive(self._wire, target)
            return None
        inside = root in target.parents
        with file_stream.staging_path(target) as draft:
            file_stream.unpack(self._wire, draft)
            names = list(no_overwrite.files_in(draft))
            aside = no_overwrite.put_safely(draft, target, self._results.has_copy, with_neighbours=inside)
        self._results.record("sent", self._results.stamps(target / name for name in names))
        return str(aside.relative_to(root) if inside else aside) if aside else None

    def look(self, path: str) -> dict[str, Any] | None:
        place = self._home.place(path)
        if not place.exists():
            return None
        size = file_stream.size_of(file_stream.list_entries(place, skip=file_stream.is_broken))
        return {"folder": place.is_dir(), "name": place.resolve().name, "size": size}

    def get(self, path: str) -> None:
        self._send(file_stream.list_entries(self._home.place(path), skip=file_stream.is_broken))

    def got(self) -> None:
        """The notebook has stored the files of the last transfer, so they now count as fetched."""
        stamps, self._last = self._last, {}
        if stamps:
            self._results.record("fetched", stamps)

    def forget(self, path: str) -> None:
        """Counts a folder as fetched, because the notebook's machine has its contents in another form."""
        self._results.record("fetched", self._results.stamps(no_overwrite.files_in(self._home.place(path)).values()))

    def list_unfetched(self) -> dict[str, Any]:
        """Lists the jobs with unfetched files, and the total size of the unfetched files that calls wrote."""
        self._results.await_saving()
        origin, jobs = self._results.origin(), []
        for report in self._queue.list_jobs():
            if entries := self._results.to_rescue(JobFolder(self._home, report["number"])):
                jobs.append({"origin": origin} | report | {"unfetched": file_stream.size_of(entries)})
        entries = self._results.to_rescue(None)
        return {"jobs": jobs, "size": file_stream.size_of(entries) if entries else None, "origin": origin}

    def get_unfetched(self, number: int | None) -> None:
        entries = self._results.to_rescue(None if number is None else JobFolder(self._home, number))
        self._send([file_stream.Entry(".", self._home.files, None), *entries])

    def get_save(self, number: int, have: dict[str, Stamp]) -> dict[str, list[str]]:
        """Sends a detached run's latest checkpoint, without the files that the notebook's machine already has."""
        job = JobFolder(self._home, number)
        with file_stream.staging_path(job.folder) as snapshot:
            _snapshot(job.work / CHECKPOINT, snapshot)
            skipped = {
                name
                for name, file in no_overwrite.files_in(snapshot).items()
                if name != MANIFEST and name in have and _is_alike(no_overwrite.stamp_of(file), have[name])
            }
            entries = file_stream.list_entries(snapshot)
            file_stream.send(self._wire, [entry for entry in entries if entry.name not in skipped])
        self._last = {}
        return {"skipped": sorted(skipped)}

    def _send(self, entries: list[file_stream.Entry]) -> None:
        self._last = self._results.stamps(entry.path for entry in entries if entry.size is not None)
        file_stream.send(self._wire, entries)


def _is_alike(one: Stamp, other: Stamp) -> bool:
    return one[0] == other[0] and abs(one[1] - other[1]) < _SAME_MOMENT


def _snapshot(checkpoint: Path, snapshot: Path) -> None:
    """Hard-links a checkpoint's files, so that it stays complete while the run goes on and deletes them."""
    for _ in range(100):
        shutil.rmtree(snapshot, ignore_errors=True)
        snapshot.mkdir()
        if not (checkpoint / MANIFEST).exists():
            return
        with contextlib.suppress(FileNotFoundError):
            manifest = (checkpoint / MANIFEST).read_bytes()
            entries = file_stream.list_entries(checkpoint, skip=lambda it: it.name[0] == "." or it.suffix == ".partial")
            for entry in entries:
                if entry.size is None:
                    (snapshot / entry.name).mkdir(exist_ok=True)
                else:
                    os.link(entry.path, snapshot / entry.name)
            if (checkpoint / MANIFEST).read_bytes() == manifest:  # Then no file that it names has been deleted.
                return
    raise Busy("The run saves so often that no save could be read whole. Give it a longer `save_every`.")
