"""A job's status, from what its workers say, and the names on which they and the notebook agree."""

from collections.abc import Sequence
from typing import Any

from dlnb.core.errors import Error

ENDED = ("failed", "stopped", "lost", "cancelled", "finished")  # Where workers differ, the first counts.
FILES = "files"  # Among a worker's holds, which are jobs' numbers otherwise: the folder where calls run.
CHECKPOINT, MANIFEST = "checkpoint", "checkpoint.json"  # A detached run's output, and the file that a save writes last.
UNSENT = "unsent"  # A detached run's checkpoint on worker 0's disk, where its output goes to S3.
Report = dict[str, Any] | Error | None  # A worker's account of a job, or why it gave none.


def status_of(reports: Sequence[Report]) -> str:
    if any(isinstance(each, dict) and each.get("led") for each in reports):
        reports = reports[:1]
    known = [each for each in reports if isinstance(each, dict)]
    statuses = {each["status"] for each in known}
    # An instance with nothing to fetch may have ended at idle, after the job.
    spared = {index for each in known for index in each.get("empty", ())}
    if any(isinstance(each, Error) and index not in spared for index, each in enumerate(reports)):
        return "lost"
    if statuses - set(ENDED):
        return "queued" if statuses == {"queued"} else "running"
    return min(statuses | ({"cancelled"} if None in reports else set()), key=ENDED.index, default="lost")
