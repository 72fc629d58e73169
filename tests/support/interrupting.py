"""Interrupts an action at each place where Python can: when a function is entered, and after a call into C."""

import asyncio
import signal
import sys
from collections import Counter
from contextlib import closing
from functools import wraps


def as_in_a_kernel(function):
    """Runs `function` inside an event loop, with Python's own SIGINT handler, as a kernel runs a cell."""

    @wraps(function)
    def run(*args, **kwargs):
        async def cell():
            function(*args, **kwargs)

        with closing(asyncio.new_event_loop()) as loop:
            loop.run_until_complete(cell())

    return run


class _Places:
    def __init__(self, deepest, target=None):
        self.seen, self.has_fired = Counter(), False
        self._deepest, self._target, self._depth = deepest, target, 0

    def __call__(self, frame, event, function):
        self._depth += {"call": 1, "return": -1}.get(event, 0)
        if event in ("call", "c_return") and self._depth <= self._deepest and frame.f_code.co_filename != __file__:
            place = (frame.f_back.f_code, frame.f_back.f_lasti, frame.f_code, frame.f_lasti)
            self.seen[place] += 1
            if (place, self.seen[place]) == self._target:
                self.has_fired = True
                signal.getsignal(signal.SIGINT)(signal.SIGINT, frame)

    def run(self, action):
        before, sys.unraisablehook = sys.unraisablehook, self._drop
        sys.setprofile(self)
        try:
            action()
        except KeyboardInterrupt:
            return True
        finally:
            sys.setprofile(None)
            sys.unraisablehook = before
        return False

    def _drop(self, event):
        """Python itself drops an interrupt that lands in a finalizer."""
        self.has_fired = self.has_fired and event.exc_type is not KeyboardInterrupt


def everywhere(action, deepest=100):
    """Yields after each interrupted run. Only places at most `deepest` calls below `action` are tried."""
    action()
    (survey := _Places(deepest)).run(action)
    for place, count in survey.seen.items():
        for time in {1, count}:
            places = _Places(deepest, (place, time))
            was_raised = places.run(action)
            where = f"{place[2].co_qualname} in {place[0].co_qualname}"
            assert was_raised or not places.has_fired, f"The interrupt was lost at {where}."
            yield where
