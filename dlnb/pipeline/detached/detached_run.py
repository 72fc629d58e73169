"""The `Run` of a detached job. It follows the job's journal from a kernel, and fetches the result."""

import codecs
import contextlib
import dataclasses
import tempfile
import threading
import time
from pathlib import Path
from typing import Any, Self

from dlnb.core.errors import BadType, Error, Failed, Lost, Missing, Unusable
from dlnb.core.events import Ended, Noted, Printed, Saved
from dlnb.pipeline.checkpoints import location
from dlnb.pipeline.common import error_notes
from dlnb.pipeline.detached import journal
from dlnb.pipeline.detached.download_saves import SaveDownloader
from dlnb.pipeline.detached.load_result import ResultLoader
from dlnb.pipeline.detached.replay import Replay
from dlnb.pipeline.training.run import Run
from dlnb.pipeline.view import View
from dlnb.workers import view as workers_view
from dlnb.workers.cluster import Cluster
from dlnb.workers.jobs.job import RECONNECTING, Job
from dlnb.workers.launch import find_clusters
from dlnb.workers.protocol.job_status import ENDED, UNSENT
from dlnb.workers.state.cluster_record import ClusterRecord

TITLE = "%gpipe"
_READ_BYTES = 1 << 22  # Bytes in one request.
_RECENT = 8000  # How many bytes of the job's earlier output to show.
_following: dict[Job, "DetachedRun"] = {}


def find(place: Any) -> Run:
    if url := location.bucket(place):
        return DetachedRun.of_bucket(url)
    if not isinstance(place, str | Cluster):
        raise BadType(f"last_run takes a cluster, its name or an s3:// folder; got a {type(place).__name__}.")
    with workers_view.showing() as emit:
        cluster = find_clusters.attach(place, emit) if isinstance(place, str) else place
        found = [job for job in cluster._reports_of_worker0(emit) if job.get("led")]
    if not found:
        raise Missing(f"{cluster.name} has had no detached run. `%gpipe … --on cluster --background` starts one.")
    chosen = next((job for job in found if job["status"] not in ENDED), found[-1])  # Later ones are still queued.
    job = cluster._job(chosen["number"])
    (saves_to,) = chosen["outputs"].values()
    return _following.get(job) or DetachedRun.of_job(job, saves_to, View(True, True), None)


