"""Detects the start of a training loop's next iteration, where a loop without a DataLoader makes its batch."""

import sys
from collections.abc import Callable
from threading import get_ident
from types import FrameType
from typing import Any

_FRAMES = 12  # How many frames above the optimizer's call the loop may be.
_EVENTS = 400  # Give up after this many calls and returns, since a profile function slows Python down.


class LoopStartWatcher:
    """An iteration begins when one of the loop's frames makes a call from an earlier instruction than before."""

    def __init__(self, found: Callable[[], None]) -> None:
        self.watching = False
        self._found, self._hook = found, self._on_call
        self._instructions: dict[FrameType, int] = {}
        self._events_left = self._thread = 0

    def start(self) -> None:
        if sys.getprofile() is not None:  # We are watching already, or the user's own profiler is.
            return
        frame: FrameType | None = sys._getframe(1)
        self._instructions = {}
        while frame and len(self._instructions) < _FRAMES:
            if not frame.f_globals.get("__name__", "").startswith(("torch.", "dlnb.")):
                self._instructions[frame] = frame.f_lasti
            frame = frame.f_back
        self.watching, self._events_left, self._thread = True, _EVENTS, get_ident()
        sys.setprofile(self._hook)

    def stop(self) -> None:
        """Only the watched thread can remove the hook. Otherwise, the hook removes itself at its next call."""
        self.watching, self._instructions, self._events_left = False, {}, 0
        if get_ident() == self._thread and sys.getprofile() is self._hook:
            sys.setprofile(None)

    def _on_call(self, frame: FrameType, event: str, _: Any) -> None:
        self._events_left -= 1
        caller = frame.f_back if event == "call" else frame
        if self._events_left < 0:
            self.stop()
            sys.setprofile(None)
        elif event == "return":
            self._instructions.pop(frame, None)  # Holding the frame would keep its tensors alive.
        elif caller and caller.f_lasti < self._instructions.get(caller, -1):
            self.stop()
            self._found()
