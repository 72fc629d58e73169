"""Shares jobs among plain threads. Numba's own parallel loops need OpenMP, which hangs in a forked worker."""

import contextlib
import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache
from typing import TypeVar

from dlnb.machine.cores import usable_cores

Job = TypeVar("Job")
Result = TypeVar("Result")


def threads() -> int:
    asked = getattr(sys.modules.get("torch"), "get_num_threads", usable_cores)
    return int(asked())


def share(work: Callable[[Iterator[Job]], Result], jobs: Iterable[Job], most: int) -> list[Result]:
    """Calls `work` on up to `most` threads, this one first. Each takes the next job when it is free.

    So a thread that starts late, as it does while torch's own still spin, holds nobody up.
    """
    waiting = deque(jobs)

    def taken() -> Iterator[Job]:
        with contextlib.suppress(IndexError):
            while True:
                yield waiting.popleft()

    def run() -> Result:
        try:
            return work(taken())
        finally:
            waiting.clear()  # After an error or an interrupt, the others stop too.

    count = min(most, len(waiting))
    if count < 2:
        return [run()]
    helpers: list[Future[Result]] = []
    try:
        with contextlib.suppress(RuntimeError):  # Python is exiting, or has no thread to give.
            helpers.extend(_executor().submit(run) for _ in range(min(count, threads()) - 1))
        own = run()
    finally:
        waiting.clear()
        started = [helper for helper in helpers if not helper.cancel()]
        wait(started)
    return [own, *(helper.result() for helper in started)]


@cache
def _executor() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(256, "bincount")  # It starts a thread only when none is idle.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_executor.cache_clear)