class DetachedRun(Run):
    """`plan` is None while the job is queued. `optimizer` is None in a kernel that did not submit the job."""

    def __init__(self, place: str, view: View, loader: ResultLoader | None) -> None:
        self._replay = Replay(place)
        super().__init__(self._replay.history, None, loader and loader.optimizer, view)  # type: ignore[arg-type]
        self._place, self._loader = place, loader
        self._job: Job | None = None
        self._downloader: SaveDownloader | None = None
        self._from_last_save = False
        self._log_offset = -_RECENT
        self._restarted_at = 0.0  # When a wait last started worker 0.
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._unreachable: tuple[float, Error] | None = None  # Since when worker 0 has not answered, and why.

    @classmethod
    def of_bucket(cls, url: str) -> Self:
        run = cls(url, View(True, True), None)
        run._read_bucket(None)
        if not run._replay.ending:
            run._from_last_save = True
            note = Noted("This is the run as of its last save. It may still be going on.", warning=True)
            run._replay.unshown.append(note)
        run._view.open(run._replay.take_unshown())
        run._close(run._replay.ending or Ended("stopped", 0.0))
        return run

    @classmethod
    def of_job(cls, job: Job, place: str, view: View, loader: ResultLoader | None) -> Self:
        run = cls(place, view, loader)
        run._job = job
        try:
            with view.planning():
                over = run._await_start(job)
        except BaseException:
            if loader:
                loader.locks.close()
            raise
        if over and not run.plan and loader:
            run._finish(job)
            run.status = "failed"
            raise run._error or Failed(f"Job {job._number} was cancelled before it began.")
        name = job._workers[0].record.name
        follow = f"While it runs, dlnb.last_run({name!r}) follows it from any kernel."
        where = Noted(f"This is job {job._number} on {name}. {follow}")
        view.open([*run._replay.take_unshown(), where], run.stop, cluster=name)
        _following[job] = run
        run._downloader = None if location.bucket(place) else SaveDownloader(job, place)
        run._thread = threading.Thread(target=run._follow, args=(job,), name="dlnb-run", daemon=True)
        run._thread.start()
        if over:
            run._join()
        return run

    def wait(self) -> Run:
        self._require_live_job()
        return super().wait()

    def stop(self) -> Run:
        self._require_live_job()
        if self._job and not self._ended.is_set():
            if self.plan:
                self._job._workers[0].ask("ask_to_stop", number=self._job._number)
            else:
                self._job.cancel()
        return super().stop()

    def _require_live_job(self) -> None:
        if self._from_last_save:
            raise Unusable(
                f"This is the run as of its last save to {self._place}, and it may still be going on. "
                "dlnb.last_run(cluster) can wait for it or stop it, and `%ec2 list` shows what is up."
            )

    def _await_start(self, job: Job) -> bool:
        """Waits for the plan, so that a refusal is raised in the cell. Returns whether the job has ended."""
        try:
            while not (over := self._poll(job)) and self._loader and not self.plan:
                jobs = job._workers[0].ask("list_jobs")
                if any(each["status"] not in ENDED and each["number"] < job._number for each in jobs):
                    break
                time.sleep(0.2)
        except KeyboardInterrupt:
            if self._loader:
                job.cancel()
            raise
        return over

    def _poll(self, job: Job) -> bool:
        """Reads what is new in the journal and in the log, and returns whether the job has ended."""
        worker0 = job._workers[0]
        while True:
            report, content = job._read(worker0, self._replay.reader.offset, _READ_BYTES, journal=True)
            self._read_journal(content)
            if len(content) < _READ_BYTES:
                break
        logged, content = job._read(worker0, self._log_offset, _READ_BYTES)
        if report is None or logged is None:
            raise Missing(f"{worker0.title} no longer has job {job._number}.")
        self._log_offset = logged["offset"]
        self._replay.unshown += [Printed(self._decoder.decode(content))] if content else []
        return report["status"] in ENDED

    def _read_journal(self, content: bytes) -> None:
        self._replay.read(content)
        self.plan = self._replay.plan  # type: ignore[assignment]

    def _read_bucket(self, record: ClusterRecord | None) -> None:
        from dlnb.workers.jobs import s3

        with tempfile.TemporaryDirectory(prefix="dlnb-") as scratch:
            path = s3.S3Folder(self._place, record).fetch(journal.NAME, Path(scratch))
            self._read_journal(path.read_bytes()[self._replay.reader.offset :])

    def _follow(self, job: Job) -> None:
        try:
            while not self._is_over(job):
                time.sleep(2 if self._unreachable else 0.2)
            self._finish(job)
        except Exception as error:
            self._error = error
        finally:
            self._join_downloader()
            ended = self._replay.ending or Ended("failed", 0.0)
            if self._error:
                ended = dataclasses.replace(ended, status="failed", error=error_notes.report(self._error, True))
            if self._loader:
                self._loader.locks.close()
            _following.pop(job, None)
            self._close(ended)

    def _is_over(self, job: Job) -> bool:
        worker0 = job._workers[0]
        try:
            over, self._unreachable = self._poll(job), None
        except Error as error:
            over = bool(worker0.gone) or not worker0.record.exists_here
            if not (over or isinstance(error, Lost)):
                raise
            if not (over or self._unreachable):
                trying = "The run may well go on. This kernel keeps trying."
                advice = "run.wait() also starts the worker again." if worker0.stopped else trying
                self._replay.unshown.append(Noted(f"{error} {advice}", warning=True))
            self._unreachable = self._unreachable[0] if self._unreachable else time.monotonic(), error
        if self._downloader and not (over or self._unreachable):
            self._replay.unshown += self._downloader.poll(self._replay.saves, self._replay.saved_step)
        for event in self._replay.take_unshown():
            self._view.emit(event)
        return over

    def _join_downloader(self) -> None:
        if self._downloader:
            self._downloader.join()

    def _show_notes(self, event: Any) -> None:
        """Of a fetch's events, the view shows only the notes."""
        if isinstance(event, Noted):
            self._replay.unshown.append(event)

    def _finish(self, job: Job) -> None:
        """Fetches the job's last files, finds its error, and loads its result into the user's model."""
        worker0 = job._workers[0]
        cause: str | None
        self._join_downloader()
        with self._loader.locks if self._loader else contextlib.nullcontext():
            if self._unreachable:
                cause, self._unreachable = str(self._unreachable[1]), None
                if location.bucket(self._place):
                    with contextlib.suppress(Missing):
                        self._read_bucket(worker0.record)
            else:
                cause = job._collect_detached(self._show_notes)
            self._load_result(job, cause)

    def _load_result(self, job: Job, cause: str | None) -> None:
        ending, loader = self._replay.ending, self._loader
        if not ending and cause is None:
            self._replay.ending = Ended("stopped", 0.0)
        elif not ending:
            self._error = Lost(f"Job {job._number} ended unexpectedly. {cause} `resume` goes on from its last save.")
        else:
            self._error = self._replay.error(f"Job {job._number}")
        report, bucket = job._reports[0] if job._reports else None, location.bucket(self._place)
        saved_in = job._saved_in()
        if bucket and isinstance(report, dict) and UNSENT in report.get("stranded", ()):
            self._error = Failed(f"The last checkpoint did not reach {self._place}. {_how_to_get_unsent(job)}")
        elif self._replay.saved_step and (bucket or saved_in):
            if isinstance(report, dict):  # The last save has been fetched.
                self._replay.unshown.append(Saved(self._replay.saved_step, str(saved_in or self._place)))
            if loader and (step := loader.load(job._workers[0].record, saved_in)) != self._history.step:
                note = Noted(f"The model has the weights of the last save, at step {step:,}.", warning=True)
                self._replay.unshown.append(note)

    def _close(self, ended: Ended) -> None:
        for event in self._replay.take_unshown():
            self._view.emit(event)
        self.status, self._best = ended.status, ended.best
        try:
            self._view.close(ended)
        finally:
            self._ended.set()

    def _while_waiting(self) -> None:
        # Only a wait restarts a stopped worker. The view alone must not, since a running worker is billed.
        if self._job and self._unreachable and self._job._workers[0].stopped:
            with workers_view.showing() as emit:
                self._job._wake(emit)
            self._restarted_at = self._restarted_at if self._job._workers[0].stopped else time.monotonic()
        if unreachable := self._unreachable:
            since, error = unreachable
            if time.monotonic() - max(since, self._restarted_at) > RECONNECTING:
                raise Lost(f"{error} The run may well go on. run.wait() tries again.")


def _how_to_get_unsent(job: Job) -> str:
    kept = job._entries[0].read()
    if UNSENT in kept["rescued"]:
        return f"It is in {Path(kept['folder'], UNSENT)}."
    return f"Worker 0 has it, and cluster.get('job-{job._number}/{UNSENT}') fetches it."
