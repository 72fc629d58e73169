"""Writes files atomically, so that a crash leaves no half file, and reads and writes versioned JSON documents."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dlnb.core.errors import BadValue


def flush(path: Path) -> None:
    """Force a file, or a folder's list of names, onto the disk."""
    folder = path.is_dir()
    try:
        descriptor = os.open(path, os.O_RDONLY if folder else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError:
        if not folder:  # Windows and some network file systems can't flush a folder.
            raise


def write_document(path: Path, kind: str, version: int, body: dict[str, Any]) -> None:
    replace(path, document(kind, version, body))


def document(kind: str, version: int, body: dict[str, Any]) -> bytes:
    return json.dumps({"format": kind, "version": version, **body}, allow_nan=False).encode()


def replace(path: Path, content: bytes, durable: bool = True) -> None:
    """Writes the file atomically. If `durable`, the content also survives a loss of power."""
    with replacing(path, durable) as draft:
        draft.write_bytes(content)


@contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[Path]:
    """Like `replace`, for a caller that writes the file that this yields."""
    draft = path.with_name(path.name + ".partial")
    try:
        yield draft
        if durable:
            flush(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    if durable:
        flush(path.parent)


def write_private(path: Path, content: bytes) -> None:
    """Like `replace`, for a file that only its owner may ever read, and that several processes may write at once."""
    descriptor, name = tempfile.mkstemp(prefix=f".{path.name}.", dir=path.parent)
    try:
        with os.fdopen(descriptor, "wb") as draft:
            draft.write(content)
            draft.flush()
            os.fsync(descriptor)
        Path(name).replace(path)
    finally:
        Path(name).unlink(missing_ok=True)


def read_document(path: Path, kind: str, newest: int) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise BadValue(f"{path} is damaged ({error}). Restore it from a copy.") from None
    return check_version(path, content, kind, newest)


def check_version(path: Path, document: Any, kind: str, newest: int) -> dict[str, Any]:
    if not isinstance(document, dict) or document.get("format") != kind:
        raise BadValue(f"{path} is not a {kind}. Check the path.")
    version = document.get("version")
    if not isinstance(version, int) or version < 1:
        raise BadValue(f"{path} is damaged: its version is {version!r}. Restore it from a copy.")
    if version > newest:
        raise BadValue(f"{path} has format version {version}, and this dlnb reads up to {newest}. Upgrade dlnb.")
    return document
