"""Tells the user's frames from the libraries', names their lines, and reads their variables."""

import ctypes
import dis
import inspect
import linecache
import re
import site
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from dlnb.core.home import PACKAGE

CellNumber = Callable[[str], int | None]  # Gives the number of the cell whose code has this file name.

_FOLDERS = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages(), str(PACKAGE))
_LIBRARIES = tuple(str(Path(folder, "_"))[:-1] for folder in _FOLDERS)
_PROMPT = 1e-4  # Seconds.
_GENERATED = re.compile(r"^<(?!ipython-input|stdin|remote)|(site|dist)-packages|torchinductor")


@lru_cache(4096)
def is_users(filename: str) -> bool:
    return not (filename.startswith(_LIBRARIES) or _GENERATED.search(filename))


def stack(frame: FrameType | None) -> list[FrameType]:
    """`frame` and its callers, the outermost first. A function that lists its own frame would keep them all alive."""
    found = []
    while frame:
        found.append(frame)
        frame = frame.f_back
    return found[::-1]


def from_users_code(frames: list[FrameType]) -> list[FrameType]:
    """Without the kernel's own frames, which come before the user's first."""
    return next((frames[number:] for number, frame in enumerate(frames) if is_users(frame.f_code.co_filename)), [])


@contextmanager
def prompt_switches() -> Iterator[None]:
    """Inside, a thread that wakes gets the GIL almost at once.

    It would otherwise wait until torch releases the GIL, and so hardly ever find the loop in plain Python.
    """
    before = sys.getswitchinterval()
    if is_ours := before > 2 * _PROMPT:
        sys.setswitchinterval(_PROMPT)
    try:
        yield
    finally:
        if is_ours and sys.getswitchinterval() < 2 * _PROMPT:
            sys.setswitchinterval(before + 1e-9)  # Python rounds it down to microseconds.


def describe(filename: str, line: int, cell_number: CellNumber) -> list[str]:
    """A line's place, such as "cell [3], line 7", and its text."""
    number = cell_number(filename)
    where = Path(filename).name if number is None else f"cell [{number}]"
    return [f"{where}, line {line}", linecache.getline(filename, line).strip()[:160]]


@lru_cache(1024)
def loops_of(code: CodeType) -> list[tuple[int, int, int]]:
    """The first and last offset of each loop in `code`, and its first line. Outer loops come first."""
    ends: dict[int, int] = {}
    lines: dict[int, int] = {}
    for each in dis.get_instructions(code):
        lines[each.offset] = (each.positions and each.positions.lineno) or code.co_firstlineno
        # Newer Pythons also jump back from an exception's handler, with the instruction that is left out here.
        if "BACKWARD" in each.opname and "NO_INTERRUPT" not in each.opname:
            ends[each.argval] = each.offset
    return [
        (start, end, min(line for offset, line in lines.items() if start <= offset <= end))
        for start, end in sorted(ends.items())
    ]


def variables(frame: FrameType) -> dict[str, Any]:
    """A function's variables. The frame must have ended, or belong to the calling thread."""
    if not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        return {}
    if sys.version_info >= (3, 13):
        return dict(frame.f_locals)
    if sys.gettrace():  # A debugger may be changing them.
        return {}
    # Older Pythons leave this dict on the frame, where it would keep the values alive after the function drops them.
    left = frame.f_locals
    found = dict(left)
    if sys.getrefcount(left) <= 3:  # Otherwise the function itself has it, from `locals()`.
        code = frame.f_code
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            left.pop(name, None)
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)  # Marks the dict as no longer needed.
    return found
