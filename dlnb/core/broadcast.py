"""A process-wide channel, on which training tells a profiler about its steps without importing it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from dlnb.core.events import Started


class StepTimes(NamedTuple):
    """Where a step's time went, in seconds. `start` and `end` are by `time.perf_counter`."""

    start: float
    end: float
    data: float
    passes: float  # Forward and backward.
    update: float
    aside: float  # Validation.
    rows: int


class KerasBatch(NamedTuple):
    """A model converted for a TPU begins a batch or, with `logs`, ends it. It calls no Keras callback for that."""

    number: int
    logs: object = None


class CallBegins(NamedTuple):
    """A call is about to go to workers. A listener may add the name of a context manager, as "module:function".

    Each rank then runs the call inside it, and gives it a file. The JSON lines in that file come back as `RankSteps`.
    """

    observers: list[str]


class RankSteps(NamedTuple):
    rank: int
    place: str
    records: list[dict[str, Any]]


class ReportsOwnSteps(NamedTuple):
    """While `claimed` is true, the publishing thread reports its own steps, so a profiler ignores its torch calls."""

    claimed: bool
    started: Started | None = None


_listeners: list[Callable[[object], None]] = []
_claims: dict[int, Started | None] = {}


def self_reporting_threads() -> dict[int, Started | None]:
    """The threads that report their own steps, each with its run's first event, for a listener that starts late."""
    return _claims.copy()


def publish(event: object) -> None:
    """Calls each listener, such as a profiler, in this thread."""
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
def reporting_own_steps(started: Started | None = None) -> Iterator[None]:
    thread = threading.get_ident()
    try:
        _claims[thread] = started
        publish(ReportsOwnSteps(True, started))
        yield
    finally:
        _claims.pop(thread, None)
        publish(ReportsOwnSteps(False))
