"""Lists and terminates the EC2 clusters that are running or stopped, for the status bar."""

import json
import subprocess
import sys
import tempfile
import threading
import time
from typing import TYPE_CHECKING, NamedTuple

from dlnb.app.cluster_commands import as_command_error
from dlnb.core.errors import Error
from dlnb.core.events import Noted
from dlnb.workers.state import cluster_record

if TYPE_CHECKING:
    from dlnb.workers.aws.bills import Bill


class Bills:
    """Caches AWS's answer, since every open tab polls. It is renewed when old, or when a cluster record changes."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._found: list[Bill] = []
        self._stamps: list[tuple[str, int]] | None = None
        self._asked = 0.0

    def current(self, age: float) -> "list[Bill]":
        if not (cluster_record.root() / "regions.json").exists():  # Nothing was ever launched, so AWS is left alone.
            return []
        from dlnb.workers.aws import bills

        with self._lock:
            stamps = _stamps()
            if stamps != self._stamps or not time.monotonic() - self._asked < age:
                self._found = bills.current()
                self._stamps, self._asked = stamps, time.monotonic()
            return self._found

    def forget(self) -> None:
        self._stamps = None


def _stamps() -> list[tuple[str, int]]:
    try:
        return sorted((str(path), path.stat().st_mtime_ns) for path in cluster_record.root().glob("*/cluster.json"))
    except FileNotFoundError:
        return _stamps()


class Outcome(NamedTuple):
    error: str  # The error with its notes. Empty if the cluster is terminated.
    unfetched: bool  # Whether the error is that the results could not be fetched.
    said: list[str]  # The notes, such as where the results were put.


def terminate(bill: "Bill", fetch: bool) -> Outcome:
    """Terminates in a process of its own, which goes on even if the server is shut down meanwhile."""
    with tempfile.TemporaryFile() as answer, tempfile.TemporaryFile() as log:
        command = [sys.executable, "-Pm", __name__, json.dumps([bill.id, bill.profile, bill.region, fetch])]
        ended = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=answer, stderr=log, start_new_session=True)
        answer.seek(0)
        log.seek(0)
        if not ended.returncode:
            return Outcome(*json.load(answer))
        crash = f"The command ended with status {ended.returncode}, so {bill.name} may be billing."
        return Outcome(f"{log.read()[-2000:].decode(errors='replace')}\n{crash}".strip(), False, [])


def _terminate_here(cluster: str, profile: str | None, region: str, fetch: bool) -> Outcome:
    from dlnb.workers.launch import find_clusters

    said: list[str] = []

    def emit(event: object) -> None:
        if isinstance(event, Noted):
            said.extend(event.text.replace("`", "").splitlines())

    try:
        find_clusters.named(cluster, emit, profile or None, region)._terminate(emit, fetch)
    except Error as error:
        return Outcome(as_command_error(error), error._left_unfetched, said)
    return Outcome("", False, said)


if __name__ == "__main__":
    print(json.dumps(_terminate_here(*json.loads(sys.argv[1]))))
