"""Downloads a detached run's checkpoint, from S3 or from the cluster that runs its job."""

import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from dlnb.core.errors import Busy, Denied, Error, Lost, Missing, Notice
from dlnb.core.events import Noted
from dlnb.pipeline.checkpoints.save_load import MANIFEST, CheckpointFolder
from dlnb.workers import view
from dlnb.workers.cluster import cluster_of, from_archive
from dlnb.workers.jobs.job import Job
from dlnb.workers.launch import find_clusters
from dlnb.workers.protocol.events import Emit
from dlnb.workers.protocol.job_status import ENDED
from dlnb.workers.state import cluster_record
from dlnb.workers.state.cluster_record import ClusterRecord

Found = TypeVar("Found")


def result(place: str | CheckpointFolder) -> dict[str, Any]:
    """The weights of the latest save."""
    if isinstance(place, str):
        return from_bucket(place, None, CheckpointFolder.result, result_only=True)
    with view.showing() as emit:
        if not (job := _still_running(place, emit)):
            return place.result()
        saved_in = job._fetch_save(emit)
        if saved_in is None and not place.has_checkpoint():
            raise Missing(f"There is no checkpoint in {place.title}, since job {job._number} has yet to save.")
        if saved_in and saved_in.resolve() != place.path.resolve():
            emit(saved_elsewhere(place.title, saved_in))
    with job._entries[0].lock():  # A kernel that follows the run would replace the files with the next save's.
        return place.result()


def saved_elsewhere(place: str, saved_in: Path) -> Noted:
    return Noted(f"Something else has written to {place}, so the run's saves go to {saved_in}.", warning=True)


def fetch_pending(folder: CheckpointFolder) -> None:
    """Fetches the last checkpoint of the folder's job before another run uses it. Refuses if the job still runs."""
    with view.showing() as emit:
        if job := _still_running(folder, emit):
            raise busy_error(job._number, job.status, job._workers[0].record.name, folder.title)


def busy_error(job: int, status: str, cluster: str, place: str) -> Busy:
    if status == "queued":  # `last_run` would give the one that is running.
        doing, ending = "queued to save", f"!dlnb cancel {cluster} {job}"
    else:
        doing, ending = "saving", f"dlnb.last_run({cluster!r}).stop()"
    return Busy(f"Job {job} on {cluster} is {doing} to {place}. End it with {ending}, or choose another `save`.")


def from_bucket(
    url: str, record: ClusterRecord | None, read: Callable[[CheckpointFolder], Found], result_only: bool = False
) -> Found:
    """Calls `read` on a temporary copy. Tries three times, since a running job may replace the files meanwhile."""
    from dlnb.workers.jobs import s3

    remote = s3.S3Folder(url, record)

    def attempt() -> Found:
        with tempfile.TemporaryDirectory(prefix="dlnb-") as scratch:
            folder = CheckpointFolder(Path(scratch), url)
            if remote.has(MANIFEST):
                remote.fetch(MANIFEST, folder.path)
                for name in folder.files(result_only):
                    remote.fetch(name, folder.path)
            return read(folder)

    for _ in range(2):
        try:
            return attempt()
        except Error as error:
            if isinstance(error, Lost | Denied):
                raise
    return attempt()


def _still_running(folder: CheckpointFolder, emit: Emit) -> Job | None:
    """Returns the folder's job if it is still running. Otherwise fetches what the job has left, and returns None."""
    if not (about := folder.pending_job()):
        return None
    job = _job_of(about, emit)
    if job:
        status, worker0 = job._poll_status(), job._workers[0]
        if isinstance(job._reports[0], Error) and not worker0.gone:
            job._reports[0].add_note(f"Its job {job._number} may have a later checkpoint than {folder.title}.")
            raise job._reports[0]
        if status not in ENDED:
            return job
        if isinstance(job._reports[0], dict):
            job._collect(emit)
            folder.set_pending_job(None)
            return None
    folder.set_pending_job(None)
    lost = f"{about['cluster']} has ended, and the last checkpoint of its job {about['number']} was never fetched."
    if not folder.has_checkpoint():
        raise Missing(f"{lost} A `save` in S3 needs no fetching.")
    warnings.warn(f"{lost} {folder.title} has an earlier one.", Notice, stacklevel=1)
    return None


def _job_of(about: dict[str, Any], emit: Emit) -> Job | None:
    """Finds the job, and starts its workers if they have stopped and are needed."""
    if record := cluster_record.named(about["id"]):
        job = cluster_of(record)._job(about["number"])
        if record.cloud and not job._is_archived():
            try:
                find_clusters.attach(record.id, emit)
            except Lost:
                if record.exists_here:  # Otherwise the cluster has ended.
                    raise
        job._wake(emit)
        return job
    cluster = from_archive(about["id"])
    return cluster._job(about["number"]) if cluster else None
