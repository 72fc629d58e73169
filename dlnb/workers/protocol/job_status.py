"""Combines the workers' reports into a job's status, and defines the names that both sides use."""

from collections.abc import Sequence
from typing import Any

from dlnb.core.errors import Error

ENDED = ("failed", "stopped", "lost", "cancelled", "finished")  # If workers disagree, the earliest here wins.
FILES = "files"  # The hold for files that calls wrote. Every other hold is named by its job's number.
CHECKPOINT, MANIFEST = "checkpoint", "checkpoint.json"  # A detached run's output, and the last file of each save.
UNSENT = "unsent"  # A detached run's checkpoint on worker 0's disk, where its output goes to S3.
# A worker's report on a job, the error from asking, or None if it lacks the job.
Report = dict[str, Any] | Error | None


def status_of(reports: Sequence[Report]) -> str:
    if any(isinstance(each, dict) and each.get("led") for each in reports):  # A detached run: worker 0 decides.
        reports = reports[:1]
    known = [each for each in reports if isinstance(each, dict)]
    statuses = {each["status"] for each in known}
    # A worker with nothing to fetch may have ended itself at its idle limit after the job. That is no loss.
    spared = {index for each in known for index in each.get("empty", ())}
    if any(isinstance(each, Error) and index not in spared for index, each in enumerate(reports)):
        return "lost"
    if statuses - set(ENDED):
        return "queued" if statuses == {"queued"} else "running"
    return min(statuses | ({"cancelled"} if None in reports else set()), key=ENDED.index, default="lost")
