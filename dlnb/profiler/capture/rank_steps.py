"""Times the steps of a rank on a worker, and writes them to a file from which they reach the notebook's profile."""

import functools
import json
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dlnb.profiler.capture import install
from dlnb.profiler.store import records
from dlnb.profiler.store.records import Facts, Record, Sample, Steps

_PERIOD = 0.25
_SINGLY = 8  # The first steps are sent one by one, so that the warm-up can be left out.


class _Listener:
    ops = False

    def __init__(self, path: Path) -> None:
        self.ignored_threads: set[int] = set()
        self._path, self._sent = path, 0
        self._waiting: deque[Steps | Facts | Sample] = deque()
        self.take = self._waiting.append

    def write(self) -> None:
        taken = [self._waiting.popleft() for _ in range(len(self._waiting))]
        steps, single = [each for each in taken if isinstance(each, Steps)], max(0, _SINGLY - self._sent)
        self._sent += len(steps)
        new: list[Record] = [each for each in taken if isinstance(each, Facts) and "loader" in each.values]
        new = [
            *new[-1:],
            *steps[:single],
            *([functools.reduce(Steps.merged, steps[single:])] if steps[single:] else []),
        ]
        if lines := [json.dumps(records.encode(each)) + "\n" for each in new]:
            with self._path.open("a") as file:
                file.writelines(lines)


@contextmanager
def reporting(path: Path) -> Iterator[None]:
    listener, done = _Listener(path), threading.Event()

    def write() -> None:
        while not done.wait(_PERIOD):
            listener.write()

    thread = threading.Thread(target=write, name="dlnb-steps", daemon=True)
    thread.start()
    try:
        with install.listening(listener):
            yield
    finally:
        done.set()
        thread.join()
        listener.write()
