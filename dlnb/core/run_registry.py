"""A folder in which kernels list their runs and outputs for the Jupyter server. A busy kernel answers no message."""

import contextlib
import os
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from dlnb.core import files

FOLDER = "DLNB_ROSTER"  # The server sets this variable, and its kernels inherit it.
_KIND, _VERSION = "dlnb roster entry", 1
_OUTPUT_KIND, _OUTPUT_VERSION = "dlnb roster output", 1


@dataclass
class Entry:
    kernel: str  # The name of its connection file.
    stop: str  # How to stop it: "interrupt" the kernel, "ask" through a file, or "" if it can't be stopped.
    pid: int
    id: str
    cell: int | None = None
    title: str = ""
    done: int = 0
    total: int | None = None
    words: str = ""
    ended: str = ""  # Its status, once it has ended.


@dataclass(frozen=True)
class Origin:
    """The execution of a cell that showed a view."""

    kernel: str
    pid: int
    request: str  # The id of the execute request.
    cell: str  # The cell's id in the notebook.
    code: str
    number: int
    began: float  # When the view appeared.


class RunRegistry:
    """No method raises a file error, since the server may have exited and removed the folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def post(self, entry: Entry) -> None:
        with contextlib.suppress(OSError):
            files.replace(self._path(entry, "json"), files.document(_KIND, _VERSION, {"entry": asdict(entry)}), False)

    def entries(self) -> list[Entry]:
        found = []
        for path in self.folder.glob("*.json"):
            with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
                found.append(Entry(**files.read_document(path, _KIND, _VERSION)["entry"]))
        return sorted(found, key=lambda entry: (entry.cell or 0, entry.title, entry.id))

    def ask_to_stop(self, entry: Entry) -> None:
        with contextlib.suppress(OSError):
            self._path(entry, "stop").touch()

    def take_request(self, entry: Entry) -> bool:
        """Whether the run was asked to stop since the last call."""
        try:
            self._path(entry, "stop").unlink()
        except OSError:
            return False
        return True

    def remove(self, entry: Entry) -> None:
        for suffix in ("json", "stop"):
            with contextlib.suppress(OSError):
                self._path(entry, suffix).unlink()

    def post_output(self, name: str, origin: Origin, data: dict[str, Any], metadata: dict[str, Any]) -> None:
        body = {"origin": asdict(origin), "written": time.time(), "data": data, "metadata": metadata}
        with contextlib.suppress(OSError):
            files.replace(self._output_path(name, origin), files.document(_OUTPUT_KIND, _OUTPUT_VERSION, body), False)

    def remove_output(self, name: str, origin: Origin) -> None:
        with contextlib.suppress(OSError):
            self._output_path(name, origin).unlink()

    def outputs(self, kernel: str, is_alive: Callable[[int], bool]) -> list[dict[str, Any]]:
        """The outputs of one kernel's views, oldest first. Also removes the outputs of processes that have ended."""
        found = []
        for path in self.folder.glob("*.output"):
            with contextlib.suppress(OSError, ValueError, KeyError):
                if not is_alive(int(path.name.partition("-")[0])):
                    path.unlink()
                elif (post := files.read_document(path, _OUTPUT_KIND, _OUTPUT_VERSION))["origin"]["kernel"] == kernel:
                    found.append(post)
        return sorted(found, key=lambda post: (post["origin"]["began"], post["metadata"]["dlnb"]["id"]))

    def _output_path(self, name: str, origin: Origin) -> Path:
        return self.folder / f"{origin.pid}-{name}.output"

    def _path(self, entry: Entry, suffix: str) -> Path:
        return self.folder / f"{entry.id}.{suffix}"


def inherited() -> RunRegistry | None:
    folder = os.environ.get(FOLDER)
    return RunRegistry(Path(folder)) if folder and Path(folder).is_dir() else None
