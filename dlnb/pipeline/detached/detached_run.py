"""A detached run as a kernel sees it: its journal, replayed and followed."""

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
from dlnb.pipeline.common import error_notes
from dlnb.pipeline.detached import journal
from dlnb.pipeline.detached.download_saves import Mirror
from dlnb.pipeline.detached.load_result import Homecoming
from dlnb.pipeline.detached.replay import Replay
from dlnb.pipeline.plans import options
from dlnb.pipeline.training.run import Run
from dlnb.pipeline.view import View
from dlnb.workers import view as workers_view
from dlnb.workers.cluster import Cluster
from dlnb.workers.jobs.job import RECONNECTING, Job
from dlnb.workers.launch import find_clusters
from dlnb.workers.protocol.job_status import ENDED, UNSENT
from dlnb.workers.state.cluster_record import ClusterRecord

TITLE = "%gpipe"
_PIECE, _RECENT = 1 << 22, 8000  # Bytes: of one request, and of the output from before the following began.
_following: dict[Job, "DetachedRun"] = {}


def find(place: Any) -> Run:
    if url := options.bucket(place):
        return DetachedRun.of_bucket(url)
    if not isinstance(place, str | Cluster):
        raise BadType(f"last_run takes a cluster, its name or an s3:// folder; got a {type(place).__name__}.")
    with workers_view.showing() as emit:
        cluster = find_clusters.attach(place, emit) if isinstance(place, str) else place
        found = [job for job in cluster._reports_of_leader(emit) if job.get("led")]
    if not found:
        raise Missing(f"{cluster.name} has had no detached run. `%gpipe … --on cluster --background` starts one.")
    chosen = next((job for job in found if job["status"] not in ENDED), found[-1])  # Those behind it are queued.
    job = cluster._job(chosen["number"])
    (saves_to,) = chosen["outputs"].values()
    return _following.get(job) or DetachedRun.of_job(job, saves_to, View(True, True), None)


