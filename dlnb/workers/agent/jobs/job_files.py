"""Gives a job its own copy of the files in files/, so that it can't change them for the next job.

Read-only permissions would not work, since root ignores them. Jobs run one at a time, so unchanged copies are passed on
to the next job: a data set is copied once, and takes twice its size however many jobs read it.

If the disk has no room for a copy, the file is hard-linked instead. If a job writes into such a file, the file becomes
that job's result, and later jobs refuse to start until the user sends the file again.
"""

import contextlib
import hashlib
import os
import shutil
import stat
from pathlib import Path, PurePosixPath

from dlnb.core.units import format_size
from dlnb.workers.agent.storage.results import Results
from dlnb.workers.agent.storage.worker_folder import JobFolder, WorkerFolder, read, write
from dlnb.workers.protocol import file_stream
from dlnb.workers.protocol.events import first_few
from dlnb.workers.protocol.no_overwrite import stamp_of

_SHARE_OF_ROOM = 0.5  # The share of the free disk that copies may take. The rest is for the job's own files.
_SLOW = 1 << 30  # Copying more bytes than this is slow enough to mention in the log.


def provide(home: WorkerFolder, job: JobFolder) -> None:
    _refuse_after_damage(home)
    results, spares = Results(home), home.folder / "spares"
    spares.mkdir(exist_ok=True)
    taken = {*job.spec["outputs"], *(path.name for path in job.work.iterdir())}
    shared = [path for path in home.files.iterdir() if not (path.name in taken or results.is_job_folder(path.name))]
    found = _lay_out(home, job, results, shared)
    versions = {name: _version(name, about) for name, about in found.items()}
    for stale in {path.name for path in spares.iterdir()} - set(versions.values()):
        (spares / stale).unlink()
    sizes = {name: about.st_size for name, about in found.items() if not (spares / versions[name]).exists()}
    linked = _without_room(home, results, sizes)
    if (size := sum(sizes[name] for name in sizes.keys() - linked)) > _SLOW:
        print(f"dlnb: copying {format_size(size)} of the workers' files for this job. Later jobs use the same copy.")
    if linked:
        names = first_few(sorted(linked))
        print(f"dlnb: the disk has no room for a copy of {names}, so this job must not write there.")
    given = {}
    for name, version in versions.items():
        with contextlib.suppress(FileNotFoundError):  # A call may have removed it meanwhile.
            if name in linked:
                (job.work / name).hardlink_to(home.files / name)
            elif name in sizes:
                shutil.copy2(home.files / name, job.work / name)
            else:
                (spares / version).rename(job.work / name)
            given[name] = {"version": None if name in linked else version, "state": _state(job.work / name)}
    write(job.folder / "shared.json", {"files": given})


def take_back(home: WorkerFolder, job: JobFolder) -> list[str]:
    """After the job, replaces unchanged copies with links. Returns the shared files that the job wrote into."""
    if not (job.folder / "shared.json").exists():
        return []
    damaged = []
    for name, given in read(job.folder / "shared.json")["files"].items():
        own, shared = job.work / name, home.files / name
        if given["version"] is None and _was_written_into(shared, given["state"]):
            damaged.append(name)
            _hand_over(shared, own)
        elif _state(own) == given["state"] and not any(map(PurePosixPath(name).is_relative_to, job.spec["outputs"])):
            if given["version"] and own.stat().st_nlink == 1:  # A copy with a second hard link may be part of a result.
                own.rename(home.folder / "spares" / given["version"])
            else:
                own.unlink()
            own.symlink_to(shared)
        elif given["version"] is None and _state(own) == given["state"]:  # An output must not change with a later job.
            with file_stream.staging_path(own) as draft:
                Path(shutil.copy2(own, draft)).replace(own)
    return damaged


def _lay_out(home: WorkerFolder, job: JobFolder, results: Results, paths: list[Path]) -> dict[str, os.stat_result]:
    """Creates the job's folders and links, and returns the files that need copies. Caches are shared."""
    caches, root, found = results.caches(home.files), home.files.resolve(), {}
    while paths:
        path = paths.pop()
        name = str(path.relative_to(home.files))
        if path.name == "__pycache__" or path.name.startswith((file_stream.PARTIAL, ".rescue-")):
            continue
        with contextlib.suppress(FileNotFoundError):  # A call may have removed it meanwhile.
            about = path.lstat()
            if stat.S_ISLNK(about.st_mode):
                target = path.resolve()
                inside = root in target.parents and not results.is_job_folder(target.relative_to(root).parts[0])
                (job.work / name).symlink_to(job.work / target.relative_to(root) if inside else target)
            elif stat.S_ISREG(about.st_mode):
                found[name] = about
            elif stat.S_ISDIR(about.st_mode) and path not in caches:
                (job.work / name).mkdir()
                paths += path.iterdir()
            else:
                (job.work / name).symlink_to(path)
    return found


def _without_room(home: WorkerFolder, results: Results, sizes: dict[str, int]) -> set[str]:
    """Chooses the largest files to hard-link until the rest fit. A file without another copy is never chosen."""
    excess, linked = sum(sizes.values()) - shutil.disk_usage(home.files).free * _SHARE_OF_ROOM, set()
    for name in sorted(sizes, key=lambda name: -sizes[name]):
        if excess > 0 and results.has_copy(home.files / name):
            excess -= sizes[name]
            linked.add(name)
    return linked


def _version(name: str, about: os.stat_result) -> str:
    return hashlib.sha256(repr((name, about.st_ino, about.st_size, about.st_ctime_ns)).encode()).hexdigest()[:32]


def _state(path: Path) -> list[int] | None:
    if path.is_symlink() or not path.is_file():
        return None
    return [path.stat().st_ino, path.stat().st_mode, *stamp_of(path)]


def _was_written_into(shared: Path, before: list[int]) -> bool:
    """A file that `put` has replaced meanwhile has another inode."""
    now = _state(shared)
    return now is not None and now[0] == before[0] and now[2:] != before[2:]


def _hand_over(shared: Path, own: Path) -> None:
    if os.path.lexists(own):
        shared.unlink()
    else:
        own.parent.mkdir(parents=True, exist_ok=True)
        shared.rename(own)


def _refuse_after_damage(home: WorkerFolder) -> None:
    for earlier in home.jobs():
        if missing := [name for name in earlier.state().get("damaged", ()) if not (home.files / name).exists()]:
            raise OSError(
                f"Job {earlier.number} changed {first_few(missing)}, and the disk had no room to keep the original. "
                "Send it again with cluster.put, or use workers with a larger disk."
            )
