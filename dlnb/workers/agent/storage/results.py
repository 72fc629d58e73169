"""Finds the results of which this worker has the only copy, and sets the worker's holds to match.

A result is a job's return value, an output that is neither fetched nor in S3, or any other file that work wrote in a
working folder. Caches are not results, nor are files that are unchanged since `put` or `get`. A hold is a file that
tells the guard of such results. A running call or rank always sets the hold "files".
"""

import contextlib
import json
import math
import os
import re
import secrets
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from dlnb.core.errors import Missing
from dlnb.workers.agent.storage.caches import Caches
from dlnb.workers.agent.storage.worker_folder import JobFolder, WorkerFolder, locked, read, write
from dlnb.workers.protocol import file_stream
from dlnb.workers.protocol.job_status import CHECKPOINT, ENDED, FILES, UNSENT
from dlnb.workers.protocol.no_overwrite import Stamp, stamp_of

_QUICK_TO_READ = 1 << 18  # Bytes of JSON that a review with a time limit may read.


class _OutOfTime(Exception):
    pass


class Results:
    def __init__(self, home: WorkerFolder) -> None:
        self._home = home
        # Running work has a shared lock on this file, and writes a token into it. A full review removes the token.
        self._working = home.folder / "working.lock"
        self._copies_file, self._origin = home.folder / "copies.json", home.folder / "origin.json"
        self._loaded: tuple[Any, dict[str, Any]] = None, {"sent": {}, "fetched": {}}
        self._limit = math.inf

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Wraps work that runs in files/, and sets the "files" hold for it."""
        with locked(self._working, shared=True) as lock:
            assert lock
            os.pwrite(lock, secrets.token_bytes(8), 0)
            self._home.limits.hold(FILES)
            yield

    def saving(self) -> contextlib.AbstractContextManager[object]:
        """Held while ranks that have lost their notebook write their rescue files."""
        return locked(self._home.folder / "saving.lock", shared=True)

    def await_saving(self) -> None:
        with locked(self._home.folder / "saving.lock"):
            pass

    def origin(self) -> str | None:
        """The folder of the notebook whose calls wrote the files in files/."""
        return read(self._origin)["folder"] if self._origin.exists() else None

    def set_origin(self, folder: str) -> None:
        """Records the notebook's folder, unless unfetched files still belong to another notebook."""
        if (origin := self.origin()) != folder and not (origin and FILES in self._home.limits.holds()):
            write(self._origin, {"folder": folder})

    def stamps(self, paths: Iterable[Path]) -> dict[str, Stamp]:
        return {self._key(path): stamp_of(path) for path in paths}

    def record(self, how: str, stamps: dict[str, Stamp]) -> None:
        """Records that the notebook's machine has these files. `how` is "sent" or "fetched"."""
        with locked(self._home.folder / "copies.lock"):
            copies = self._copies()
            write(self._copies_file, {"sent": copies["sent"], "fetched": copies["fetched"], how: copies[how] | stamps})
        touched = {PurePosixPath(key).parts[0] for key in stamps}
        self.review(jobs=False)
        for job in self._ended_jobs():
            if job.work.name in touched:
                job.update(stranded=self.stranded(job, job.state()))
                self.review_job(job)

    def has_copy(self, file: Path) -> bool:
        """Whether the file can be deleted without loss: the notebook's machine has it, or it is in a cache."""
        root = self._home.files.resolve()
        caches, key = self.caches(root), self._key(file)
        if any(stamp_of(file) == self._copies()[how].get(key) for how in ("sent", "fetched")):
            return True
        return any(folder in caches for folder in file.parents if root in folder.parents)

    def review(self, seconds: float = math.inf, jobs: bool = True) -> None:
        """Brings the holds up to date. A hold that can't be checked within `seconds` stays as it is."""
        self._limit = time.monotonic() + seconds
        try:
            with contextlib.suppress(_OutOfTime):
                self._review_files()
                for job in self._ended_jobs() if jobs else ():
                    self.review_job(job)
        finally:
            self._limit = math.inf

    def needs_review(self) -> bool:
        """Whether work has run since the last complete review."""
        return self._working.exists() and bool(self._working.stat().st_size)

    def _review_files(self) -> None:
        with locked(self._working, wait=False) as lock:
            if not lock:  # Work is running, and has set the hold itself.
                return
            token = os.pread(lock, 8, 0)
        holds = any(self.of_calls())  # Outside the lock, so that no call waits for this scan.
        with locked(self._working, wait=False) as lock:
            if lock and os.pread(lock, 8, 0) == token:
                self._set_hold(FILES, holds)
                os.ftruncate(lock, 0)

    def review_job(self, job: JobFolder) -> None:
        state = job.state()
        self._set_hold(job.number, has_results_for_wait(self._home, job, state) or any(self.of_job(job, state)))

    def _set_hold(self, name: int | str, holds: bool) -> None:
        limits = self._home.limits
        if holds != (name in limits.holds()):
            (limits.hold if holds else limits.release)(name)

    def of_calls(self, also_fetched: bool = False) -> Iterator[str]:
        """The unfetched files in files/, outside the jobs' working folders."""
        root = self._home.files
        return self._unfetched(root, self.walk(root, self.is_job_folder), {}, also_fetched)

    def of_job(self, job: JobFolder, state: dict[str, Any], also_fetched: bool = False) -> Iterator[str]:
        """The unfetched files in a job's working folder, apart from the outputs that `wait` fetches."""
        unsent = [name for name in job.spec["outputs"] if name in state.get("stranded", ())]
        for name in filter(lambda name: (job.work / name).exists(), unsent):
            for entry in file_stream.list_entries(job.work / name, name, file_stream.is_broken):
                if entry.size is not None and (also_fetched or not self._is_fetched(entry.path)):
                    yield entry.name
        if not job.before.exists():  # The job never started.
            return
        outputs = set(state.get("present", ()))
        if job.spec["about"].get("led") and CHECKPOINT in outputs:
            outputs.add(UNSENT)  # S3 has a copy of this folder.
        before = self._load(job.before, lambda path: json.loads(path.read_bytes()))
        yield from self._unfetched(job.work, self.walk(job.work, outputs.__contains__), before, also_fetched)

    def stranded(self, job: JobFolder, state: dict[str, Any]) -> list[str]:
        """Like `of_job`, but names only the output or the top-level folder that each file is in."""
        outputs = job.spec["outputs"]
        paths = map(PurePosixPath, self.of_job(job, state))
        return sorted({next(filter(path.is_relative_to, outputs), path.parts[0]) for path in paths})

    def to_rescue(self, job: JobFolder | None) -> list[file_stream.Entry]:
        """The files to fetch at terminate. A subfolder with an unfetched file is sent whole, to keep it usable."""

        def names(also_fetched: bool) -> Iterator[str]:
            return self.of_job(job, job.state(), also_fetched) if job else self.of_calls(also_fetched)

        root, chosen = job.work if job else self._home.files, set(names(False))
        if folders := {PurePosixPath(name).parent for name in chosen} - {PurePosixPath()}:
            chosen.update(name for name in names(True) if PurePosixPath(name).parent in folders)
        return [file_stream.Entry(name, root / name, (root / name).stat().st_size) for name in sorted(chosen)]

    def is_job_folder(self, name: str) -> bool:
        """Whether this name in files/ is a job's working folder."""
        found = re.fullmatch(r"job-(\d+)", name)
        return bool(found and JobFolder(self._home, int(found[1])).folder.exists())

    def caches(self, root: Path) -> Caches:
        try:
            return Caches(root, dict(os.environ) | self._home.env())
        except Missing:  # The cluster's `env` was lost in a restart, which must not keep results from being fetched.
            return Caches(root, os.environ)

    def walk(self, root: Path, skip: Callable[[str], bool] = lambda name: False) -> Iterator[tuple[str, Stamp]]:
        """The files in a working folder, without caches and links."""
        caches, waiting = self.caches(root), [""]
        while waiting:
            prefix = waiting.pop()
            # Work may remove what was just listed, or may have made a folder that its own user can't open.
            with contextlib.suppress(FileNotFoundError, PermissionError), os.scandir(root / prefix) as entries:
                for entry in entries:
                    if time.monotonic() > self._limit:
                        raise _OutOfTime
                    if skip(name := prefix + entry.name):
                        continue
                    with contextlib.suppress(FileNotFoundError, PermissionError):
                        if entry.is_file(follow_symlinks=False):
                            yield name, [entry.stat().st_size, entry.stat().st_mtime_ns]
                        elif entry.is_dir(follow_symlinks=False) and Path(entry.path) not in caches:
                            waiting.append(f"{name}/")

    def _unfetched(
        self, root: Path, found: Iterable[tuple[str, Stamp]], before: dict[str, Stamp], also_fetched: bool
    ) -> Iterator[str]:
        copies, prefix = self._copies(), "" if root == self._home.files else f"{root.name}/"
        for name, stamp in found:
            fetched = None if also_fetched else copies["fetched"].get(prefix + name)
            if stamp not in (before.get(name), copies["sent"].get(prefix + name), fetched):
                yield name

    def _is_fetched(self, file: Path) -> bool:
        return bool(self._copies()["fetched"].get(self._key(file)) == stamp_of(file))

    def _key(self, file: Path) -> str:
        return os.path.relpath(file.resolve(), self._home.files.resolve())

    def _copies(self) -> dict[str, Any]:
        if self._copies_file.exists():
            version = self._copies_file.stat().st_ino, stamp_of(self._copies_file)
            if version != self._loaded[0]:
                self._loaded = version, self._load(self._copies_file, read)
        return self._loaded[1]

    def _load(self, path: Path, load: Callable[[Path], dict[str, Any]]) -> dict[str, Any]:
        if self._limit < math.inf and path.stat().st_size > _QUICK_TO_READ:
            raise _OutOfTime
        return load(path)

    def _ended_jobs(self) -> Iterator[JobFolder]:
        return (job for job in self._home.jobs() if job.state()["status"] in ENDED)


def has_results_for_wait(home: WorkerFolder, job: JobFolder, state: dict[str, Any]) -> bool:
    """Whether the job has a return value, a local output or a log that `wait` has not fetched yet."""
    places = job.spec["about"]["outputs"]
    has_local = any(not file_stream.is_s3(places[name]) for name in state.get("present", ()))
    has_results = has_local or any(job.folder.glob("results/*.pkl")) or _keeps_log(home, job)
    return has_results and not state.get("fetched")


def _keeps_log(home: WorkerFolder, job: JobFolder) -> bool:
    """Whether the log counts as a result. It is worth one stopped disk, but not a running instance."""
    is_first = job.spec["ranks"][0]["RANK"] == "0"
    uploads = any(map(file_stream.is_s3, job.spec["about"]["outputs"].values()))
    if not is_first or uploads or home.limits.get("stops") != 1:
        return False
    outcome = job.state().get("outcome", "cancelled")
    return bool(job.log.stat().st_size if outcome == "finished" else outcome != "cancelled")
