"""Validates the arguments of `submit` before anything is sent, and turns them into what the workers need."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from dlnb.core.errors import BadType, BadValue, Missing, NotInstalled
from dlnb.workers.calls import local_modules, payload
from dlnb.workers.calls.payload import Payload
from dlnb.workers.protocol import file_stream
from dlnb.workers.protocol.file_stream import is_s3
from dlnb.workers.transport.transfers import path_argument

_ENTRIES = ("__main__.py", "main.py", "train.py")
_LEFT_OUT = (".git", ".hg", ".ipynb_checkpoints", "__pycache__", "node_modules")


@dataclass
class Work:
    title: str
    payload: Payload
    script: list[str] = field(default_factory=list)  # The script and its arguments. Empty for a function.
    files: list[file_stream.Entry] = field(default_factory=list)  # For the job's working folder.
    requirements: Path | None = None  # A project folder's own requirements.txt.


def work_of(given: Any, args: Sequence[Any], scratch: Path) -> Work:
    empty = file_stream.list_entries(scratch)
    if callable(given):
        return Work(getattr(given, "__name__", type(given).__name__), payload.pack(given, args, scratch))
    if not isinstance(given, str | os.PathLike):
        raise BadType(f"submit takes a function, a script or a folder; got a {type(given).__name__}. Pass f, not f().")
    path = Path(given).expanduser()
    for each in args:
        if not isinstance(each, str | int | float | os.PathLike):
            raise BadType(f"A script's arguments are strings, numbers and paths; got a {type(each).__name__}.")
    words = [str(each) for each in args]
    if path.is_dir():
        return _project(path, words, empty)
    if not path.exists():
        hint = " Give its arguments apart: submit('train.py', '--lr', 0.1)." if " " in str(given) else ""
        raise Missing(f"There is no script or folder {given}.{hint}")
    if path.suffix not in (".py", ".sh"):
        raise BadValue(f"A script ends in .py or .sh; got {path.name}.")
    modules = local_modules.local_modules(local_modules.imported_by_text(path.read_bytes()), path.resolve().parent)
    return Work(path.name, Payload(empty, modules), [path.name, *words], file_stream.list_entries(path, path.name))


def _project(folder: Path, words: list[str], empty: list[file_stream.Entry]) -> Work:
    if not (words and words[0].endswith((".py", ".sh"))):
        found = [name for name in _ENTRIES if (folder / name).is_file()]
        if not found:
            raise Missing(f"{folder} has none of {', '.join(_ENTRIES)}. Name its script: submit(folder, 'run.py').")
        words = [found[0], *words]
    ignored = _ignored(folder)

    def skip(path: Path) -> bool:
        environment = (path / "pyvenv.cfg").exists() or (path / "conda-meta").exists()
        return path.name in _LEFT_OUT or path in ignored or environment

    files = file_stream.list_entries(folder, skip=skip)
    if str(PurePosixPath(words[0])) not in {entry.name for entry in files}:
        raise Missing(f"{folder} has no {words[0]}, or git ignores it.")
    listed = folder / "requirements.txt"
    title = f"{folder.resolve().name}/{words[0]}"
    return Work(title, Payload(empty), words, files, listed if listed.exists() else None)


def _ignored(folder: Path) -> set[Path]:
    """The paths that git ignores. Outside a repository, or in an ignored folder, its own .gitignore counts."""
    command = ["ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory"]

    def ask(*where: str) -> set[Path] | None:
        done = subprocess.run(["git", *where, *command], cwd=folder, capture_output=True)
        found = {folder / os.fsdecode(name) for name in done.stdout.split(b"\0") if name}
        return None if done.returncode or folder in found else found

    if not shutil.which("git"):
        if (folder / ".gitignore").exists():
            raise NotInstalled(f"{folder} has a .gitignore, and git is needed to read it. Install git.")
        return set()
    if (found := ask()) is not None:
        return found
    with tempfile.TemporaryDirectory(prefix="dlnb-") as empty:
        subprocess.run(["git", "init", "--quiet", "--bare", empty], capture_output=True)
        return ask("--git-dir", empty, "--work-tree", ".") or set()


def places(given: Any, what: str) -> dict[str, str]:
    """Maps each input's or output's name in the job's folder to an s3:// URL or an absolute local path."""
    pairs = []
    for each in [] if given is None else given if isinstance(given, list | tuple | set) else [given]:
        named = each if isinstance(each, Mapping) else {_name_of(path_argument(each, what)) or ".": each}
        pairs += [(path_argument(name, what), path_argument(place, what)) for name, place in named.items()]
    found: dict[str, str] = {}
    for name, place in pairs:
        inner = PurePosixPath(name)
        if "://" in name or inner.is_absolute() or ".." in inner.parts or not inner.parts:
            example = "{'data': 's3://bucket/data'}"
            raise BadValue(f"`{what}`: {name!r} is not a path within the job's folder. Name it, as in {example}.")
        if "://" in place and (not place.startswith("s3://") or not place[5:].strip("/")):
            raise BadValue(f"`{what}` takes local paths and s3://bucket/key; got {place!r}.")
        if clashes := [each for each in found if inner.is_relative_to(each) or Path(each).is_relative_to(inner)]:
            raise BadValue(f"`{what}`: {clashes[0]} and {inner} overlap in the job's folder. Name them in a dict.")
        found[str(inner)] = place.rstrip("/") if is_s3(place) else str(Path(place).expanduser().absolute())
    return found


def _name_of(place: str) -> str:
    """The default name in the job's folder. A relative path is kept, so that the user's code runs unchanged."""
    path = PurePosixPath(place)
    return path.name if is_s3(place) or path.is_absolute() or {"..", "~"} & set(path.parts) else str(path)


def check_writable(place: str) -> None:
    """Raises now if the output could not be written, rather than after hours of training."""
    nearest = next(path for path in Path(place).parents if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise BadValue(f"`outputs`: {place} could not be written, since {nearest} is not a writable folder.")
