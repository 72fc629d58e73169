"""Writes and reads a detached run's events, as lines of JSON. docs/checkpoints.md describes the format."""

import dataclasses
import json
import time
from pathlib import Path
from typing import Any, NamedTuple

from dlnb.core import events, files
from dlnb.core.errors import BadValue
from dlnb.pipeline.plans.plan import Plan

NAME = "run.jsonl"
_KIND, _VERSION = "dlnb journal", 2  # Version 2 added `best` to Ended, and renamed Plan's `seats` to `ranks`.


class Raised(NamedTuple):
    """The class of the error with which the run ends."""

    kind: str


_PARTS = (
    "Started StageSummary Forecast Span Restored Stepped Validated Confusion Timed Weighed Saved Noted Used Use Ended"
)
_KINDS: dict[str, Any] = {name: getattr(events, name) for name in _PARTS.split()} | {"Plan": Plan, "Raised": Raised}


class Writer:
    def __init__(self, path: Path) -> None:
        self._file = path.open("wb", buffering=0)
        self._file.write(files.document(_KIND, _VERSION, {}) + b"\n")
        self._began, self._due = time.monotonic(), dict[type, float]()

    def write(self, entry: Any) -> None:
        if isinstance(entry, events.Timed | events.Used):  # These are large, so thin them out as the run ages.
            age = time.monotonic() - self._began
            if age < self._due.get(type(entry), 0):
                return
            self._due[type(entry)] = age * 1.01
        self._file.write(json.dumps(_encoded(entry), separators=(",", ":")).encode() + b"\n")


class Reader:
    def __init__(self, title: str) -> None:
        self.offset = 0
        self._title, self._rest, self._opened = title, b"", False

    def feed(self, content: bytes) -> list[Any]:
        """Takes the next bytes of the file, and returns the entries that they complete."""
        self.offset += len(content)
        *lines, self._rest = (self._rest + content).split(b"\n")
        try:
            found = [json.loads(line) for line in lines]
        except ValueError as error:
            raise BadValue(f"{self._title} is damaged ({error}). The checkpoint doesn't depend on it.") from None
        if found and not self._opened:
            self._opened = bool(files.check_version(Path(self._title), found.pop(0), _KIND, _VERSION))
        return list(map(_decoded, found))


def _encoded(thing: Any) -> Any:
    if _KINDS.get(type(thing).__name__) is type(thing):
        names = getattr(thing, "_fields", None) or [field.name for field in dataclasses.fields(thing)]
        return {"is": type(thing).__name__} | {name: _encoded(getattr(thing, name)) for name in names}
    if isinstance(thing, dict):
        return {"pairs": _encoded(list(thing.items()))}
    return list(map(_encoded, thing)) if isinstance(thing, list | tuple) else thing


def _decoded(thing: Any) -> Any:
    if isinstance(thing, dict):
        fields = {"ranks" if name == "seats" else name: _decoded(value) for name, value in thing.items()}
        return _KINDS[fields.pop("is")](**fields) if "is" in fields else dict(fields["pairs"])
    return tuple(map(_decoded, thing)) if isinstance(thing, list) else thing
