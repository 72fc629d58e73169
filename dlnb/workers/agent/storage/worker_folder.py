"""The layout of a worker's folder. All state is on disk, so any process can die and be replaced.

worker.json   the worker's settings
files/        where calls run, and the base of paths in `put` and `get`. files/job-N is a job's working folder
jobs/N/       job.json, state.json, the log, the function and its results
modules/      the notebook's local modules, by digest
copies.json   the files that `put` sent and that `get` fetched, which are therefore not unfetched results
origin.json   the folder of the notebook to which the files that calls wrote belong
spares/       unchanged copies of the files in files/, kept for the next job
"""

import contextlib
import json
import os
import time
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from dlnb.core import files
from dlnb.core.errors import Missing, Unusable
from dlnb.workers.agent.limits import Limits

_VERSION = 1


class ShutdownNotice(NamedTuple):
    """A warning that the machine is about to shut down."""

    reason: str
    grace: float  # Seconds that work may take to save. The rest is for uploads.


def write(path: Path, body: dict[str, Any]) -> None:
    files.write_private(path, files.document(f"dlnb {path.stem}", _VERSION, body))


def read(path: Path) -> dict[str, Any]:
    return files.read_document(path, f"dlnb {path.stem}", _VERSION)


@contextlib.contextmanager
def locked(path: Path, shared: bool = False, wait: bool = True) -> Iterator[int | None]:
    """Yields the lock's descriptor, or None if it is taken. A child that inherits the descriptor keeps the lock."""
    import fcntl  # Windows imports this module too, to read a checkpoint from S3.

    with os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "rb") as lock:
        try:
            fcntl.flock(lock, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            yield None
        else:
            yield lock.fileno()


class JobFolder:
    def __init__(self, home: "WorkerFolder", number: int) -> None:
        self.number, self.folder = number, home.folder / "jobs" / str(number)
        self.work = home.files / f"job-{number}"
        self.log, self.lock, self.cancel = (self.folder / name for name in ("log", "lock", "cancel"))
        self.journal, self.stop = self.folder / "journal", self.folder / "stop"  # Only a detached run uses these two.
        self.signed = self.folder / "signed.json"  # Presigned S3 URLs. The file is removed when the job ends.
        self.before = self.folder / "before.json"  # The stamps of the working folder's files when the job began.
        self.mark = home.mark(f"job-{number}")

    @cached_property
    def spec(self) -> dict[str, Any]:
        return read(self.folder / "job.json")

    def state(self) -> dict[str, Any]:
        return read(self.folder / "state.json")

    def update(self, **changes: Any) -> None:
        write(self.folder / "state.json", self.state() | changes)

    def end(self, status: str, reason: str = "", **more: Any) -> None:
        self.signed.unlink(missing_ok=True)
        self.update(status=status, reason=reason, ended=time.time(), **more)


class WorkerFolder:
    def __init__(self, folder: Path) -> None:
        self.folder, self.files, self.settings_file = folder, folder / "files", folder / "worker.json"
        self.heartbeat, self.spot_notice = folder / "heartbeat.json", folder / "spot-notice"

    @property
    def settings(self) -> dict[str, Any]:
        return read(self.settings_file)

    @cached_property
    def limits(self) -> Limits:
        return Limits.of_instance() if self.settings["guarded"] else Limits(self.folder)

    def mark(self, part: str = "") -> str:
        """The environment value that marks one part's processes and their descendants, for `processes.end`."""
        return f"{self.folder.name}/{part}/" if part else f"{self.folder.name}/"

    def env(self) -> dict[str, str]:
        """The cluster's `env`."""
        if not (path := self.settings["env"]):
            return {}
        try:
            return dict(json.loads(Path(path).read_bytes()))
        except FileNotFoundError:
            raise Missing("The cluster's `env` was lost in a restart. Run the line that launched it again.") from None

    def last_heartbeat(self) -> dict[str, Any] | None:
        """The agent's latest reading of CPU, memory and GPU use, or None if there is none."""
        with contextlib.suppress(OSError, ValueError):
            return dict(json.loads(self.heartbeat.read_bytes()))
        return None

    def code_of(self, job: JobFolder) -> str:
        """The copy of dlnb that submitted `job`. Its pickles name that copy's modules, which may have moved since."""
        return str(job.spec.get("code") or self.settings.get("unrecorded_code", self.settings["code"]))

    def jobs(self) -> list[JobFolder]:
        numbers = sorted(int(path.parent.name) for path in self.folder.glob("jobs/[0-9]*/state.json"))
        return [JobFolder(self, number) for number in numbers]

    def shutdown_notice(self) -> ShutdownNotice | None:
        if self.limits.is_fetch_only():  # The stored deadline is the old one, at which the machine stopped.
            return None
        if self.spot_notice.exists():
            return ShutdownNotice("AWS is taking the spot instance back", 70)
        deadline, lead = self.limits.get("deadline"), self.settings["lead"]
        if deadline and (left := deadline - time.time()) < lead:
            return ShutdownNotice("the cluster is about to reach its max_time", max(0, 0.6 * left))
        return None

    def require_working(self) -> None:
        if self.limits.is_fetch_only():
            raise Unusable(
                "This worker had stopped, and was started again only so that its results can be fetched. "
                "Terminate the cluster, which fetches them, and launch it again."
            )

    def place(self, path: str) -> Path:
        """Resolves a path that the user gave. A relative path starts in files/."""
        return self.files / os.path.expanduser(path)  # noqa: PTH111 - Path's raises for a name such as ~draft.
