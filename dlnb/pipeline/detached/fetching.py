"""Gets a detached run's checkpoint: from S3, or from the cluster whose job a folder awaits."""

import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from dlnb.core.errors import Busy, Denied, Error, Lost, Missing, Notice
from dlnb.pipeline.checkpoint import MANIFEST, Folder
from dlnb.pipeline.detached import part
from dlnb.workers import listing, records, transfers
from dlnb.workers.events import ignore
from dlnb.workers.job import Job
from dlnb.workers.records import Record
from dlnb.workers.statuses import ENDED

Found = TypeVar("Found")


def result(place: str | Folder) -> dict[str, Any]:
    """The weights of the latest save."""
    if isinstance(place, str):
        return from_bucket(place, None, Folder.result, result_only=True)
    if not (job := _still_running(place)):
        return place.result()

    def copy(folder: Folder) -> None:
        transfers.get(job._workers[:1], f"job-{job._number}/{part.CHECKPOINT}", str(folder.path), ignore)

    return _from_a_copy(f"job {job._number}, which has yet to save", copy, Folder.result)


def settle(folder: Folder) -> None:
    """Before another run takes the folder."""
    if job := _still_running(folder):
        raise in_the_way(job._number, job.status, job._workers[0].record.name, folder.title)


def in_the_way(job: int, status: str, cluster: str, place: str) -> Busy:
    if status == "queued":  # `last_run` would give the one that is running.
        doing, ending = "queued to save", f"!dlnb cancel {cluster} {job}"
    else:
        doing, ending = "saving", f"dlnb.last_run({cluster!r}).stop()"
    return Busy(f"Job {job} on {cluster} is {doing} to {place}. End it with {ending}, or choose another `save`.")


def from_bucket(url: str, record: Record | None, read: Callable[[Folder], Found], result_only: bool = False) -> Found:
    from dlnb.workers.aws import storage

    shelf = storage.Shelf(url, record)

    def copy(folder: Folder) -> None:
        if shelf.has(MANIFEST):
            shelf.fetch(MANIFEST, folder.path)
            for name in folder.files(result_only):
                shelf.fetch(name, folder.path)

    return _from_a_copy(url, copy, read)


def _from_a_copy(title: str, copy: Callable[[Folder], None], read: Callable[[Folder], Found], tries: int = 3) -> Found:
    """A run that goes on may replace the files meanwhile."""
    with tempfile.TemporaryDirectory(prefix="dlnb-") as scratch:
        try:
            copy(folder := Folder(Path(scratch), title))
            return read(folder)
        except Error as error:
            if tries == 1 or isinstance(error, Lost | Denied):
                raise
    return _from_a_copy(title, copy, read, tries - 1)


def _still_running(folder: Folder) -> Job | None:
    """Otherwise the folder has what there is to fetch."""
    if not (about := folder.awaits_job()):
        return None
    record = records.named(about["cluster"])
    if record and record.id == about["id"]:
        cluster = listing.attach(about["cluster"], ignore) if record.cloud else listing.named(record.name, ignore)
        job = cluster._job(about["number"])
        status, leader = job._renewed(), job._workers[0]
        if isinstance(job._reports[0], Error) and not leader.gone:
            job._reports[0].add_note(f"Its job {job._number} may have a later checkpoint than {folder.title}.")
            raise job._reports[0]
        if status not in ENDED:
            return job
        if not leader.gone:
            job._collect(ignore)
            folder.await_job(None)
    if folder.awaits_job():
        folder.await_job(None)
        lost = f"{about['cluster']} has ended, and the checkpoint of its job {about['number']} was never fetched."
        if not folder.has_checkpoint():
            raise Missing(f"{lost} A `save` in S3 needs no fetching.")
        warnings.warn(f"{lost} {folder.title} has the one that the job began with.", Notice, stacklevel=1)
    return None
