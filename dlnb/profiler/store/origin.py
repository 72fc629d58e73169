"""Says which process, notebook or script made a recording, and when. A recording stores this in its first facts."""

import os
import sys
import time
from pathlib import Path
from typing import Any

import psutil

Origin = dict[str, Any]


def here(notebook: str = "", kernel: str = "") -> Origin:
    """This process's origin. `notebook` is a path, if known, and `kernel` a name that survives restarts."""
    script = "" if kernel else Path(getattr(sys.modules.get("__main__"), "__file__", None) or "").name
    process = {"pid": os.getpid(), "born": _start_time(os.getpid()), "folder": _working_folder(), "began": time.time()}
    return process | {"notebook": notebook, "kernel": kernel, "script": script}


def is_alive(origin: Origin) -> bool:
    """Whether the recording's process still runs. Its start time tells it from a later process with the same id."""
    return "born" in origin and abs(_start_time(origin["pid"]) - origin["born"]) < 2


def is_own(origin: Origin, ours: Origin) -> bool:
    """Whether this notebook made the recording: in this kernel, before a restart, or in an earlier kernel."""
    if origin.get("kernel") and origin["kernel"] == ours["kernel"]:
        return True
    if is_alive(origin):  # A renamed notebook's kernel keeps the old name, which a new notebook may have taken.
        return bool(origin["pid"] == ours["pid"])
    return bool(ours["notebook"] and origin.get("notebook") == ours["notebook"])


def may_be_own(origin: Origin, ours: Origin) -> bool:
    """Whether an ended process made the recording in this folder, and it names no other notebook or script."""
    is_anothers = origin.get("notebook") or (origin.get("script") and ours["kernel"]) or is_alive(origin)
    return not is_anothers and origin.get("folder") == ours["folder"]


def in_words(origin: Origin) -> str:
    """Such as "train.ipynb, 2025-03-01 14:05:09". A folder is named only if it is not the working folder."""
    if "began" not in origin:
        return ""
    notebook, script, folder = Path(origin.get("notebook", "")), origin.get("script"), origin.get("folder", "")
    if notebook.name:
        who, folder = f"{script} from {notebook.name}" if script else notebook.name, str(notebook.parent)
    else:
        who = script or f"process {origin.get('pid')}"
    where = "" if folder in ("", ".", _working_folder()) else f" in {folder}"
    return f"{who}{where}, {time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(origin['began']))}"


def _start_time(pid: int) -> float:
    try:
        process = psutil.Process(pid)
        return -1 if process.status() == psutil.STATUS_ZOMBIE else float(process.create_time())
    except psutil.Error:
        return -1


def _working_folder() -> str:
    try:
        return str(Path.cwd())
    except OSError:
        return ""
