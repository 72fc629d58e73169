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


def run_jobs(work: Callable[[Iterator[Job]], Result], jobs: Iterable[Job], most: int) -> list[Result]:
    """Calls `work` on up to `most` threads, this one included. Each takes the next job when it is free.

    A thread may start late, as it does while torch's own threads still spin. The others then do its jobs.
    """
    waiting = deque(jobs)

    def next_jobs() -> Iterator[Job]:
        with contextlib.suppress(IndexError):
            while True:
                yield waiting.popleft()

    def run() -> Result:
        try:
            return work(next_jobs())
        finally:
            waiting.clear()  # After an error or an interrupt, the others stop too.

    count = min(most, len(waiting))
    if count < 2:
        return [run()]
    futures: list[Future[Result]] = []
    try:
        with contextlib.suppress(RuntimeError):  # Python is exiting, or can't start another thread.
            futures.extend(_executor().submit(run) for _ in range(min(count, threads()) - 1))
        own = run()
    finally:
        waiting.clear()
        started = [future for future in futures if not future.cancel()]
        wait(started)
    return [own, *(future.result() for future in started)]


@cache
def _executor() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(256, "bincount")  # It starts a thread only when none is idle.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_executor.cache_clear)
