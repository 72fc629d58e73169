"""The files that tell an EC2 instance's guard, aws/guard.sh, when it may shut the machine down.

A worker's set-up runs this file under whatever Python the machine has, so it must work on Python 3.8.
"""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path

GUARD_FOLDER = "/var/lib/dlnb"


class Limits:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @classmethod
    def of_instance(cls) -> Limits:
        return cls(Path(os.environ.get("DLNB_GUARD", GUARD_FOLDER)))

    def mark_busy(self) -> None:
        with contextlib.suppress(OSError):
            (self.folder / "busy").touch()

    def hold(self, job: int | str) -> None:
        """Sets a hold: a mark that this machine has the only copy of a job's results, or of other files."""
        (self.folder / "holds").mkdir(parents=True, exist_ok=True)
        (self.folder / "holds" / str(job)).touch()

    def release(self, job: int | str) -> None:
        self.mark_busy()
        (self.folder / "holds" / str(job)).unlink(missing_ok=True)

    def holds(self) -> list[int | str]:
        names = [path.name for path in self.folder.glob("holds/*")]
        return [*sorted(int(name) for name in names if name.isdigit()), *(name for name in names if not name.isdigit())]

    def is_fetch_only(self) -> bool:
        """Whether the machine had stopped, and was started again so that its results can be fetched."""
        return (self.folder / "fetch-until").exists()

    def get(self, name: str) -> int | None:
        """Reads a limit, such as `deadline` in seconds since 1970, or `idle` in seconds."""
        try:
            return int((self.folder / name).read_text())
        except (OSError, ValueError):
            return None

    def set(self, name: str, seconds: float) -> None:
        draft = self.folder / f".{name}.{os.getpid()}"
        draft.write_text(f"{seconds:.0f}\n")
        draft.replace(self.folder / name)

    def age(self, name: str) -> float | None:
        """Seconds since the machine was `busy`, or since its guard was `alive`."""
        try:
            return max(0.0, time.time() - (self.folder / name).stat().st_mtime)
        except OSError:
            return None
