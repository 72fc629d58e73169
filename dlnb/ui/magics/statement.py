"""The statement `TARGET = %magic LINE` that is running.

A magic that raises never reaches the assignment, so the target would keep an earlier result. This can assign it first.
"""

import ast
import dis
import inspect
import linecache
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from types import FrameType
from typing import Any

_current: ContextVar["Statement | None"] = ContextVar("statement", default=None)
_STORES = ("STORE_NAME", "STORE_GLOBAL", "STORE_FAST", "STORE_DEREF")


class Statement:
    def __init__(self, line: str, frame: FrameType | None) -> None:
        """`frame` is the frame that is calling the magic."""
        self.line, self._frame, self.is_assigned = line, frame, False
        self._store, self.target = _target(frame) if frame else ("", "")

    @property
    def keeps_an_earlier_value(self) -> bool:
        return bool(self._frame and not self.is_assigned and self.target in self._scope(self._frame))

    def assign(self, value: Any) -> None:
        if not (self.target and (frame := self._frame)):
            return
        if self._store:
            self._scope(frame)[self.target] = value
        else:
            exec(f"{self.target} = _dlnb_value", frame.f_globals, {**frame.f_locals, "_dlnb_value": value})
        if self._store in ("STORE_FAST", "STORE_DEREF") and sys.version_info < (3, 13):
            import ctypes

            # Before Python 3.13, a function's f_locals is a copy.
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
        self.is_assigned = True

    def _scope(self, frame: FrameType) -> Any:
        return frame.f_globals if self._store == "STORE_GLOBAL" else frame.f_locals


@contextmanager
def running(line: str) -> Iterator[Statement]:
    """A line magic runs inside this, which makes its statement the `current` one."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "run_line_magic":
        frame = frame.f_back
    statement = Statement(line, frame.f_back if frame else None)
    token = _current.set(statement)
    try:
        yield statement
    finally:
        _current.reset(token)


def current() -> Statement | None:
    return _current.get()


def take() -> Statement | None:
    """Like `current`, but only once, so that a call from one of the user's callbacks doesn't get the statement too."""
    statement = _current.get()
    _current.set(None)
    return statement


def _target(frame: FrameType) -> tuple[str, str]:
    """The instruction that stores a variable, and its name. For a target such as runs[lr], '' and its text.

    A variable is read from the compiled code, since a cell under %%time has no source.
    """
    following = (each for each in dis.get_instructions(frame.f_code) if each.offset > frame.f_lasti)
    store = next(each for each in following if each.opname != "EXTENDED_ARG")
    for kind in _STORES:
        if store.opname.startswith(kind):  # Python may join it with the next instruction, and then gives two names.
            return kind, store.argval if isinstance(store.argval, str) else store.argval[0]
    with suppress(SyntaxError):
        for node in ast.walk(ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))):
            match node:
                case ast.Assign(
                    [ast.Subscript() | ast.Attribute() as target], ast.Call(ast.Attribute(_, name)) as call
                ):
                    if name == "run_line_magic" and call.lineno == frame.f_lineno:
                        return "", ast.unparse(target)
    return "", ""
