"""Samples the user's lines in a DataLoader's forked workers, which send their counts through a pipe."""

import contextlib
import json
import os
import sys
import threading
import time
from collections import Counter

from dlnb.profiler.source.frames import is_users, prompt_switches, stack

_INTERVAL, _SAMPLES = 0.02, 5  # A worker reports after this many samples.
_WORKER_LOOP = "_worker_loop"  # A forked worker also has its parent's frames, above this function of torch.


class WorkerLines:
    def __init__(self) -> None:
        self.forking_thread = 0  # The thread that is starting a DataLoader's workers now.
        self._pipe: tuple[int, int] | None = None
        self._lock = threading.Lock()

    def expect_workers(self) -> None:
        if not self._pipe and hasattr(os, "fork"):
            self._pipe = os.pipe()
            for end in self._pipe:
                os.set_blocking(end, False)
        self.forking_thread = threading.get_ident()

    def in_child(self) -> None:
        if self._pipe and self.forking_thread == threading.get_ident():
            os.close(self._pipe[0])  # So that the pipe breaks when the profile ends.
            threading.Thread(target=_report, args=(self.forking_thread, self._pipe[1]), daemon=True).start()

    def take(self) -> Counter[tuple[str, int]]:
        """The seconds that the workers have spent in each file and line since the last call."""
        found: Counter[tuple[str, int]] = Counter()
        with self._lock, contextlib.suppress(BlockingIOError, ValueError):
            for file, line, count in map(json.loads, os.read(self._pipe[0], 2**20).splitlines() if self._pipe else ()):
                found[file, line] += count * _INTERVAL
        return found

    def close(self) -> None:
        with self._lock:
            pipe, self._pipe = self._pipe, None
        for end in pipe or ():
            os.close(end)


def _report(thread: int, pipe: int) -> None:
    with contextlib.suppress(OSError), prompt_switches():
        while True:
            counts = Counter(filter(None, (_next_line(thread) for _ in range(_SAMPLES))))
            # Each write is short enough to arrive whole. The empty one only asks whether anyone still reads.
            for (file, line), count in counts.items() or [(("", 0), 0)]:
                with contextlib.suppress(BlockingIOError):
                    os.write(pipe, json.dumps([file, line, count]).encode() + b"\n")


def _next_line(thread: int) -> tuple[str, int] | None:
    time.sleep(_INTERVAL)
    found = None
    for frame in reversed(stack(sys._current_frames().get(thread))):
        if frame.f_code.co_name == _WORKER_LOOP:
            return found
        if not found and is_users(frame.f_code.co_filename):
            found = frame.f_code.co_filename, frame.f_lineno
    return None
