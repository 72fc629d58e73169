"""The threads that chunks run in, and how they take turns at the stages."""

import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from itertools import pairwise
from queue import Empty, SimpleQueue
from typing import Any

import torch

from dlnb.pipeline.common.devices import compute_threads
from dlnb.pipeline.plans.schedule import Schedule, Task

Job = Callable[[], None]


class _Cancelled(BaseException):
    """Unwinds a thread when another thread has failed, or the user has abandoned the step."""


class ChunkThreads:
    """The threads are kept between steps, since cuDNN and OpenMP set up a good deal for each new one."""

    def __init__(self) -> None:
        self.cancelled = False
        self._queues: list[SimpleQueue[Job | None]] = []
        self._threads: list[threading.Thread] = []
        self._busy: set[int] = set()
        self._finished: SimpleQueue[None] = SimpleQueue()
        self._errors: list[BaseException] = []
        self._abandoned = 0
        self._permits: dict[Task, SimpleQueue[None]] = {}
        self._next: dict[Task, Task] = {}

    def run_here(self, job: Job) -> None:
        """Runs `job` in this thread, where no task has to wait."""
        self._begin(())
        self._attempt(job)
        self._end()

    def run(self, jobs: Sequence[Job], tasks: Schedule, devices: Sequence[torch.device], cpu_threads: int) -> None:
        """Runs each job in a thread of its own, with turns in the order of `tasks`. Raises the first error."""
        self._begin(tasks)
        with compute_threads(cpu_threads):  # It is also the default for new threads, so it must be put back.
            # A thread inherits neither the default device nor the current streams.
            streams = [torch.cuda.current_stream(device) for device in set(devices) if device.type == "cuda"]
            default = torch.get_default_device()
            try:
                for index, job in enumerate(jobs):
                    self._submit(index, _in_thread(job, cpu_threads, default, streams))
                self._wait()
            except BaseException as error:
                self._fail(error)
                self._wait()
        self._end()

    def take(self, task: Task) -> None:
        """Waits until the tasks before `task` in its lane are finished."""
        if not self.cancelled and task in self._permits:
            self._permits[task].get()
        self.check()

    def finish(self, task: Task) -> None:
        if task in self._next:
            self._permits[self._next[task]].put(None)

    def check(self) -> None:
        if self.cancelled:
            raise _Cancelled

    def abandon(self) -> None:
        """Cancels the work after each thread's current layer. A second call stops waiting for those layers too."""
        self._abandoned += 1
        self._cancel()

    def close(self) -> None:
        for index, (queue, thread) in enumerate(zip(self._queues, self._threads, strict=True)):
            queue.put(None)
            if index not in self._busy:
                thread.join()
        self._queues, self._threads = [], []

    def _begin(self, tasks: Schedule) -> None:
        self._next = {task: after for lane in tasks for task, after in pairwise(lane)}
        self._permits = {task: SimpleQueue() for task in self._next.values()}
        self._errors, self.cancelled = [], bool(self._abandoned)

    def _end(self) -> None:
        try:
            if self._errors:
                raise self._errors[0]
        finally:
            self._errors = []  # A traceback holds activations.
        if self._abandoned:
            raise KeyboardInterrupt

    def _cancel(self) -> None:
        self.cancelled = True
        for permit in self._permits.values():
            permit.put(None)

    def _fail(self, error: BaseException) -> None:
        self._errors.append(error)
        self._cancel()

    def _attempt(self, job: Job) -> None:
        try:
            job()
        except _Cancelled:
            pass
        except BaseException as error:
            self._fail(error)

    def _wait(self) -> None:
        while self._busy and self._abandoned < 2:
            # With a timeout, since an interrupt that arrives just before the wait is handled only after the wait.
            with suppress(Empty):
                self._finished.get(timeout=0.1)

    def _submit(self, index: int, job: Job) -> None:
        if index == len(self._threads):
            queue: SimpleQueue[Job | None] = SimpleQueue()
            thread = threading.Thread(None, self._serve, f"dlnb-chunk-{index + 1}", (index, queue), daemon=True)
            thread.start()
            self._queues.append(queue)
            self._threads.append(thread)
        self._busy.add(index)
        self._queues[index].put(job)

    def _serve(self, index: int, queue: "SimpleQueue[Job | None]") -> None:
        while job := queue.get():
            self._attempt(job)
            del job
            self._busy.discard(index)
            self._finished.put(None)


def _in_thread(job: Job, cpu_threads: int, default: torch.device, streams: list[Any]) -> Job:
    def run() -> None:
        if torch.get_num_threads() != cpu_threads:
            torch.set_num_threads(cpu_threads)
        with ExitStack() as stack:
            if default.type != "cpu":
                stack.enter_context(default)
            for stream in streams:
                stack.enter_context(torch.cuda.stream(stream))
            job()

    return run
