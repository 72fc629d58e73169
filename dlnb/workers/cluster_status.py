"""A cluster's status, as plain data for the views."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dlnb.workers.protocol.job_status import ENDED, FILES, status_of
from dlnb.workers.state import instance_list
from dlnb.workers.state.cluster_record import ClusterRecord, WorkerRecord
from dlnb.workers.state.instance_list import Instance
from dlnb.workers.transport.worker import Worker

_OFF = ("stopped", "ended")


@dataclass(frozen=True)
class WorkerStatus:
    place: WorkerRecord
    state: str  # "starting", "up", "up to fetch", "running job 2", "lost", "stopped" or "ended"
    why: str
    use: dict[str, Any] | None
    instance: Instance  # What is known about the worker's EC2 instance.


@dataclass(frozen=True)
class ClusterStatus:
    record: ClusterRecord
    # "up", "up to fetch", "half launched", "degraded", "lost", "stopped", "ended", "terminated", or a listing's remark.
    state: str
    workers: list[WorkerStatus]
    jobs: list[tuple[int, str, str]]  # Number, title and status.
    has_detached_run: bool
    holds: list[int]  # Ended jobs whose results are on the workers alone.
    holds_files: bool  # Calls or ranks have written files that are on the workers alone.
    idle_for: float | None
    warned: str

    @property
    def is_over(self) -> bool:
        return self.state in ("ended", "terminated")

    @property
    def running(self) -> int:
        """How many workers are billed by the hour."""
        if self.record.cloud and not self.workers:  # The launch has not found its instances yet.
            return 0 if self.is_over else self.record.cloud.order.count
        return sum(each.state not in _OFF for each in self.workers)

    @property
    def stopped(self) -> list[Instance]:
        return [each.instance for each in self.workers if each.state == "stopped"]

    @property
    def hourly(self) -> float | None:
        return self.record.cloud.hourly_for(self.running) if self.record.cloud else None

    @property
    def monthly(self) -> float | None:
        return instance_list.monthly(self.stopped)

    @property
    def deadline(self) -> float:
        """By when the last running worker shuts down, or 0 if that is unknown."""
        usual = self.record.cloud.deadline if self.record.cloud else 0
        return max((w.instance.fetch_until or usual for w in self.workers if w.state not in _OFF), default=usual)

    @property
    def spent(self) -> float | None:
        """Dollars spent on running. If AWS doesn't say when a worker ended, it counts until that was noticed."""
        record, cloud = self.record, self.record.cloud
        if cloud is None or (price := cloud.hourly_for(1)) is None:
            return None
        if self.workers and (len(self.workers) < cloud.order.count or record.created > cloud.deadline):
            return None  # Another machine launched the cluster, and AWS no longer lists its full history.
        own = [each.instance for each in self.workers] or [Instance()] * cloud.order.count
        return price * sum(each.seconds(record) for each in own) / 3600


def build_status(
    record: ClusterRecord, workers: Sequence[Worker], answers: Sequence[Any] | None, remark: str
) -> ClusterStatus:
    """`answers` are the workers' replies to a status request, or None if they were not asked."""
    heard = [each for each in answers or () if isinstance(each, dict)]
    rows = [_worker(worker, answers[worker.index] if answers else None, remark) for worker in workers]
    queues = [{job["number"]: job for job in it["jobs"]} if isinstance(it, dict) else it for it in answers or ()]
    titles = {job["number"]: job["title"] for each in heard for job in each["jobs"]}
    jobs = [
        (number, title, status_of([each.get(number) if isinstance(each, dict) else each for each in queues]))
        for number, title in sorted(titles.items())
    ]
    holds = [n for n, _, status in jobs if status in ENDED and any(n in each["holds"] for each in heard)]
    working = any(each.state not in (*_OFF, "up to fetch") for each in rows)  # Otherwise no limit applies.
    idle_for = max((each["idle_for"] or 0 for each in heard if working), default=None)
    warned = next((each["warned"] for each in heard if each["warned"] and working), "")
    holds_files = any(FILES in each["holds"] for each in heard)
    has_detached_run = any(job.get("led") for each in heard for job in each["jobs"])
    state = _state(record, rows, "" if heard else remark)
    return ClusterStatus(record, state, rows, jobs, has_detached_run, holds, holds_files, idle_for, warned)


def _worker(worker: Worker, answer: Any, remark: str) -> WorkerStatus:
    place, instance = worker.place, worker.instance or Instance()
    if worker.gone or remark == "terminated":
        return WorkerStatus(place, "ended", "" if remark == "terminated" else worker.gone, None, instance)
    if worker.stopped:
        return WorkerStatus(place, "stopped", worker.stopped, None, instance)
    if worker.lost or isinstance(answer, Exception):
        return WorkerStatus(place, "lost", worker.lost or str(answer), None, instance)
    running = [job["number"] for job in (answer["jobs"] if answer else ()) if job["status"] == "running"]
    state = f"running job {running[0]}" if running else "up" if worker.record.ready else "starting"
    use = answer["use"] if answer else worker.use
    return WorkerStatus(place, "up to fetch" if instance.fetch_until else state, "", use, instance)


def _state(record: ClusterRecord, rows: Sequence[WorkerStatus], remark: str) -> str:
    states = {row.state for row in rows}
    if remark == "from elsewhere":
        return f"{'stopped' if states <= {*_OFF} else 'up'}, {remark}"
    if remark:
        return remark
    if states and states <= {"lost", *_OFF}:
        return next(each for each in ("lost", *_OFF) if each in states)
    if states and states <= {"up to fetch", *_OFF}:
        return "up to fetch"
    return "half launched" if not record.ready else "degraded" if states & {"lost", "up to fetch", *_OFF} else "up"
