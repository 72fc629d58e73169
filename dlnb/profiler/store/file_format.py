"""Reads and writes a recording's file. It has one record on each line, so a file that was cut off is still readable."""

import contextlib
import json
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO

from dlnb.core import files
from dlnb.core.errors import BadValue, Missing
from dlnb.profiler.store import records
from dlnb.profiler.store.history import History
from dlnb.profiler.store.records import PHASES, End, Facts, Loop, Mark, Record, Sample, Steps

FORMAT, VERSION = "dlnb recording", 2
_COMPACT = 2**23  # Bytes. A stream that has grown by this much is rewritten, with its older records merged.


class Stream:
    """Appends each record to the file at once, so that a killed process loses none."""

    def __init__(self, path: Path) -> None:
        self._path, self._history, self._added = path, History(), 0
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        self._file = self._rewrite()

    def add(self, new: list[Record]) -> None:
        for record in new:
            self._history.add(record)
        self._added += self._file.write(_lines(new))
        self._file.flush()
        if self._added > _COMPACT:
            self._file.close()
            self._file, self._added = self._rewrite(), 0

    def _rewrite(self) -> BinaryIO:
        files.replace(self._path, _serialize(self._history), durable=False)
        return self._path.open("ab")


def write(path: Path, history: History) -> None:
    files.replace(path, _serialize(history))


def read(path: Path) -> History:
    try:
        file = path.open("rb")
    except (FileNotFoundError, IsADirectoryError):
        raise Missing(f"There is no file {path}. Check the path.") from None
    history = History()
    with file:
        try:
            header = json.loads(file.readline(1000))
        except ValueError:
            header = None
        files.check_version(path, header, FORMAT, VERSION)
        for number, line in enumerate(file, 2):
            try:
                if line.strip():
                    history.add(_checked(records.decode(json.loads(line))))
            except (ValueError, TypeError, LookupError, AttributeError):
                if any(later.strip(b"\0 \r\n") for later in file):
                    raise BadValue(f"{path} is damaged in line {number}. Remove that line to read the rest.") from None
    if history.status == "running":
        history.add(End(history.end, "cut off"))
    return history


def read_origin(path: Path) -> dict[str, Any]:
    """Reads only the file's first facts, which say who made the recording."""
    found: dict[str, Any] = {}
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError), path.open("rb") as file:
        file.readline()
        while "pid" not in found:
            found |= json.loads(file.readline())["values"]
    return found


def has_ended(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - 200))
        return b'\n{"type":"end"' in file.read()


def _serialize(history: History) -> bytes:
    return json.dumps({"format": FORMAT, "version": VERSION}).encode() + b"\n" + _lines(history.records())


def _lines(new: Iterable[Record]) -> bytes:
    return "".join(json.dumps(records.encode(record), separators=(",", ":")) + "\n" for record in new).encode()


def _checked(record: Record) -> Record:
    if isinstance(record, Sample):
        numbers = [*record[:2], *record.values.values(), *(end for name in record.values for end in record.range(name))]
    elif isinstance(record, Steps):
        numbers = [*record[:3], *(record.phases[number] for number in range(len(PHASES))), *record[4:]]
    elif isinstance(record, Loop):
        numbers = [record.start, record.end, len(record.values.keys())]
    else:
        numbers = [] if isinstance(record, Facts) else [record.time]
    if not all(map(math.isfinite, numbers)) or (isinstance(record, Mark | End) and not isinstance(record[1], str)):
        raise ValueError
    return record
