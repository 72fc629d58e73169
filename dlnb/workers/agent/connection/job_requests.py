"""Answers a connection's requests about jobs. The gateway calls each public method by its name."""

import shutil
import time
from typing import Any

from dlnb.core.errors import Missing
from dlnb.workers.agent.execution import processes
from dlnb.workers.agent.storage.results import Results
from dlnb.workers.agent.storage.worker_folder import JobFolder, WorkerFolder, locked, write
from dlnb.workers.protocol import file_stream, no_overwrite
from dlnb.workers.protocol.job_status import ENDED
from dlnb.workers.protocol.wire import Wire


class JobRequests:
    def __init__(self, home: WorkerFolder, wire: Wire, results: Results) -> None:
        self._home, self._wire, self._results = home, wire, results

    def stage(self, number: int, spec: dict[str, Any], private: dict[str, Any]) -> None:
        """Receives a job's files. The job exists only after `enqueue`, so a broken upload starts nothing."""
        self._home.require_working()
        self._results.set_origin(spec["about"]["origin"])  # A detached run's ranks work in the folder of calls.
        job = JobFolder(self._home, number)
        if job.work.exists() and not job.folder.exists():  # A call or `put` has used the name.
            job.work.rename(no_overwrite.unused(no_overwrite.tagged(job.work, "replaced")))
        for folder in (job.folder, job.work):
            shutil.rmtree(folder, ignore_errors=True)
        file_stream.receive(self._wire, job.folder / "parcel")
        file_stream.receive(self._wire, job.work)
        write(job.folder / "job.json", spec | {"code": processes.CODE})
        write(job.signed, private)
        job.log.touch()
        job.journal.touch()

    def enqueue(self, number: int) -> None:
        self._home.limits.mark_busy()
        state = {"status": "queued", "starts": 0, "attempt": 0, "submitted": time.time()}
        write(JobFolder(self._home, number).folder / "state.json", state)

    def list_jobs(self) -> list[dict[str, Any]]:
        return [self._describe(job) for job in self._home.jobs()]

    def _describe(self, job: JobFolder) -> dict[str, Any]:
        return {"number": job.number, **job.spec["about"], **job.state(), "log_size": job.log.stat().st_size}

    def read_job(self, number: int, offset: int, most: int, journal: bool = False) -> dict[str, Any] | None:
        """Sends a piece of the job's log or journal, as `read_piece` cuts it, and returns the job's state."""
        job = JobFolder(self._home, number)
        if not (job.folder / "state.json").exists():
            return None
        about = self._describe(job)  # Before reading, so that a job reported as ended has its full log.
        piece, offset = file_stream.read_piece(job.journal if journal else job.log, offset, most)
        self._wire.send({"log": True}, piece)
        return about | {"offset": offset}

    def ask_to_stop(self, number: int) -> None:
        self._existing(number).stop.touch()

    def cancel(self, number: int) -> None:
        job = JobFolder(self._home, number)
        if not (job.folder / "state.json").exists() or job.state()["status"] in ENDED:
            return
        job.cancel.touch()
        with locked(job.lock, wait=False) as lock:
            if lock and job.state()["status"] == "queued":
                job.end("cancelled")

    def fetch(self, number: int) -> None:
        """Sends the job's return values, log and journal."""
        job = self._existing(number)
        found = [path for path in (*job.folder.glob("results/*.pkl"), job.log, job.journal) if path.exists()]
        entries = [file_stream.Entry(path.name, path, path.stat().st_size) for path in found]
        file_stream.send(self._wire, [file_stream.Entry(".", job.folder, None), *entries])

    def release(self, number: int) -> None:
        """Marks the job as fetched: the notebook's machine has its local outputs and all that `fetch` sends."""
        job = self._existing(number)
        job.update(fetched=True)
        self._results.review_job(job)

    def _existing(self, number: int) -> JobFolder:
        if not ((job := JobFolder(self._home, number)).folder / "state.json").exists():
            raise Missing(f"There is no job {number}.")
        return job
