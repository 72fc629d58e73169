import contextlib
import signal
import sys
import threading
import time
import traceback

import psutil


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def until(condition, seconds=60):
    """Returns what `condition` gave. The limit only ends a test that has failed."""
    end = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < end, "It never came about."
        time.sleep(0.03)
    return found


@contextlib.contextmanager
def interrupt_within(function):
    """Interrupts the main thread once it is inside the function of that name."""
    main = threading.main_thread().ident

    def strike():
        until(lambda: any(f.f_code.co_name == function for f, _ in traceback.walk_stack(sys._current_frames()[main])))
        signal.pthread_kill(main, signal.SIGINT)

    thread = threading.Thread(target=strike)
    thread.start()
    try:
        yield
    finally:
        thread.join()
