"""Stores each cluster's record, so that another kernel can attach. It holds no credentials and no `env`."""

import re
import secrets
import shutil
import time
import warnings
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from dlnb.core import files
from dlnb.core.errors import BadValue, Error, Notice
from dlnb.core.home import state_folder

_KIND, _VERSION = "dlnb cluster record", 1


class DefaultLimit(str):
    """Marks a limit that the user did not pass, so that a running cluster keeps its current value."""


@dataclass(frozen=True)
class InstanceSpec:
    """The instances to request from EC2. This can't change after the launch."""

    type: str
    count: int = 1
    spot: bool = False
    disk: int | None = None  # GB.
    image: str | None = None
    subnet: str | None = None
    private: bool = False
    instance_profile: str | None = None


@dataclass
class Ec2Record:
    profile: str | None
    region: str
    account: str
    order: InstanceSpec
    idle: float
    max_time: float
    deadline: float  # Seconds since 1970.
    allow_from: str | None = None  # None means this machine's current address.
    hourly: float | None = None  # Dollars for the whole cluster.
    user: str = ""
    attempt: dict[str, Any] | None = None  # RunInstances' parameters, saved before the call, whose reply may be lost.

    def hourly_for(self, workers: int) -> float | None:
        """Dollars an hour for that many of the cluster's workers."""
        if not workers:
            return 0.0
        return self.hourly and self.hourly * workers / max(1, self.order.count)


@dataclass
class WorkerRecord:
    """Where one worker is, and its hardware."""

    host: str = ""  # What ssh connects to. Empty for a local worker.
    instance: str = ""
    address: str = ""  # Where the other workers find it.
    folder: str = ""
    python: str = ""
    code: str = ""
    cpus: int = 0
    memory: int = 0
    gpus: list[dict[str, Any]] = field(default_factory=list)


@dataclass
class ClusterRecord:
    name: str
    provider: str  # "local", "ssh" or "ec2"
    places: list[WorkerRecord] = field(default_factory=list)
    cloud: Ec2Record | None = None
    id: str = field(default_factory=lambda: secrets.token_hex(6))
    created: float = field(default_factory=time.time)
    ready: bool = False  # Every worker has been set up once.
    minor: str = ""  # Python's version, such as "3.11".
    pins: dict[str, str] = field(default_factory=dict)
    linked: bool = False  # The workers have been seen to reach worker 0.

    @property
    def ec2(self) -> Ec2Record:
        """`cloud`, for code that only handles EC2 clusters."""
        assert self.cloud
        return self.cloud

    @property
    def folder(self) -> Path:
        return root() / self.id

    @property
    def exists_here(self) -> bool:
        return (self.folder / "cluster.json").exists()

    def unfetched(self, job: int | str) -> Path:
        """The path of a marker file, which says that a worker may have results even when it can't be asked."""
        return self.folder / f"{job}.unfetched"

    def save(self) -> None:
        root().mkdir(mode=0o700, parents=True, exist_ok=True)
        self.folder.mkdir(mode=0o700, exist_ok=True)
        files.write_private(self.folder / "cluster.json", files.document(_KIND, _VERSION, asdict(self)))
        files.flush(self.folder)
        files.flush(root())

    def refresh(self) -> None:
        """Reloads what other kernels have changed. `cloud` and the `places` are updated in place."""
        if not self.exists_here:
            return
        stored = read(self.folder / "cluster.json")
        for mine, theirs in [(self.cloud, stored.cloud), *zip(self.places, stored.places, strict=False)]:
            if mine and theirs:
                vars(mine).update(vars(theirs))
        self.places += stored.places[len(self.places) :]
        vars(self).update(vars(stored) | {"cloud": self.cloud, "places": self.places})

    def marked_jobs(self) -> list[int]:
        """The numbers of the jobs that have an `unfetched` marker."""
        return [int(path.stem) for path in self.folder.glob(self.unfetched("[0-9]*").name)]

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


def root() -> Path:
    return state_folder() / "clusters"


def read(path: Path) -> ClusterRecord:
    body = files.read_document(path, _KIND, _VERSION)
    try:
        cloud = body["cloud"] and Ec2Record(**body["cloud"] | {"order": InstanceSpec(**body["cloud"]["order"])})
        parts = {"cloud": cloud, "places": [WorkerRecord(**each) for each in body["places"]]}
        return ClusterRecord(**{name: parts.get(name, body[name]) for name in ClusterRecord.__dataclass_fields__})
    except (KeyError, TypeError) as error:
        raise BadValue(f"{path} is damaged ({error!r}). Restore it from a copy.") from None


def every(strict: bool = False) -> list[ClusterRecord]:
    """All records, oldest first. An unreadable record raises if `strict`, and is otherwise a warning."""
    found = []
    for path in root().glob("*/cluster.json"):
        try:
            found.append(read(path))
        except FileNotFoundError:
            continue
        except Error as error:
            if strict:
                raise BadValue(f"{error} Or remove its folder, and end what `%ec2 list` still shows.") from None
            warnings.warn(str(error), Notice, stacklevel=2)
    return sorted(found, key=lambda record: record.created)


def named(name: str, strict: bool = False) -> ClusterRecord | None:
    return next((record for record in every(strict) if name in (record.name, record.id)), None)


def check_name(name: object) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}", name):
        raise BadValue(f"`name` takes up to 63 letters, digits, dots, hyphens and underscores; got {name!r}.")
    return name
