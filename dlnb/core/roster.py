"""Work in progress, as kernels tell it to their Jupyter server. It goes by files, since a busy kernel hears nothing."""

import contextlib
import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path

from dlnb.core import files

FOLDER = "DLNB_ROSTER"  # The server sets this variable, and its kernels inherit it.
_KIND, _VERSION = "dlnb roster entry", 1


@dataclass
class Entry:
    kernel: str  # The name of its connection file.
    stop: str  # How: "interrupt", "ask", or "" if it can't be stopped.
    pid: int
    id: str
    cell: int | None = None
    title: str = ""
    done: int = 0
    total: int | None = None
    words: str = ""


class Roster:
    """Nothing here raises for a file: the server may have gone, and its folder with it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def post(self, entry: Entry) -> None:
        with contextlib.suppress(OSError):
            files.replace(self._path(entry, "json"), files.document(_KIND, _VERSION, {"entry": asdict(entry)}), False)

    def entries(self) -> list[Entry]:
        found = []
        for path in self.folder.glob("*.json"):
            with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
                found.append(
                    Entry(**files.check_version(path, json.loads(path.read_bytes()), _KIND, _VERSION)["entry"])
                )
        return sorted(found, key=lambda entry: (entry.cell or 0, entry.title, entry.id))

    def ask_to_stop(self, entry: Entry) -> None:
        with contextlib.suppress(OSError):
            self._path(entry, "stop").touch()

    def take_request(self, entry: Entry) -> bool:
        """Whether it was asked to stop since the last call."""
        try:
            self._path(entry, "stop").unlink()
        except OSError:
            return False
        return True

    def remove(self, entry: Entry) -> None:
        for suffix in ("json", "stop"):
            with contextlib.suppress(OSError):
                self._path(entry, suffix).unlink()

    def _path(self, entry: Entry, suffix: str) -> Path:
        return self.folder / f"{entry.id}.{suffix}"


def inherited() -> Roster | None:
    folder = os.environ.get(FOLDER)
    return Roster(Path(folder)) if folder and Path(folder).is_dir() else None
