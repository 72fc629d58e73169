"""How a profiler hears the other features, which don't know of it. It also hears some of a run's events."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from dlnb.core.events import Started


class Spent(NamedTuple):
    """Where a step's time went, in seconds. `start` and `end` are by `time.perf_counter`."""

    start: float
    end: float
    data: float
    passes: float  # Forward and backward.
    update: float
    aside: float  # Validation.
    rows: int


class KerasBatch(NamedTuple):
    """A converted model begins a batch, or with `logs` has ended it, and calls none of Keras's callbacks for that."""

    number: int
    logs: object = None


class Claimed(NamedTuple):
    """While this holds, the thread that says so reports its own steps, and its calls to torch are not to be counted."""

    claimed: bool
    started: Started | None = None


_listeners: list[Callable[[object], None]] = []
_claims: dict[int, Started | None] = {}


def claims() -> dict[int, Started | None]:
    """For a listener that comes late: the threads that are claimed, each with how its run began."""
    return _claims.copy()


def publish(event: object) -> None:
    """For those who watch a run without its knowing them, as a profiler does. They hear it in this thread."""
    for listener in _listeners.copy():
        listener(event)


@contextmanager
def listening(listener: Callable[[object], None]) -> Iterator[None]:
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


@contextmanager
def claimed(started: Started | None = None) -> Iterator[None]:
    thread = threading.get_ident()
    try:
        _claims[thread] = started
        publish(Claimed(True, started))
        yield
    finally:
        _claims.pop(thread, None)
        publish(Claimed(False))
