"""Turns Ctrl-C and Jupyter's interrupt into a stop at a safe place."""

import _thread
import asyncio
import signal
import sys
import threading
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import wraps
from types import FrameType, TracebackType
from typing import Any, Generic, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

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
    if interrupts.count and isinstance(outer := signal.getsignal(signal.SIGINT), _Handler):
        outer(signal.SIGINT, sys._getframe())
    elif interrupts.count:
        raise KeyboardInterrupt


class InterruptSafe(ABC, Generic[T]):
    """A context manager whose `_enter` and `_exit` an interrupt can't cut short. The block itself can be interrupted.

    `finally: with deferred():` is not enough for that, since an interrupt can land before `deferred` has begun. So a
    signal handler stays installed during the block, but only in a kernel, which goes on after an interrupt. In a
    script, `asyncio.run` must find Python's own handler.
    """

    _handler: "_Handler | None" = None

    @abstractmethod
    def _enter(self) -> T: ...

    @abstractmethod
    def _exit(self, kind: Any, error: BaseException | None, trace: TracebackType | None) -> bool | None: ...

    def __enter__(self) -> T:
        __tracebackhide__ = True
        handler = _Handler.acquire()
        try:
            value = self._enter()
        except BaseException:
            if handler:
                handler.release()
            _deliver(sys._getframe(1))
            raise
        self._handler = handler
        try:
            _deliver(sys._getframe(1))
        except BaseException as error:
            self.__exit__(type(error), error, error.__traceback__)
            raise
        return value

    def __exit__(self, kind: Any, error: BaseException | None, trace: TracebackType | None) -> bool | None:
        __tracebackhide__ = True
        handler, self._handler = self._handler, None
        try:
            _drop_handlers_frame(trace)
            return self._exit(kind, error, trace)
        finally:
            if handler and in_main_thread():
                handler.release()
            _deliver(sys._getframe(1))


class _SafeGenerator(InterruptSafe[T]):
    def __init__(self, manager: AbstractContextManager[T]) -> None:
        self._manager = manager

    def _enter(self) -> T:
        __tracebackhide__ = True
        return self._manager.__enter__()

    def _exit(self, kind: Any, error: BaseException | None, trace: TracebackType | None) -> bool | None:
        __tracebackhide__ = True
        return self._manager.__exit__(kind, error, trace)


def interrupt_safe(generator: Callable[P, Iterator[T]]) -> Callable[P, AbstractContextManager[T]]:
    """Like `contextmanager`, but an interrupt waits while the code before and after the `yield` runs."""
    plain = contextmanager(generator)

    @wraps(generator)
    def safe(*args: P.args, **kwargs: P.kwargs) -> AbstractContextManager[T]:
        return _SafeGenerator(plain(*args, **kwargs))

    return safe


def interruptible(work: Callable[..., object], *args: Any) -> None:
    """Lets an interrupt stop long `work` in the exit of an `InterruptSafe`."""
    __tracebackhide__ = True
    _deliver(sys._getframe())
    work(*args)


class _Handler:
    """Decides by the stack whether an interrupt must wait. With a flag, one could land just before it is set."""

    pending: "_Handler | None" = None  # The one that holds an interrupt back.

    def __init__(self, before: Callable[[int, FrameType | None], object]) -> None:
        self._before, self._blocks = before, 0

    @staticmethod
    def acquire() -> "_Handler | None":
        """Open blocks share one handler, so they may end in any order."""
        try:
            asyncio.get_running_loop()  # A kernel runs its cells in one.
        except RuntimeError:
            return None
        current = signal.getsignal(signal.SIGINT)
        is_handled = isinstance(getattr(current, "__self__", None), Interrupts)  # It never raises in dlnb's code.
        if is_handled or not (in_main_thread() and callable(current)):
            return None
        handler = current if isinstance(current, _Handler) else _Handler(current)
        signal.signal(signal.SIGINT, handler)
        handler._blocks += 1
        return handler

    def release(self) -> None:
        self._blocks -= 1
        is_current = signal.getsignal(signal.SIGINT) is self  # The user's code may have set its own.
        if is_current and not self._blocks:
            signal.signal(signal.SIGINT, self._before)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        __tracebackhide__ = True
        _Handler.pending = self if _must_wait(frame) else None
        if not _Handler.pending:
            self._before(number, frame)


def _must_wait(frame: FrameType | None) -> bool:
    """Whether `frame` is part of entering or leaving an `InterruptSafe`, and not of `interruptible` work there."""
    for each, _ in traceback.walk_stack(frame):
        if each.f_code is interruptible.__code__:
            return False
        if each.f_code in (InterruptSafe.__enter__.__code__, InterruptSafe.__exit__.__code__):
            return True
    return False


def _deliver(frame: FrameType) -> None:
    """Handles an interrupt that has waited, as if it had landed in `frame`."""
    __tracebackhide__ = True
    if (handler := _Handler.pending) and in_main_thread():
        handler(signal.SIGINT, frame)


def _drop_handlers_frame(trace: TracebackType | None) -> None:
    """The traceback should end at the user's line, as it does without dlnb."""
    while trace and trace.tb_next:
        if trace.tb_next.tb_frame.f_code is _Handler.__call__.__code__ and not trace.tb_next.tb_next:
            trace.tb_next = None
        else:
            trace = trace.tb_next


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
