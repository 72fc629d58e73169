"""Lists and terminates the EC2 clusters that are running or stopped, for the status bar."""

import subprocess
import sys
import tempfile
import threading
import time
from typing import TYPE_CHECKING, NamedTuple

from dlnb.app.cluster_commands import UNFETCHED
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
    said: list[str]  # The command's other output, such as where it put the results.


def terminate(bill: "Bill", fetch: bool) -> Outcome:
    """Runs `dlnb terminate` as a process of its own, which goes on even if the server is shut down meanwhile."""
    flags = [f"--region={bill.region}", *[f"--profile={bill.profile}"] * bool(bill.profile)]
    flags += [] if fetch else ["--no-fetch"]
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as log:
        command = [sys.executable, "-Pu", "-m", "dlnb", "terminate", *flags, "--", bill.id]
        ended = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True)
        log.seek(0)
        text = log.read()
    error = ""
    if ended.returncode:
        text, marker, error = text.rpartition("dlnb terminate: ")
        if not marker:  # The command crashed or was killed, so it gave no warning of its own.
            error = f"{error[-2000:]}\nThe command ended with status {ended.returncode}, so {bill.name} may be billing."
    routine = f"{bill.name} is terminated."
    said = [line for line in text.splitlines() if line.strip() and line != routine and not line.endswith("...")]
    return Outcome(error.strip(), ended.returncode == UNFETCHED, said)
