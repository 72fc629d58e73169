"""Lets the kernel's interrupt reach a launch that runs in a thread, as one from the form does."""

import contextlib
import threading
from collections.abc import Iterator
from functools import cache
from types import FrameType
from typing import Any

from IPython.core.getipython import get_ipython

from dlnb.workers.protocol.events import Emit, Event

_launches: set[threading.Event] = set()


@cache
def listen() -> None:
    """Installs the hooks, from a cell. An idle kernel ignores interrupts, and a busy one tells only the cell."""
    shell: Any = get_ipython()
    kernel = getattr(shell, "kernel", None)
    before = getattr(kernel, "saved_sigint_handler", None)

    def when_idle(number: int, frame: FrameType | None) -> None:
        _interrupt()
        if callable(before):
            before(number, frame)

    def after_cell(result: Any) -> None:
        if isinstance(getattr(result, "error_in_exec", None), KeyboardInterrupt):
            _interrupt()

    if kernel is not None:
        kernel.saved_sigint_handler = when_idle  # ipykernel installs this when the cell has ended.
        shell.events.register("post_run_cell", after_cell)


def _interrupt() -> None:
    for each in list(_launches):
        each.set()


@contextlib.contextmanager
def interruptible(emit: Emit) -> Iterator[Emit]:
    """After an interrupt, the `emit` that it yields raises KeyboardInterrupt once."""
    interrupted = threading.Event()

    def checked(event: Event) -> None:
        if interrupted.is_set():
            interrupted.clear()
            raise KeyboardInterrupt
        emit(event)

    _launches.add(interrupted)
    try:
        yield checked
    finally:
        _launches.discard(interrupted)
