"""The threads that stages run in, and the queues between them."""

import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from queue import Empty, SimpleQueue
from typing import Any

import torch

from dlnb.pipeline.common.autograd_graphs import in_this_thread
from dlnb.pipeline.plans.schedule import Schedule, Task


class _Cancelled(BaseException):
    """Unwinds a thread when another thread has failed, or the user has abandoned the step."""


@contextmanager
def compute_threads(count: int) -> Iterator[None]:
    """Sets torch's number of CPU threads inside. The setting is per thread, but is also the default for new threads."""
    before = torch.get_num_threads()
    try:
        if count != before:
            torch.set_num_threads(count)
        yield
    finally:
        if count != before:
            torch.set_num_threads(before)


def threads_each(devices: Sequence[torch.device]) -> int:
    return max(1, torch.get_num_threads() // max(1, sum(device.type == "cpu" for device in devices)))


class StageThreads:
    """A thread for each of `devices`. The first is the calling thread, so a single stage starts no thread."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        self._devices = devices
        self._cpu_threads = threads_each(devices)
        self._jobs: list[SimpleQueue[Callable[[int], None] | None]] = [SimpleQueue() for _ in devices]
        self._threads: dict[int, threading.Thread] = {}
        self._busy: set[int] = set()
        self._finished: SimpleQueue[None] = SimpleQueue()
        self._abandoned = 0
        self._reset()

    def follow(self, tasks: Schedule, perform: Callable[[Task], None]) -> None:
        def work(index: int) -> None:
            for task in tasks[index]:
                self.check()
                perform(task)

        self.run(work)

    def run(self, work: Callable[[int], None]) -> None:
        """Calls `work(index)` in all threads at once, and raises the first error."""
        self._reset()
        try:
            with compute_threads(self._cpu_threads):
                for index in range(1, len(self._devices)):
                    self._start(index)
                    self._busy.add(index)
                    self._jobs[index].put(work)
                self._attempt(work, 0)
                self._wait()
        except BaseException as error:
            self._fail(error)
            self._wait()
        if self._errors:
            raise self._errors[0]
        if self._abandoned:
            raise KeyboardInterrupt

    def send(self, index: int, key: Hashable, item: Any) -> None:
        self._inboxes[index].put((key, item))

    def receive(self, index: int, key: Hashable) -> Any:
        early = self._early[index]
        while key not in early:
            self.check()
            # With a timeout, since an interrupt that arrives just before the wait is handled only after the wait.
            with suppress(Empty):
                name, item = self._inboxes[index].get(timeout=0.1)
                early[name] = item
        return early.pop(key)

    def check(self) -> None:
        if self._errors or self._abandoned:
            raise _Cancelled

    def abandon(self) -> None:
        """Cancels the work after each thread's current layer. A second call stops waiting for those layers too."""
        self._abandoned += 1
        self._wake()

    def close(self) -> None:
        self._reset()
        for index, thread in self._threads.items():
            self._jobs[index].put(None)
            if index not in self._busy:
                thread.join()
        self._threads = {}

    def _reset(self) -> None:
        self._errors: list[BaseException] = []
        self._inboxes: list[SimpleQueue[tuple[Hashable, Any]]] = [SimpleQueue() for _ in self._devices]
        self._early: list[dict[Hashable, Any]] = [{} for _ in self._devices]

    def _wake(self) -> None:
        for inbox in self._inboxes:
            inbox.put((None, None))

    def _fail(self, error: BaseException) -> None:
        self._errors.append(error)
        self._wake()

    def _wait(self) -> None:
        while self._busy and self._abandoned < 2:
            with suppress(Empty):
                self._finished.get(timeout=0.1)

    def _attempt(self, work: Callable[[int], None], index: int) -> None:
        device = self._devices[index]
        try:
            with in_this_thread(), torch.cuda.device(device.index if device.type == "cuda" else -1):
                work(index)
        except _Cancelled:
            pass
        except BaseException as error:
            self._fail(error)

    def _start(self, index: int) -> None:
        if index not in self._threads:
            # A new thread inherits neither the default device nor the current streams.
            streams = [torch.cuda.current_stream(device) for device in self._devices if device.type == "cuda"]
            args = index, torch.get_default_device(), streams
            self._threads[index] = threading.Thread(None, self._serve, f"dlnb-stage-{index + 1}", args, daemon=True)
            self._threads[index].start()

    def _serve(self, index: int, default: torch.device, streams: list[Any]) -> None:
        torch.get_num_threads()  # The first call in a thread would overwrite the setting.
        torch.set_num_threads(self._cpu_threads)
        with ExitStack() as stack:
            if default.type != "cpu":
                stack.enter_context(default)
            for stream in streams:
                stack.enter_context(torch.cuda.stream(stream))
            while work := self._jobs[index].get():
                self._attempt(work, index)
                del work
                self._busy.discard(index)
                self._finished.put(None)