class DetachedRun(Run):
    """Its `plan` is None while it is queued, and its `optimizer` in a kernel that didn't start it."""

    def __init__(self, place: str, view: View, homecoming: Homecoming | None) -> None:
        self._replay = Replay(place)
        super().__init__(self._replay.history, None, homecoming and homecoming.optimizer, view)  # type: ignore[arg-type]
        self._place, self._homecoming = place, homecoming
        self._job: Job | None = None
        self._mirror: Mirror | None = None
        self._is_as_of_a_save = False
        self._log = -_RECENT
        self._woken = 0.0  # When a wait last started worker 0.
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._silence: tuple[float, Error] | None = None  # Since when worker 0 has not answered, and why.

    @classmethod
    def of_bucket(cls, url: str) -> Self:
        run = cls(url, View(True, True), None)
        run._read_bucket(None)
        if not run._replay.ending:
            run._is_as_of_a_save = True
            run._replay.unshown.append(
                Noted("This is the run as of its last save. It may still be going on.", warning=True)
            )
        run._view.open(run._replay.taken())
        run._close(run._replay.ending or Ended("stopped", 0.0))
        return run

    @classmethod
    def of_job(cls, job: Job, place: str, view: View, homecoming: Homecoming | None) -> Self:
        run = cls(place, view, homecoming)
        run._job = job
        try:
            with view.planning():
                over = run._await_start(job)
        except BaseException:
            if homecoming:
                homecoming.held.close()
            raise
        if over and not run.plan and homecoming:
            run._conclude(job)
            run.status = "failed"
            raise run._error or Failed(f"Job {job._number} was cancelled before it began.")
        name = job._workers[0].record.name
        where = (
            f"This is job {job._number} on {name}. While it runs, dlnb.last_run({name!r}) follows it from any kernel."
        )
        view.open([*run._replay.taken(), Noted(where)], run.stop, cluster=name)
        _following[job] = run
        run._mirror = None if options.bucket(place) else Mirror(job, place)
        run._thread = threading.Thread(target=run._follow, args=(job,), name="dlnb-run", daemon=True)
        run._thread.start()
        if over:
            run._join()
        return run

    def wait(self) -> Run:
        self._need_more_than_a_save()
        return super().wait()

    def stop(self) -> Run:
        self._need_more_than_a_save()
        if self._job and not self._ended.is_set():
            if self.plan:
                self._job._workers[0].ask("ask_to_stop", number=self._job._number)
            else:
                self._job.cancel()
        return super().stop()

    def _need_more_than_a_save(self) -> None:
        if self._is_as_of_a_save:
            raise Unusable(
                f"This is the run as of its last save to {self._place}, and it may still be going on. "
                "dlnb.last_run(cluster) can wait for it or stop it, and `%ec2 list` shows what is up."
            )

    def _await_start(self, job: Job) -> bool:
        """So that a refusal comes in the cell. Returns whether the job has ended."""
        try:
            while not (over := self._poll(job)) and self._homecoming and not self.plan:
                jobs = job._workers[0].ask("list_jobs")
                if any(each["status"] not in ENDED and each["number"] < job._number for each in jobs):
                    break
                time.sleep(0.2)
        except KeyboardInterrupt:
            if self._homecoming:
                job.cancel()
            raise
        return over

    def _poll(self, job: Job) -> bool:
        """Takes in all that is new, and returns whether the job has ended."""
        leader = job._workers[0]
        while True:
            report, content = job._read(leader, self._replay.reader.offset, _PIECE, journal=True)
            self._absorb(content)
            if len(content) < _PIECE:
                break
        logged, content = job._read(leader, self._log, _PIECE)
        if report is None or logged is None:
            raise Missing(f"{leader.title} no longer has job {job._number}.")
        self._log = logged["offset"]
        self._replay.unshown += [Printed(self._decoder.decode(content))] if content else []
        return report["status"] in ENDED

    def _absorb(self, content: bytes) -> None:
        self._replay.absorb(content)
        self.plan = self._replay.plan  # type: ignore[assignment]

    def _read_bucket(self, record: ClusterRecord | None) -> None:
        from dlnb.workers.jobs import s3

        with tempfile.TemporaryDirectory(prefix="dlnb-") as scratch:
            path = s3.S3Folder(self._place, record).fetch(journal.NAME, Path(scratch))
            self._absorb(path.read_bytes()[self._replay.reader.offset :])

    def _follow(self, job: Job) -> None:
        try:
            while not self._is_over(job):
                time.sleep(2 if self._silence else 0.2)
            self._conclude(job)
        except Exception as error:
            self._error = error
        finally:
            self._end_mirror()
            ended = self._replay.ending or Ended("failed", 0.0)
            if self._error:
                ended = dataclasses.replace(ended, status="failed", error=error_notes.report(self._error, True))
            if self._homecoming:
                self._homecoming.held.close()
            _following.pop(job, None)
            self._close(ended)

    def _is_over(self, job: Job) -> bool:
        leader = job._workers[0]
        try:
            over, self._silence = self._poll(job), None
        except Error as error:
            over = bool(leader.gone) or not leader.record.is_kept
            if not (over or isinstance(error, Lost)):
                raise
            if not (over or self._silence):
                goes_on = "So does run.wait()" if leader.stopped else "The run may well go on. This kernel keeps trying"
                self._replay.unshown.append(Noted(f"{error} {goes_on}.", warning=True))
            self._silence = self._silence[0] if self._silence else time.monotonic(), error
        if self._mirror and not (over or self._silence):
            self._replay.unshown += self._mirror.keep_up(self._replay.saves, self._replay.saved_step)
        for event in self._replay.taken():
            self._view.emit(event)
        return over

    def _end_mirror(self) -> None:
        if self._mirror:
            self._mirror.join()

    def _hear(self, event: Any) -> None:
        """Of what a fetch tells, the view shows the notes."""
        if isinstance(event, Noted):
            self._replay.unshown.append(event)

    def _conclude(self, job: Job) -> None:
        """Fetches what the job leaves, and finds its error."""
        leader, cause = job._workers[0], ""
        self._end_mirror()
        with self._homecoming.held if self._homecoming else contextlib.nullcontext():
            if self._silence:
                cause, self._silence = str(self._silence[1]), None
                with contextlib.suppress(Missing):
                    self._read_bucket(leader.record) if options.bucket(self._place) else None
            else:
                cause = job._wind_up(self._hear)
            self._settle(job, cause)

    def _settle(self, job: Job, cause: str) -> None:
        ending, homecoming = self._replay.ending, self._homecoming
        if not ending and cause == "cancelled":
            self._replay.ending = Ended("stopped", 0.0)
        elif not ending:
            self._error = Lost(f"Job {job._number} broke off. {cause} `resume` goes on from its last save.")
        else:
            self._error = self._replay.error(f"Job {job._number}")
        report, bucket = job._reports[0] if job._reports else None, options.bucket(self._place)
        saved_in = job._saved_in()
        if bucket and isinstance(report, dict) and UNSENT in report.get("stranded", ()):
            self._error = Failed(f"The last checkpoint did not reach {self._place}. {_how_to_get_unsent(job)}")
        elif self._replay.saved_step and (bucket or saved_in):
            if isinstance(report, dict):  # The last save has been fetched.
                self._replay.unshown.append(Saved(self._replay.saved_step, str(saved_in or self._place)))
            if homecoming and (step := homecoming.load(job._workers[0].record, saved_in)) != self._history.step:
                self._replay.unshown.append(
                    Noted(f"The model has the weights of the last save, at step {step:,}.", True)
                )

    def _close(self, ended: Ended) -> None:
        for event in self._replay.taken():
            self._view.emit(event)
        self.status, self._best = ended.status, ended.best
        try:
            self._view.close(ended)
        finally:
            self._ended.set()

    def _while_waiting(self) -> None:
        if self._job and self._silence and self._job._workers[0].stopped:  # Only a wait starts it, and never the view.
            with workers_view.showing() as emit:
                self._job._wake(emit)
            self._woken = self._woken if self._job._workers[0].stopped else time.monotonic()
        if (silence := self._silence) and time.monotonic() - max(silence[0], self._woken) > RECONNECTING:
            raise Lost(f"{silence[1]} The run may well go on. run.wait() tries again.")


def _how_to_get_unsent(job: Job) -> str:
    kept = job._entries[0].read()
    if UNSENT in kept["rescued"]:
        return f"It is in {Path(kept['folder'], UNSENT)}."
    return f"Worker 0 has it, and cluster.get('job-{job._number}/{UNSENT}') fetches it."
