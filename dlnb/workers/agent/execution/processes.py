"""Starts the worker's processes, and ends whole trees of them."""

import contextlib
import ctypes
import os
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

import psutil

MARK = "DLNB_WORK"
CODE = str(Path(__file__).parents[4])  # The folder that holds this copy of dlnb. A worker keeps every copy it is sent.


def python_path(*first: str) -> str:
    """A PYTHONPATH with `first`, then this copy of dlnb, then the inherited entries."""
    inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    return os.pathsep.join(dict.fromkeys(filter(None, [*first, CODE, *inherited])))


def module(name: str, *args: object, python: str = sys.executable) -> list[str]:
    """The command that runs one of the agent's modules. -P keeps the user's files from shadowing dlnb's."""
    return [python, "-P", "-m", f"dlnb.workers.agent.{name}", *map(str, args)]


def detach(command: Sequence[str], mark: str, log: Path, keep: Sequence[int] = ()) -> subprocess.Popen[bytes]:
    """Starts a process that outlives both this process and the connection."""
    env = os.environ | {MARK: mark, "PYTHONPATH": python_path()}
    with log.open("ab") as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        return subprocess.Popen(command, env=env, cwd=log.parent, start_new_session=True, pass_fds=keep, **streams)  # type: ignore[call-overload,no-any-return]


def adopt_orphans() -> None:
    """Becomes the parent of orphaned descendants, so that `end` finds even those without the mark."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)  # PR_SET_CHILD_SUBREAPER


def keep_freed_memory() -> None:
    """Keeps up to 64 MB of freed memory. glibc would release each step's buffers, and page them in again."""
    if sys.platform == "linux" and not any(name.startswith("MALLOC_") for name in os.environ):
        with contextlib.suppress(AttributeError):
            ctypes.CDLL(None).mallopt(-1, 1 << 26)  # M_TRIM_THRESHOLD
            ctypes.CDLL(None).mallopt(-3, 1 << 25)  # M_MMAP_THRESHOLD


def end(mark: str, descendants: bool = False) -> None:
    """Kills the process trees that carry `mark`, and with `descendants` all below this process."""
    for _ in range(20):  # Repeat, since a process may fork while others are killed.
        found = _with_descendants(_marked(mark)) | (_with_descendants([psutil.Process()]) if descendants else set())
        living = [process for process in found if process.pid != os.getpid() and _is_alive(process)]
        if not living:
            return
        for process in living:
            with contextlib.suppress(psutil.Error):
                process.kill()


def _marked(mark: str) -> Iterable[psutil.Process]:
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if process.pid != os.getpid() and process.environ().get(MARK, "").startswith(mark):
                yield process


def _with_descendants(roots: Iterable[psutil.Process]) -> set[psutil.Process]:
    found = set()
    for root in roots:
        with contextlib.suppress(psutil.Error):
            found |= {root, *root.children(recursive=True)}
    return found


def _is_alive(process: psutil.Process) -> bool:
    try:
        return bool(process.status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False
