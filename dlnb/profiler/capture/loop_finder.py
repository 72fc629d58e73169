"""Tells from a stack which of a cell's loops is running.

A loop is the outermost one on the stack, in the user's code or in a library's, such as a trainer's. Code outside any
loop counts line by line.
"""

from types import FrameType
from typing import NamedTuple

from dlnb.profiler.source.frames import from_users_code, is_users, loops_of, stack

Line = tuple[str, int]  # A file's name, and a line's number.
# Their loops run the cell's statements, and are not part of it.
_RUNNERS = ("IPython.", "dlnb.ui.", "dlnb.app.", "dlnb.profiler.")


class Position(NamedTuple):
    loop: tuple[Line, ...]  # The user's lines that lead to the loop, and then the loop's own first line.
    line: Line  # The innermost of the user's lines.
    frames: list[FrameType]


class LoopFinder:
    def __init__(self, opener: FrameType | None) -> None:
        """`opener` has opened the profile. Loops that were running then are not told apart from the rest."""
        users = [frame for frame in stack(opener) if is_users(frame.f_code.co_filename)]
        self._opener = (id(users[-1]), users[-1].f_code, users[-1].f_lasti) if users else None
        self.new_cell()

    def new_cell(self) -> None:
        self._seen: set[tuple[Line, ...]] = set()
        self._latest: tuple[Line, ...] = ()
        self._repeating: set[tuple[Line, ...]] = set()

    def find(self, innermost: FrameType | None) -> Position | None:
        frames, opened_at = stack(innermost), -1
        for number, frame in enumerate(frames):
            if self._opener and id(frame) == self._opener[0] and frame.f_code is self._opener[1]:
                frames, opened_at = frames[number:], self._opener[2]
                break
        frames = from_users_code(frames)
        last = next((frame for frame in reversed(frames) if is_users(frame.f_code.co_filename)), None)
        if last is None:
            return None
        return Position(self._loop(frames, opened_at), (last.f_code.co_filename, last.f_lineno or 0), frames)

    def _loop(self, frames: list[FrameType], opened_at: int) -> tuple[Line, ...]:
        path: tuple[Line, ...] = ()
        for frame in frames:
            code, offset = frame.f_code, frame.f_lasti
            is_own = is_users(code.co_filename)
            if is_own or not frame.f_globals.get("__name__", "").startswith(_RUNNERS):
                loops = (line for start, end, line in loops_of(code) if start <= offset <= end and start > opened_at)
                line = next(loops, None)
                path += ((code.co_filename, line or frame.f_lineno or 0),) * is_own
                if line or path in self._repeating or code.co_filename.startswith("<frozen importlib"):
                    break
            opened_at = -1
        if path != self._latest and path in self._seen:  # A loop in C, such as `map`, has no frame of its own.
            shared = tuple(each for each, other in zip(path, self._latest, strict=False) if each == other)
            self._repeating.add(shared or path[:1])
            path = shared or path[:1]
        self._seen.add(path)
        self._latest = path
        return path
