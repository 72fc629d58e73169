"""Decides where received files go, so that nothing replaces or deletes the only copy of a file.

Every fetch, and `put`, first receives its files under a temporary name. This module then moves them, and returns the
path that it chose, so that the caller can tell the user.
"""

import filecmp
import itertools
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path, PurePosixPath

from dlnb.core.files import flush
from dlnb.workers.protocol import file_stream

Stamp = list[int]  # A file's size, and the nanosecond of its last change.
Stamps = Mapping[str, list[Stamp]]  # For each file's name, the versions that may be replaced.
_CLUTTER = (".DS_Store", ".ipynb_checkpoints", "__pycache__")  # Merely opening a folder can create these.


def stamp_of(path: Path) -> Stamp:
    about = path.stat()
    return [about.st_size, about.st_mtime_ns]


def files_in(path: Path) -> dict[str, Path]:
    """Maps each file's path relative to `path` to its full path. If `path` is a file, its name is "."."""

    def skip(inner: Path) -> bool:
        return inner.name.startswith(file_stream.PARTIAL) or file_stream.is_broken(inner)

    entries = file_stream.list_entries(path, skip=skip) if path.exists() else []
    return {entry.name: entry.path for entry in entries if entry.size is not None}


def numbered(path: Path) -> Iterator[Path]:
    """model.pt, model.2.pt, model.3.pt and so on."""
    yield path
    for number in itertools.count(2):
        yield tagged(path, str(number))


def tagged(path: Path, tag: str) -> Path:
    suffix = path.suffix if path.suffix[1:].isalnum() and not path.suffix[1:].isdigit() else ""
    return path.with_name(f"{path.name.removesuffix(suffix)}.{tag}{suffix}")


def unused(path: Path) -> Path:
    return next(each for each in numbered(path) if not (each.exists() or each.is_symlink()))


def place(new: Path, places: Iterable[Path], may_grow: bool = False) -> Path:
    """Moves `new` to the first of `places` where it `fits`, and returns that path."""
    chosen = next(each for each in places if fits(new, each, may_grow))
    there, target = files_in(chosen), chosen.resolve()
    if not target.exists():
        _move(new, target)
        return chosen
    for name, file in files_in(new).items():
        if name not in there or file.stat().st_size > there[name].stat().st_size:
            _move(file, target / name)
    return chosen


def fits(new: Path, target: Path, may_grow: bool = False) -> bool:
    """Whether `target` can take `new` without losing anything, and without becoming a mix of two results.

    That holds if `target` doesn't exist, already contains all of `new`, or contains only a part of `new`. With
    `may_grow`, a log to which `new` has only added lines counts as such a part.
    """
    if not target.exists():
        return True
    coming, there = files_in(new), files_in(target)
    if new.is_dir() != target.is_dir() or any((target / name).is_dir() for name in coming):
        return False
    differing = [name for name in coming.keys() & there.keys() if not _same(coming[name], there[name])]
    if not differing and coming.keys() <= there.keys():
        return True
    others = [name for name in there.keys() - coming.keys() if not set(PurePosixPath(name).parts) & set(_CLUTTER)]
    return not others and all(may_grow and _continues(coming[name], there[name]) for name in differing)


def is_unchanged(target: Path, name: str, earlier: Stamps) -> bool:
    return (target / name).is_file() and stamp_of(target / name) in earlier.get(name, ())


def can_update(new: Path, target: Path, earlier: Stamps) -> bool:
    """Whether all that `new` would replace in `target` is the `earlier` version of the same result."""
    return (not target.exists() or new.is_dir() == target.is_dir()) and all(
        not (target / name).exists() or is_unchanged(target, name, earlier) or _same(file, target / name)
        for name, file in files_in(new).items()
    )


def update(new: Path, target: Path, earlier: Stamps, staying: Iterable[str] = (), last: str = "") -> None:
    """Replaces the `earlier` version of a result. The caller has checked `can_update`.

    The file named `last` moves after the others, and old files are removed only then. So a checkpoint whose manifest is
    `last` is readable at every moment. `staying` names files of the new version that `target` already has.
    """
    coming, target = files_in(new), target.resolve()
    for name in sorted(coming, key=lambda name: name == last):
        _move(coming[name], target / name)
    for name in earlier.keys() - coming.keys() - set(staying):
        if is_unchanged(target, name, earlier):
            (target / name).unlink()


def put_safely(new: Path, target: Path, has_copy: Callable[[Path], bool], with_neighbours: bool) -> Path | None:
    """Moves `new` to exactly `target`, as `put` must. A folder is merged into an existing folder.

    A file in the way that has no other copy is moved aside first, and its new location is returned. With
    `with_neighbours`, its folder's other files without a copy move along, so that a checkpoint stays complete.
    """
    target = target.resolve()
    file_stream.moves(new, target)  # Raises for a file in a folder's place, before anything has moved.
    in_the_way = {
        name
        for name, file in files_in(new).items()
        if (target / name).exists() and not has_copy(target / name) and not _same(file, target / name)
    }
    aside = unused(tagged(target, "replaced")) if in_the_way else None
    if aside:
        folders = {PurePosixPath(name).parent for name in in_the_way} if with_neighbours else set()
        for name, file in files_in(target).items():
            if name in in_the_way or (folders.intersection(PurePosixPath(name).parents) and not has_copy(file)):
                _move(file, aside / name)
    for source, destination in file_stream.moves(new, target):
        source.replace(destination)
    return aside


def _same(one: Path, other: Path) -> bool:
    return other.is_file() and filecmp.cmp(one, other, shallow=False)


def _continues(longer: Path, shorter: Path) -> bool:
    """Whether `longer` begins with all the lines of `shorter`."""
    ending = b""
    with longer.open("rb") as whole, shorter.open("rb") as start:
        while piece := start.read(1 << 20):
            if whole.read(len(piece)) != piece:
                return False
            ending = piece[-1:]
    return ending == b"\n"


def _move(source: Path, target: Path) -> None:
    """Moves a file or a folder atomically, even to another file system."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.stat().st_dev == target.parent.stat().st_dev:
        source.replace(target)
    else:
        with file_stream.staging_path(target) as draft:
            shutil.move(source, draft)
            for file in files_in(draft).values():
                flush(file)
            draft.replace(target)
    flush(target.parent)
