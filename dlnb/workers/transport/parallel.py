"""Runs an action for several workers in threads, while the calling thread shows progress and takes interrupts."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from dlnb.core.errors import Error, Lost
from dlnb.core.interrupts import Interrupts
from dlnb.workers.protocol.events import Emit, Event, Moved, ignore
from dlnb.workers.transport import connection
from dlnb.workers.transport.worker import Worker

T = TypeVar("T")


def pauses(limit: float) -> Iterator[float]:
    """Yields growing pauses for a retry loop, until `limit` seconds have passed."""
    end, pause = time.monotonic() + limit, 0.1
    while time.monotonic() < end:
        yield (pause := min(4.0, pause * 1.5))


class Parallel:
    def __init__(self, workers: Sequence[Worker], emit: Emit = ignore, awake: bool = False) -> None:
        """With `awake`, an instance that has finished its part doesn't count as idle while the others work."""
        self._workers, self._show, self._awake = workers, emit, awake
        self._events: queue.Queue[Event | None] = queue.Queue(256)
        self._finished = threading.Event()
        self._stopping = threading.Event()

    def emit(self, event: Event) -> None:
        """Passes an event from a worker's thread to the calling thread."""
        self._events.put(event)

    def ask(self, do: str, **arguments: Any) -> list[Any]:
        """Sends every worker the same request. Returns an answer or a dlnb error for each."""
        return self.each(lambda worker: worker.ask(do, **arguments))

    def all(self, action: Callable[[Worker], T]) -> list[T]:
        """Returns each worker's result, or raises the first error once every worker has finished."""
        outcomes = self.each(action)
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
        return [outcome for outcome in outcomes if not isinstance(outcome, Exception)]

    def each(self, action: Callable[[Worker], T], stop: Callable[[], None] | None = None) -> list[T | Error]:
        """Returns a result or a dlnb error for each worker.

        An interrupt cuts the connections. If `stop` is given, the first interrupt calls it, and the second cuts them.
        """
        outcomes: dict[int, Any] = {}
        threads = [
            threading.Thread(target=self._work, args=(action, worker, outcomes), name="dlnb-worker", daemon=True)
            for worker in self._workers
        ]
        interrupts, fault = Interrupts(lambda: None), None
        with interrupts.caught():
            for thread in threads:
                thread.start()
            waiting = len(threads)
            while waiting:
                if interrupts.count or fault:
                    self._interrupt(threads, None if interrupts.count > 1 else stop)
                try:
                    if (event := self._next()) is None:
                        waiting -= 1
                    elif not fault:
                        self._show(event)
                except BaseException as error:  # Such as a closed pipe for what is printed.
                    fault = error
            self._finished.set()
            for thread in threads:
                thread.join()
        if fault or interrupts.count:
            raise fault or KeyboardInterrupt
        found = [outcomes[worker.index] for worker in self._workers]
        for outcome in found:
            if isinstance(outcome, BaseException) and not isinstance(outcome, Error):
                raise outcome
        return found

    def until_all_answer(
        self, greet: Callable[[Worker], None], check: Callable[[Worker, str], object], limit: float
    ) -> dict[Worker, str]:
        """Repeats `greet` for booting workers until all have answered, since a worker left alone would shut down.

        Every 30 s, `check` gets a silent worker and its last error, and may raise. Returns the last error of each
        worker that is still silent after `limit` seconds.
        """
        silent = dict.fromkeys(self._workers, "")

        def poll(worker: Worker) -> None:
            checked = time.monotonic()
            try:
                for pause in pauses(limit):
                    try:
                        greet(worker)
                        silent.pop(worker, None)
                    except Lost as error:
                        silent.update({worker: str(error)} if worker in silent else {})
                    if worker in silent and time.monotonic() - checked > 30:
                        checked = time.monotonic()
                        check(worker, silent[worker])
                    if not silent or self._stopping.wait(pause) or not silent:
                        return
            except BaseException:
                self._stopping.set()
                raise

        self.all(poll)
        return silent

    def _next(self) -> Event | None:
        try:
            return self._events.get(timeout=0.05)
        except queue.Empty:
            return Moved(0)  # An empty event gives the listener a chance to cancel.

    def _interrupt(self, threads: Sequence[threading.Thread], stop: Callable[[], None] | None) -> None:
        self._stopping.set()
        if stop:
            stop()
        else:
            for thread in threads:
                connection.disconnect(thread)

    def _work(self, action: Callable[[Worker], Any], worker: Worker, outcomes: dict[int, Any]) -> None:
        try:
            outcomes[worker.index] = action(worker)
        except BaseException as error:
            outcomes[worker.index] = error
        connection.release()
        self._events.put(None)
        while self._awake and worker.record.cloud and worker.place.code and not self._finished.wait(10):
            with contextlib.suppress(Error):
                worker.ask("wake")
