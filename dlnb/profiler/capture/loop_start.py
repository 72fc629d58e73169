"""Notices when the training loop begins its next turn, which is where a loop with no DataLoader makes its batch."""

import sys
from collections.abc import Callable
from threading import get_ident
from types import FrameType
from typing import Any

_FRAMES = 12  # How far above the optimizer the loop may be.
_EVENTS = 400  # Then it gives up, since Python is slower while it is watched.


class LoopTop:
    """The turn begins with the first call that one of the loop's frames makes from an earlier place than it was at."""

    def __init__(self, found: Callable[[], None]) -> None:
        self.watching = False
        self._found, self._hook = found, self._notice
        self._places: dict[FrameType, int] = {}
        self._left = self._thread = 0

    def start(self) -> None:
        if sys.getprofile() is not None:  # Ours, or the user's own profiler.
            return
        frame: FrameType | None = sys._getframe(1)
        self._places = {}
        while frame and len(self._places) < _FRAMES:
            if not frame.f_globals.get("__name__", "").startswith(("torch.", "dlnb.")):
                self._places[frame] = frame.f_lasti
            frame = frame.f_back
        self.watching, self._left, self._thread = True, _EVENTS, get_ident()
        sys.setprofile(self._hook)

    def stop(self) -> None:
        """From another thread, the hook ends itself at its next call."""
        self.watching, self._places, self._left = False, {}, 0
        if get_ident() == self._thread and sys.getprofile() is self._hook:
            sys.setprofile(None)

    def _notice(self, frame: FrameType, event: str, _: Any) -> None:
        self._left -= 1
        caller = frame.f_back if event == "call" else frame
        if self._left < 0:
            self.stop()
            sys.setprofile(None)
        elif event == "return":
            self._places.pop(frame, None)  # Or its tensors would live on.
        elif caller and caller.f_lasti < self._places.get(caller, -1):
            self.stop()
            self._found()
