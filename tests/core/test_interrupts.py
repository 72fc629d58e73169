import asyncio
import signal
import threading
import traceback
import weakref
from contextlib import ExitStack

import pytest

from dlnb.core.interrupts import deferred, interrupt_safe, interruptible, never_lost
from tests.support.interrupting import as_in_a_kernel, everywhere


@pytest.fixture(autouse=True)
def no_event_loop():
    """After a browser test, Playwright's loop counts as running in this thread."""
    before = asyncio._get_running_loop()
    asyncio._set_running_loop(None)
    yield
    asyncio._set_running_loop(before)


def test_an_interrupt_that_python_drops_at_the_very_end_is_raised_before_the_block_is_left():
    def interrupt(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), never_lost():
        held = set()
        reference = weakref.ref(held, interrupt)
        del held
    assert reference() is None


@interrupt_safe
def opened(things, afterwards=lambda: None):
    things.append("open")
    try:
        yield
        afterwards()
    finally:
        with deferred():
            len(things)
        things.pop()


@as_in_a_kernel
def test_nested_blocks_close_wherever_an_interrupt_lands_and_it_is_never_lost():
    things = []

    def action():
        with opened(things), opened(things, lambda: interruptible(lambda: len(things))):
            len(things)

    for where in everywhere(action):
        assert things == [], where
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler, where


@as_in_a_kernel
def test_the_block_is_interrupted_at_once_and_its_traceback_ends_at_the_users_line():
    things = []
    with pytest.raises(KeyboardInterrupt) as caught, opened(things):
        signal.raise_signal(signal.SIGINT)
        things.append("went on")
    assert things == []
    assert traceback.extract_tb(caught.value.__traceback__)[-1].line == "signal.raise_signal(signal.SIGINT)"


@pytest.mark.parametrize("is_earlier", [False, True])
@as_in_a_kernel
def test_long_work_in_the_exit_can_be_interrupted(is_earlier):
    done = []

    def work():
        signal.raise_signal(signal.SIGINT) if not is_earlier else None
        done.append(True)

    def afterwards():
        signal.raise_signal(signal.SIGINT) if is_earlier else None
        interruptible(work)

    with pytest.raises(KeyboardInterrupt), opened([], afterwards):
        pass
    assert done == []


@as_in_a_kernel
def test_blocks_may_end_in_any_order():
    with ExitStack() as second, ExitStack() as first:
        first.enter_context(opened([]))
        second.enter_context(opened([]))
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@as_in_a_kernel
def test_the_users_own_handler_is_called_and_stays():
    calls = []

    def handler(*_):
        calls.append(True)

    try:
        with opened([]):
            signal.signal(signal.SIGINT, handler)
        with opened([], lambda: signal.raise_signal(signal.SIGINT)):
            signal.raise_signal(signal.SIGINT)
        assert calls == [True, True] and signal.getsignal(signal.SIGINT) is handler
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def test_a_block_works_in_another_thread():
    things = []

    def action():
        with opened(things):
            things.insert(0, "ran")

    thread = threading.Thread(target=action)
    thread.start()
    thread.join()
    assert things == ["ran"]


@as_in_a_kernel
def test_a_handler_that_calls_the_one_before_it_runs_once():
    calls = []
    try:
        with pytest.raises(KeyboardInterrupt), opened([], lambda: signal.raise_signal(signal.SIGINT)):
            before = signal.signal(signal.SIGINT, lambda *args: (calls.append(True), before(*args)))
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    assert calls == [True]


def test_in_a_script_asyncio_still_cancels_its_task():
    seen = []

    async def main():
        try:
            signal.raise_signal(signal.SIGINT)
            await asyncio.sleep(60)
        except asyncio.CancelledError:
            seen.append("cancelled")
            raise

    with pytest.raises(KeyboardInterrupt), opened([]):
        asyncio.run(main())
    assert seen == ["cancelled"]
