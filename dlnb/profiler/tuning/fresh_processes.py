"""Times a contender in a process that has run nothing else.

On a CPU, a step may spend half its time on page faults, since malloc returns freed memory to Linux. How much it returns
depends on all that the process has allocated before. So after many trials, a step is not as in a kernel.
"""

import multiprocessing
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any

from dlnb.profiler.tuning.replay import Settings
from dlnb.profiler.tuning.turns import Copies, Turn

_COUNT = 5  # One for the loop as it is, and one for each combination that can be the best.


class FreshProcess:
    def __init__(self, prepare: Callable[[], Copies]) -> None:
        """Forks at once, so torch must not have started any threads yet."""
        context = multiprocessing.get_context("fork")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, prepare))
        self._process.start()
        theirs.close()

    def begin(self, settings: Settings, until: float) -> None:
        self._ask(settings, until)

    def seconds(self, turn: Turn, until: float, number: int) -> float:
        return float(self._ask((turn, number), until))

    def end(self) -> None:
        self._process.kill()
        self._process.join()

    def _ask(self, question: Any, until: float) -> Any:
        self._pipe.send(question)
        if not self._pipe.poll(max(0, until - time.monotonic())):
            raise TimeoutError
        return self._pipe.recv()


class FreshProcesses:
    def __init__(self, prepare: Callable[[], Copies]) -> None:
        self._unused = [FreshProcess(prepare) for _ in range(_COUNT)]
        self._plain: FreshProcess | None = None

    @contextmanager
    def pair(self, settings: Settings, until: float) -> Iterator[tuple[FreshProcess, FreshProcess]]:
        """The loop as it is, and with `settings`."""
        if not self._plain:
            self._plain = self._unused.pop()
            self._plain.begin({}, until)
        changed = self._unused.pop()
        try:
            changed.begin(settings, until)
            yield self._plain, changed
        finally:
            changed.end()


def _serve(pipe: Connection, prepare: Callable[[], Copies]) -> None:
    settings, copies = pipe.recv(), prepare()
    with copies.replay.changed(settings):
        copies.replay.warm_up(every_shape=True)
        pipe.send(None)
        while True:
            turn, number = pipe.recv()
            pipe.send(copies.seconds(turn, settings, number))
