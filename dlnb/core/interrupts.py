"""Turns Ctrl-C and Jupyter's interrupt into a stop at a safe place."""

import _thread
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

# An exception inside these modules could leave a lock held, or one of torch's modes on for the whole kernel.
_UNSAFE_MODULES = (
    "dlnb.",
    "contextlib",
    "threading",
    "torch.amp",
    "torch.autograd.grad_mode",
    "torch.cuda",
    "torch.overrides",
    "torch.utils._python_dispatch",
)


def in_main_thread() -> bool:
    """Python raises KeyboardInterrupt only in the main thread."""
    return threading.current_thread() is threading.main_thread()


class Interrupts:
    """Counts interrupts while in `caught`. Only inside `allowed` does one call `abandon` and raise."""

    def __init__(self, abandon: Callable[[], None]) -> None:
        self.count = 0
        self._abandon = abandon
        self._raises_at: int | None = None

    @contextmanager
    def caught(self) -> Iterator[None]:
        before = signal.getsignal(signal.SIGINT)
        if not in_main_thread() or not callable(before):
            yield
            return
        signal.signal(signal.SIGINT, self._handle)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, before)

    @contextmanager
    def allowed(self, at: int) -> Iterator[None]:
        """Inside, interrupt number `at` and later ones raise KeyboardInterrupt."""
        outer, self._raises_at = self._raises_at, at
        try:
            if self.count >= at:
                raise KeyboardInterrupt
            yield
        finally:
            self._raises_at = outer

    def _handle(self, _signal: int, frame: FrameType | None) -> None:
        self.count += 1
        if self._raises_at is not None and self.count >= self._raises_at:
            self._abandon()
            if frame is None or not frame.f_globals.get("__name__", "").startswith(_UNSAFE_MODULES):
                raise KeyboardInterrupt


@contextmanager
def deferred() -> Iterator[None]:
    """Holds back an interrupt until the block ends. If an outer block already holds them back, it stays in charge."""
    holder = getattr(signal.getsignal(signal.SIGINT), "__self__", None)
    if isinstance(holder, Interrupts) and holder._raises_at is None:
        yield
        return
    interrupts = Interrupts(lambda: None)
    with interrupts.caught():
        yield
    if interrupts.count:
        raise KeyboardInterrupt


@contextmanager
def never_lost() -> Iterator[None]:
    """Python drops an interrupt that lands in a weak reference's callback. Inside, such an interrupt is sent again."""
    before, timers = sys.unraisablehook, list[threading.Timer]()

    def hook(event: Any) -> None:
        if event.exc_type is KeyboardInterrupt:
            (timer := threading.Timer(0.01, _thread.interrupt_main)).start()
            timers.append(timer)
        else:
            before(event)

    sys.unraisablehook = hook
    try:
        yield
    finally:
        sys.unraisablehook = before
        for timer in timers:  # An interrupt that came after the cell would leave the kernel's reply unsent.
            timer.join()
