"""Finds and prunes the files to which recordings are streamed, so that they outlive their kernel."""

import contextlib
import os
import time
from pathlib import Path

from dlnb.core.errors import Missing
from dlnb.core.home import state_folder
from dlnb.profiler.store import file_format, origin
from dlnb.profiler.store.origin import Origin

_KEPT = 30


def new_path() -> Path:
    return state_folder() / "recordings" / f"{time.time_ns()}-{os.getpid()}.dperf"


def last(ours: Origin) -> Path:
    """The newest recording that is no longer being written, preferably one that was made in this working folder."""
    found = _all_closed()
    return next((path for path in found if found[path].get("folder") == ours["folder"]), next(iter(found)))


def last_of_notebook(ours: Origin) -> Path:
    """This notebook's newest recording that is no longer being written."""
    found = _all_closed()
    for belongs in (origin.is_own, origin.may_be_own):
        if path := next((path for path in found if belongs(found[path], ours)), None):
            return path
    path = last(ours)
    raise Missing(
        f"This notebook has no recording yet. The latest recording was made by {origin.in_words(found.get(path, {}))}. "
        f"To open it, run dlnb.profiler.load({str(path)!r})."
    )


def prune(folder: Path) -> None:
    """Deletes old recordings. Each notebook's newest is spared, since it may show why that kernel crashed."""
    found = _closed(folder)
    newest: dict[str, Path] = {}
    for path, facts in found.items():
        if owner := facts.get("notebook") or facts.get("kernel") or facts.get("folder"):
            newest.setdefault(owner, path)
    for path in found.keys() - list(found)[:_KEPT] - set(list(newest.values())[:_KEPT]):
        path.unlink(missing_ok=True)


def _all_closed() -> dict[Path, Origin]:
    folder = state_folder() / "recordings"
    if not (found := _closed(folder)):
        raise Missing(f"There is no recording in {folder} yet. Make one with %%dperf or %dperf on.")
    return found


def _closed(folder: Path) -> dict[Path, Origin]:
    """The recordings that are no longer being written, newest first."""
    found = []
    for path in folder.glob("[0-9]*-[0-9]*.dperf"):
        with contextlib.suppress(OSError):  # Another kernel may be pruning.
            facts = file_format.read_origin(path)
            if file_format.has_ended(path) or not origin.is_alive(facts):
                found.append((path.stat().st_mtime_ns, path, facts))
    return {path: facts for _, path, facts in sorted(found, reverse=True)}
