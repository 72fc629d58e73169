"""The threads that stages run in, and the mail between them."""

import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from queue import Empty, SimpleQueue
from typing import Any

import torch

from dlnb.pipeline.plans.schedule import Schedule, Task
from dlnb.pipeline.rng import per_thread


class _GivenUp(BaseException):
    """Unwinds a lane when another has failed, or the user has abandoned the step."""


@contextmanager
def compute_threads(count: int) -> Iterator[None]:
    """torch's setting is per thread, but it also becomes the default for new threads."""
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
    """One lane for each device given. The first is the calling thread, so one stage needs no thread at all."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        self._devices = devices
        self._share = threads_each(devices)
        self._jobs: list[SimpleQueue[Callable[[int], None] | None]] = [SimpleQueue() for _ in devices]
        self._threads: dict[int, threading.Thread] = {}
        self._busy: set[int] = set()
        self._finished: SimpleQueue[None] = SimpleQueue()
        self._abandoned = 0
        self._reset()

    def follow(self, tasks: Schedule, perform: Callable[[Task], None]) -> None:
        def work(lane: int) -> None:
            for task in tasks[lane]:
                self.check()
                perform(task)

        self.run(work)

    def run(self, work: Callable[[int], None]) -> None:
        """Call `work(lane)` in all lanes at once, and raise the first error."""
        self._reset()
        self._generators = per_thread.current()  # All lanes draw as their caller does.
        try:
            with compute_threads(self._share):
                for lane in range(1, len(self._devices)):
                    self._start(lane)
                    self._busy.add(lane)
                    self._jobs[lane].put(work)
                self._attempt(work, 0)
                self._wait()
        except BaseException as error:
            self._fail(error)
            self._wait()
        if self._errors:
            raise self._errors[0]
        if self._abandoned:
            raise KeyboardInterrupt

    def send(self, lane: int, key: Hashable, item: Any) -> None:
        self._mail[lane].put((key, item))

    def receive(self, lane: int, key: Hashable) -> Any:
        early = self._early[lane]
        while key not in early:
            self.check()
            # An interrupt that comes just before the wait is heard only when that ends.
            with suppress(Empty):
                name, item = self._mail[lane].get(timeout=0.1)
                early[name] = item
        return early.pop(key)

    def check(self) -> None:
        if self._errors or self._abandoned:
            raise _GivenUp

    def abandon(self) -> None:
        """Give up the work after each lane's current layer; called again, stop waiting for that too."""
        self._abandoned += 1
        self._wake()

    def close(self) -> None:
        self._reset()
        for lane, thread in self._threads.items():
            self._jobs[lane].put(None)
            if lane not in self._busy:
                thread.join()
        self._threads = {}

    def _reset(self) -> None:
        self._errors: list[BaseException] = []
        self._mail: list[SimpleQueue[tuple[Hashable, Any]]] = [SimpleQueue() for _ in self._devices]
        self._early: list[dict[Hashable, Any]] = [{} for _ in self._devices]

    def _wake(self) -> None:
        for mail in self._mail:
            mail.put((None, None))

    def _fail(self, error: BaseException) -> None:
        self._errors.append(error)
        self._wake()

    def _wait(self) -> None:
        while self._busy and self._abandoned < 2:
            with suppress(Empty):
                self._finished.get(timeout=0.1)

    def _attempt(self, work: Callable[[int], None], lane: int) -> None:
        device = self._devices[lane]
        try:
            # Backward passes run in the lane too, and not in autograd's one thread for each GPU.
            own_thread = torch.autograd.set_multithreading_enabled(False)
            drawing = per_thread.using(self._generators)
            with own_thread, drawing, torch.cuda.device(device.index if device.type == "cuda" else -1):
                work(lane)
        except _GivenUp:
            pass
        except BaseException as error:
            self._fail(error)

    def _start(self, lane: int) -> None:
        if lane not in self._threads:
            # A new thread inherits neither the default device nor the current streams.
            streams = [torch.cuda.current_stream(device) for device in self._devices if device.type == "cuda"]
            args = lane, torch.get_default_device(), streams
            self._threads[lane] = threading.Thread(None, self._serve, f"dlnb-stage-{lane + 1}", args, daemon=True)
            self._threads[lane].start()

    def _serve(self, lane: int, default: torch.device, streams: list[Any]) -> None:
        torch.get_num_threads()  # The first call in a thread would overwrite the setting.
        torch.set_num_threads(self._share)
        with ExitStack() as stack:
            if default.type != "cpu":
                stack.enter_context(default)
            for stream in streams:
                stack.enter_context(torch.cuda.stream(stream))
            while work := self._jobs[lane].get():
                self._attempt(work, lane)
                del work
                self._busy.discard(lane)
                self._finished.put(None)
