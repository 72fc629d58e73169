"""Stores fetched jobs on this machine, so that wait() and logs() still work after the cluster has ended.

jobs/ID/cluster.json   the cluster's name and size, and the folders with the files that its calls wrote
jobs/ID/N/W/           job N on worker W: job.json, the log, a detached run's journal, and each rank's returned value
"""

import warnings
from pathlib import Path
from typing import Any

import filelock

from dlnb.core import files
from dlnb.core.errors import Error, Notice
from dlnb.core.home import state_folder
from dlnb.workers.state.cluster_record import ClusterRecord, WorkerRecord

_CLUSTER, _JOB, _VERSION = "dlnb archived cluster", "dlnb archived job", 1
_UNFETCHED: dict[str, Any] = {
    "ended": False,  # The job has ended on this worker, and all that it left for `wait` is here.
    "report": None,  # The worker's last report on the job.
    "gone": "",  # Why the worker gave no report.
    "outputs": {},  # Where each local output went.
    "earlier": {},  # For each output, the files in its place that are an earlier version of it.
    "folder": None,  # The CLUSTER-job-N folder, for files that have no other destination.
    "rescued": [],  # The names of the files that `terminate` put in that folder.
}


def root() -> Path:
    return state_folder() / "jobs"


def folder_of(record: ClusterRecord) -> Path:
    return root() / record.id


class Entry:
    """One job on one worker."""

    def __init__(self, record: ClusterRecord, number: int, worker: int) -> None:
        self._record = record
        self.folder = folder_of(record) / str(number) / str(worker)

    def read(self) -> dict[str, Any]:
        path = self.folder / "job.json"
        stored = files.read_document(path, _JOB, _VERSION) if path.exists() else _UNFETCHED
        return {name: stored[name] for name in _UNFETCHED}

    def update(self, **changes: Any) -> None:
        self._make()
        files.write_document(self.folder / "job.json", _JOB, _VERSION, self.read() | changes)

    def lock(self) -> filelock.BaseFileLock:
        """Held during a fetch, since a kernel and the status bar may fetch the same job at once."""
        self._make()
        return filelock.FileLock(self.folder / ".lock")

    def _make(self) -> None:
        if not (folder_of(self._record) / "cluster.json").exists():
            _describe(self._record, [])
        self.folder.mkdir(parents=True, exist_ok=True)


def numbers(record: ClusterRecord) -> list[int]:
    """The numbers of the jobs that were fetched after they ended."""
    found = {(int(path.parts[-3]), int(path.parts[-2])) for path in folder_of(record).glob("*/*/job.json")}
    return sorted({number for number, worker in found if Entry(record, number, worker).read()["ended"]})


def close(record: ClusterRecord) -> None:
    """Removes an ended cluster's record. Unfetched jobs are archived as lost, so the last job stays last."""
    for number in record.marked_jobs() if numbers(record) else ():
        for entry in (Entry(record, number, worker) for worker in range(len(record.places))):
            if not entry.read()["ended"]:
                entry.update(ended=True, gone=f"{record.name} ended before this job was fetched.")
    record.remove()


def named(name: str) -> ClusterRecord | None:
    """A record for the latest cluster with this name or id that has an archived job. It has no addresses."""
    for about in sorted(_clusters(), key=lambda about: -about["created"]):
        places = [WorkerRecord() for _ in range(about["count"])]
        identity = {key: about[key] for key in ("name", "id", "provider", "created")}
        record = ClusterRecord(**identity, places=places, ready=True)
        if name in (record.name, record.id) and numbers(record):
            return record
    return None


def add_rescued(record: ClusterRecord, folder: Path) -> None:
    path = folder_of(record) / "cluster.json"
    earlier = files.read_document(path, _CLUSTER, _VERSION)["rescued"] if path.exists() else []
    _describe(record, list(dict.fromkeys([*earlier, str(folder)])))


def rescued() -> list[list[Path]]:
    """For each cluster, the folders to which `terminate` brought the files of its calls and ranks."""
    return [list(map(Path, about["rescued"])) for about in _clusters() if about["rescued"]]


def _clusters() -> list[dict[str, Any]]:
    """The descriptions of all archived clusters. An unreadable one gives a warning, and is left out."""
    found = []
    for path in root().glob("*/cluster.json"):
        try:
            found.append(files.read_document(path, _CLUSTER, _VERSION))
        except Error as error:
            warnings.warn(str(error), Notice, stacklevel=2)
    return found


def _describe(record: ClusterRecord, rescued: list[str]) -> None:
    root().mkdir(mode=0o700, parents=True, exist_ok=True)
    folder_of(record).mkdir(exist_ok=True)
    about = {name: getattr(record, name) for name in ("name", "id", "provider", "created")}
    about |= {"count": len(record.places), "rescued": rescued}
    files.write_private(folder_of(record) / "cluster.json", files.document(_CLUSTER, _VERSION, about))
