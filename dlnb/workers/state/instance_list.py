"""Stores what is known about each EC2 instance of a cluster. All kernels share the file, under a lock."""

import contextlib
import os
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from dlnb.core import files
from dlnb.core.errors import BadValue
from dlnb.workers.state.cluster_record import ClusterRecord

_KIND, _VERSION = "dlnb instance list", 1


@dataclass
class Instance:
    """The defaults describe an instance that dlnb 0.1 launched, which kept no such list."""

    state: str = "running"  # Or "stopped" or "ended", as AWS last said.
    why: str = ""  # Why it doesn't run.
    can_stop: bool = False  # Its guard allows a restart after the deadline.
    on_shutdown: str = "terminate"  # Or "stop". "unknown" while a change in AWS is under way.
    empty: bool = False  # It was seen to have no results and no work, and has been given none since.
    is_shared: bool = False  # Another machine can give it work too.
    fetch_until: float | None = None  # Set once it has been started again. It then runs no work.
    monthly: float | None = None  # Dollars for its disks.
    ran: float = 0.0  # Seconds that it ran before `since`.
    since: float | None = None  # When it was last started again.

    def seconds(self, record: ClusterRecord, until: float | None = None) -> float:
        """An upper bound on how long the instance has run."""
        if self.state != "running":
            return self.ran
        end = min(until or time.time(), self.fetch_until or record.ec2.deadline)
        return self.ran + max(0.0, end - (self.since or record.created))


def monthly(stopped: Sequence[Instance]) -> float | None:
    """Dollars a month for the disks of these instances, or None if a price is unknown."""
    prices = [each.monthly for each in stopped if each.monthly is not None]
    return sum(prices) if len(prices) == len(stopped) else None


def read(record: ClusterRecord) -> defaultdict[str, Instance]:
    """The cluster's instances, by instance id."""
    path = record.folder / "instances.json"
    try:
        stored = files.read_document(path, _KIND, _VERSION)["instances"]
        return defaultdict(Instance, {name: Instance(**each) for name, each in stored.items()})
    except FileNotFoundError:
        return defaultdict(Instance)
    except (KeyError, TypeError, AttributeError) as error:
        raise BadValue(f"{path} is damaged ({error!r}). Remove it, which loses no result.") from None


@contextlib.contextmanager
def changing(record: ClusterRecord) -> Iterator[defaultdict[str, Instance]]:
    """Saves what the block changes. For a cluster that has no record here, nothing is saved."""
    with _locked(record.folder / "instances.lock", shared=False, wait=True) as exists_here:
        known = read(record)
        before = {name: asdict(each) for name, each in known.items()}
        yield known
        after = {name: asdict(each) for name, each in known.items()}
        if exists_here and after != before:
            with contextlib.suppress(FileNotFoundError):  # Another kernel has terminated the cluster meanwhile.
                content = files.document(_KIND, _VERSION, {"instances": after})
                files.write_private(record.folder / "instances.json", content)
                files.flush(record.folder)


def update(record: ClusterRecord, instances: Iterable[str], **changes: object) -> None:
    with changing(record) as known:
        for name in instances:
            vars(known[name]).update(changes)


def at_work(record: ClusterRecord) -> contextlib.AbstractContextManager[bool]:
    """A shared lock, held by each kernel that is giving the workers work. It is released if the kernel dies."""
    return _locked(record.folder / "work.lock", shared=True, wait=True)


@contextlib.contextmanager
def between_work(record: ClusterRecord) -> Iterator[bool]:
    """Yields False if a kernel holds `at_work`. Otherwise no kernel can start work until the block ends."""
    # Without the first lock, another kernel or thread that is in this block would pass for work.
    with (
        _locked(record.folder / "check.lock", shared=False, wait=True),
        _locked(record.folder / "work.lock", shared=False, wait=False) as is_free,
    ):
        yield is_free


@contextlib.contextmanager
def _locked(path: Path, shared: bool, wait: bool) -> Iterator[bool]:
    """Yields whether it has the lock. The filelock library has no shared locks of this kind."""
    with contextlib.ExitStack() as stack:
        try:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
            stack.callback(os.close, descriptor)
            import fcntl  # Not at the top: Windows lacks it, but can list clusters that have no folder here.

            fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
        except (FileNotFoundError, BlockingIOError):
            locked = False
        else:
            locked, owner = True, os.getpid()
            # A data loader's forked process shares the lock. It must neither keep it nor release it.
            stack.callback(lambda: fcntl.flock(descriptor, fcntl.LOCK_UN) if os.getpid() == owner else None)
        yield locked
