"""Sends a file or a folder over a connection in pieces, and puts it in place only once it is complete."""

import contextlib
import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, NamedTuple, Protocol

from dlnb.core.errors import BadValue, Busy, Missing
from dlnb.core.files import flush

_PIECE = 1 << 18
PARTIAL = ".dlnb-partial"  # The prefix of a temporary folder in which files are still arriving.
Progress = Callable[[int], None]  # Called with the number of bytes transferred since the last call.


class Channel(Protocol):
    def send(self, message: dict[str, Any], body: bytes = b"") -> None: ...

    def receive(self) -> tuple[dict[str, Any], bytearray]: ...


class Entry(NamedTuple):
    name: str  # The path relative to what is being sent. "." is that file or folder itself.
    path: Path
    size: int | None  # None for a folder.


def list_entries(path: Path, name: str = ".", skip: Callable[[Path], bool] = lambda path: False) -> list[Entry]:
    """Lists the files and folders to send. Links are followed, since the other side lacks their targets."""

    def walk(path: Path, name: PurePosixPath, above: tuple[Path, ...]) -> Iterator[Entry]:
        try:
            about = path.stat()
        except FileNotFoundError:
            if above and not path.is_symlink():
                return
            raise Missing(f"{path} is a broken link." if path.is_symlink() else f"There is no {path}.") from None
        if stat.S_ISREG(about.st_mode):
            yield Entry(str(name), path, about.st_size)
        elif stat.S_ISDIR(about.st_mode) and (real := path.resolve()) not in above:
            yield Entry(str(name), path, None)
            for inner in sorted(path.iterdir()):
                if not skip(inner):
                    yield from walk(inner, name / inner.name, (*above, real))
        elif not above:
            raise BadValue(f"{path} is neither a file nor a folder.")

    return list(walk(path, PurePosixPath(name), ()))


def is_broken(path: Path) -> bool:
    """For `skip`: a link to a checkpoint that was rotated away must not stop the transfer of other files."""
    return not path.exists()


def size_of(entries: Sequence[Entry]) -> int:
    return sum(entry.size or 0 for entry in entries)


def send(channel: Channel, entries: Sequence[Entry], progress: Progress = lambda count: None) -> None:
    for entry in entries:
        if entry.size is None:
            channel.send({"folder": entry.name})
        elif not any(_send_file(channel, entry, progress) for _ in range(3)):
            raise Busy(f"{entry.path} keeps changing while it is read. Try again when its writer has finished.")
    channel.send({"end": True})


def _send_file(channel: Channel, entry: Entry, progress: Progress) -> bool:
    """Returns False if the file changed while it was read, since the copy may then mix old and new bytes."""
    with entry.path.open("rb", buffering=0) as file:
        before = os.fstat(file.fileno())
        channel.send({"file": entry.name})
        while piece := file.read(min(_PIECE, max(0, before.st_size - file.tell()))):
            channel.send({}, piece)
            progress(len(piece))
        after = os.fstat(file.fileno())
        channel.send({"mode": before.st_mode & 0o777, "time": before.st_mtime})
        if (before.st_size, before.st_mtime_ns) == (after.st_size, after.st_mtime_ns):
            return True
        progress(-file.tell())
        return False


def receive(channel: Channel, target: Path) -> None:
    """Receives into one of dlnb's own folders, replacing files. Results go through `no_overwrite` instead."""
    with staging_path(target) as draft:
        unpack(channel, draft)
        for source, place in moves(draft, target.resolve()):
            source.replace(place)


@contextlib.contextmanager
def staging_path(target: Path) -> Iterator[Path]:
    """Yields a temporary path on the target's file system, even if the target is a mount point."""
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    stage = Path(tempfile.mkdtemp(prefix=f"{PARTIAL}-", dir=target if target.is_dir() else target.parent))
    try:
        yield stage / "whole"
    finally:
        shutil.rmtree(stage, ignore_errors=True)


def unpack(channel: Channel, root: Path, progress: Progress = lambda count: None, durable: bool = False) -> None:
    file: BinaryIO
    with contextlib.ExitStack() as opened:
        while "end" not in (received := channel.receive())[0]:
            message, body = received
            if "folder" in message:
                _inside(root, message["folder"]).mkdir(parents=True, exist_ok=True)
            elif "file" in message:
                path = _inside(root, message["file"])
                path.parent.mkdir(parents=True, exist_ok=True)
                path.unlink(missing_ok=True)
                file = opened.enter_context(path.open("wb"))
            elif "mode" in message:
                opened.close()
                if durable:
                    flush(path)
                with contextlib.suppress(OSError):  # Some file systems store neither times nor modes.
                    os.utime(path, (message["time"],) * 2)
                    path.chmod(message["mode"] & 0o777)
            else:
                file.write(body)
                progress(len(body))


def _inside(root: Path, name: str) -> Path:
    if name.startswith("/") or ".." in PurePosixPath(name).parts:
        raise BadValue(f"{name!r} would land outside the folder that it belongs to.")
    return root / name


def moves(source: Path, target: Path) -> list[tuple[Path, Path]]:
    """Lists the renames that merge `source` into `target`. A clash raises here, before any file has moved."""
    if target.exists() and source.is_dir() != target.is_dir():
        there, coming = ("folder", "file") if target.is_dir() else ("file", "folder")
        raise BadValue(f"{target} is a {there}, so a {coming} can't replace it. Move it, or choose another name.")
    if target.is_dir():
        return [move for inner in source.iterdir() for move in moves(inner, target / inner.name)]
    return [(source, target)]


def for_worker(name: str, index: int) -> str:
    """The name for a worker's copy of a file: model.pt for worker 0, model.worker1.pt for worker 1."""
    if not index:
        return name
    head, slash, last = name.rstrip("/").rpartition("/")
    suffix = PurePosixPath(last).suffix
    return f"{head}{slash}{last.removesuffix(suffix)}.worker{index}{suffix}"


def read_piece(path: Path, offset: int, most: int) -> tuple[bytes, int]:
    """Returns up to `most` bytes of a log, and where they end. A negative `offset` counts from the end of the file."""
    if not path.exists():
        return b"", 0
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size + offset) if offset < 0 else offset)
        return file.read(most), file.tell()


def is_s3(place: str) -> bool:
    return place.startswith("s3://")
