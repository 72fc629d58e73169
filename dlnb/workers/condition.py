"""How a cluster is doing, as plain data for the views."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dlnb.workers.records import Place, Record
from dlnb.workers.statuses import ENDED, status_of
from dlnb.workers.worker import Worker


@dataclass(frozen=True)
class WorkerCondition:
    place: Place
    state: str  # "starting", "up", "running job 2", "lost" or "ended"
    why: str
    use: dict[str, Any] | None


@dataclass(frozen=True)
class Condition:
    record: Record
    state: str  # "up", "half launched", "degraded", "lost", "ended", "terminated", or what a listing saw
    workers: list[WorkerCondition]
    jobs: list[tuple[int, str, str]]  # Number, title and status.
    holds: list[int]  # Ended jobs whose results are on the workers alone.
    idle_for: float | None
    warned: str

    @property
    def is_over(self) -> bool:
        return self.state in ("ended", "terminated")

    @property
    def spent(self) -> float | None:
        """Dollars, as if every worker had run until now."""
        cloud = self.record.cloud
        if cloud is None or cloud.hourly is None:
            return None
        return cloud.hourly * max(0, min(time.time(), cloud.deadline) - self.record.created) / 3600


def condition_of(record: Record, workers: Sequence[Worker], answers: Sequence[Any] | None, seen: str) -> Condition:
    """`answers` are the workers' to a request for their status, if they were asked."""
    heard = [each for each in answers or () if isinstance(each, dict)]
    rows = [_worker(worker, answers[worker.index] if answers else None, seen) for worker in workers]
    queues = [
        {job["number"]: job for job in each["jobs"]} if isinstance(each, dict) else each for each in answers or ()
    ]
    titles = {job["number"]: job["title"] for each in heard for job in each["jobs"]}
    jobs = [
        (number, title, status_of([each.get(number) if isinstance(each, dict) else each for each in queues]))
        for number, title in sorted(titles.items())
    ]
    holds = [n for n, _, status in jobs if status in ENDED and any(n in each["holds"] for each in heard)]
    idle_for = max((each["idle_for"] or 0 for each in heard), default=None)
    warned = next((each["warned"] for each in heard if each["warned"]), "")
    return Condition(record, _state(record, rows, "" if heard else seen), rows, jobs, holds, idle_for, warned)


def _worker(worker: Worker, answer: Any, seen: str) -> WorkerCondition:
    if worker.gone or seen in ("ended", "terminated"):
        return WorkerCondition(worker.place, "ended", "" if seen == "terminated" else worker.gone, None)
    if worker.lost or isinstance(answer, Exception):
        return WorkerCondition(worker.place, "lost", worker.lost or str(answer), None)
    running = [job["number"] for job in (answer["jobs"] if answer else ()) if job["status"] == "running"]
    state = f"running job {running[0]}" if running else "up" if worker.record.ready else "starting"
    return WorkerCondition(worker.place, state, "", answer["use"] if answer else worker.use)


def _state(record: Record, rows: Sequence[WorkerCondition], seen: str) -> str:
    states = {row.state for row in rows}
    if seen == "terminated" or (seen and not states & {"lost", "ended"}):
        return seen
    if states and states <= {"lost", "ended"}:
        return "lost" if "lost" in states else "ended"
    return "half launched" if not record.ready else "degraded" if states & {"lost", "ended"} else "up"
