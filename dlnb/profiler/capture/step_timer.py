"""Divides one thread's time into phases and steps, from the calls that the hooks report.

This code runs inside the user's loop, so it must be fast. The time between two hooked calls counts as "other", with two
exceptions. Computing the loss counts as "forward", and making a batch without a DataLoader counts as "data".
"""

import operator
from collections.abc import Callable
from threading import get_ident
from time import perf_counter

from dlnb.profiler.capture.loop_start import LoopStartWatcher
from dlnb.profiler.capture.step_counter import StepCounter
from dlnb.profiler.store.records import BACKWARD, DATA, FORWARD, OPTIMIZER, OTHER, PHASES, Steps

_LOOP_START = -1  # Stands in for a phase: the loop has begun its next iteration.
_LONG_GAP = 0.25  # Seconds. Before the first step and after the last, a gap this long is not part of the loop.
_WORTH_WATCHING = 3e-4  # Look for the loop's start only if a forward pass begins this many seconds after a step.


class StepTimer:
    def __init__(self, emit: Callable[[Steps], None]) -> None:
        self.owner = get_ident()  # The thread that is timed.
        self.busy = False  # Whether a phase is running inside which no other phase can begin.
        self.self_reporting: set[int] = set()  # Threads whose loops report their own steps, as %gpipe's does.
        self.compiled_optimizer: object = None  # One that stepped in compiled code, which can't call the timer.
        self.counts_steps = True  # False while Keras, and not an optimizer, says where steps end.
        self.mark_gpu: Callable[[int], None] | None = None  # Is called with each phase that ends.
        self._emit = emit
        self._loop_start = LoopStartWatcher(self._at_loop_start)
        self._restart()

    def _restart(self) -> None:
        self._start: float | None = None  # When the current step began.
        self._seconds = [0.0] * len(PHASES)
        self.phase, self._since = OTHER, 0.0
        self._last, self._last_ended = OTHER, 0.0  # The phase that ended last, and when.
        self._gap = 2 * _WORTH_WATCHING  # The longest recent time from the end of a phase to a forward pass.
        self._aside = self._restarts = 0.0  # See `Steps`.
        self._with_grad = self.wants_rows = True
        self._loader_rows = self.rows = 0  # The rows that loaders gave, and the rows that the model got.
        self._has_loader = self._had_loader = self.busy = False  # A loader gave a batch in this step; in the last step.
        self.has_loader_rows = False
        self._had_backward = self._had_batch = False  # Both are since an optimizer last stepped.
        self._begin_batch(0.0)
        self._is_first_step, self._stepped_inside_phase = True, False
        self._outside_loop = [0.0] * len(PHASES)
        self._loader_start: tuple[float, int, float] | None = None  # Saved when a loader begins, until a backward pass.
        self._loader_ended = False
        self._counter = StepCounter()

    def is_timing(self) -> bool:
        return not self.busy and get_ident() == self.owner and self.owner not in self.self_reporting

    def enter(self, phase: int, with_grad: bool = True, is_loss: bool = False) -> int:
        """Begins a phase, and returns the enclosing phase for `leave`. The keywords describe a forward pass."""
        if self.compiled_optimizer is not None:
            self._catch_up()
        now, outer, ended = perf_counter(), self.phase, self.phase
        if self._start is None:
            self._start = self._since = self._batch_start = now
        elif outer == OTHER:
            continues_forward = phase == FORWARD and self._last == FORWARD and with_grad and self._with_grad
            if phase == BACKWARD or is_loss or continues_forward:
                ended = FORWARD
            elif phase == FORWARD and self._last == _LOOP_START:
                ended = DATA
            if phase == FORWARD and self._last != DATA and self._last != FORWARD:
                self._gap = max(now - self._last_ended, 0.98 * self._gap)
            if now - self._since > _LONG_GAP and phase == FORWARD and not self._had_backward:
                self._outside_loop[ended] += now - self._since
        if self._loop_start.watching:
            self._loop_start.stop()
        # This is `_switch`, inlined. A call costs a microsecond here, since the model has emptied the CPU's caches.
        self._seconds[ended] += now - self._since
        self._since, self.phase, self._with_grad = now, phase, with_grad
        if self.mark_gpu:
            self.mark_gpu(ended)
        self.busy = phase != OPTIMIZER  # An optimizer may call a closure.
        if phase == DATA:
            self._end_batch(now)
        elif with_grad:
            self._trained = True
        return outer

    def leave(self, outer: int) -> float:
        """Returns how long the phase took."""
        now, phase = perf_counter(), self.phase
        seconds = now - self._since
        self._seconds[phase] += seconds
        if self.mark_gpu:
            self.mark_gpu(phase)
        self._since = self._last_ended = now
        self.phase, self._last, self.busy = outer, phase, False
        if phase == BACKWARD:
            self._had_backward, self.wants_rows, self._loader_start = True, True, None
            if outer == OTHER and self._gap > _WORTH_WATCHING:
                self._watch_loop_start()
        elif not self._with_grad:
            self._no_grad_seconds += seconds
        if self._stepped_inside_phase:
            self._stepped_inside_phase = self._had_backward = False
            self.end_step(1)
        return seconds

    def leave_out(self, job: Callable[..., None], *args: object) -> None:
        """Runs the profiler's own work, whose time belongs to no phase."""
        start = perf_counter()
        job(*args)
        seconds = perf_counter() - start
        self._since, self._last_ended = self._since + seconds, self._last_ended + seconds

    def begin_loader(self) -> None:
        if self._start is not None and self.phase == OTHER and (gap := perf_counter() - self._since) > _LONG_GAP:
            self._outside_loop[OTHER] += gap
        self.enter(DATA)
        self._loader_start = self._since, self._loader_rows, self._aside

    def end_loader(self) -> None:
        """A whole pass over a loader with no backward pass was validation, or a look at the data, and is no step."""
        self._loader_ended = self._loader_start is None
        if self._loader_start:
            (start, self._loader_rows, aside), self._loader_start = self._loader_start, None
            self._aside, self.rows, self.wants_rows = aside + self._since - start, 0, True
            self._begin_batch(self._since)

    def leave_loader(self, rows: int, restart: bool) -> None:
        seconds = self.leave(OTHER)  # This also ends the phase of an optimizer that raised.
        self._had_batch = self._has_loader = True
        self._batch_rows += rows
        self.has_loader_rows = rows > 0
        if restart:
            self._restarts += seconds

    def enter_optimizer(self) -> None:
        thread = get_ident()
        if self.busy or thread in self.self_reporting:
            inside = self.phase == BACKWARD or (self.phase == FORWARD and thread == self.owner)
            self._stepped_inside_phase = inside and self.counts_steps and thread not in self.self_reporting
            return
        if thread != self.owner:  # The loop has moved to another thread.
            self._restart()
            self.owner = thread
        self.enter(OPTIMIZER)

    def leave_optimizer(self, optimizer: object) -> None:
        """Ends the optimizer's phase. `StepCounter` decides whether that also ends a step."""
        if not self.is_timing():
            return
        if self.phase == OPTIMIZER:
            self.leave(OTHER)
        elif self._last == BACKWARD:  # The optimizer's step began in compiled code, where `enter` could not be called.
            self._switch(perf_counter(), OPTIMIZER, OTHER)
            self._last = OPTIMIZER
        self._count(optimizer)
        if self._gap > _WORTH_WATCHING:
            self._watch_loop_start()

    def _count(self, optimizer: object) -> None:
        if self._start is not None and self.counts_steps:
            steps = self._counter.count(optimizer, self._had_backward and self._had_batch)
            if steps:
                self.end_step(steps)
        self._had_backward = self._had_batch = False

    def begin(self) -> None:
        """Begins a step, unless one is under way."""
        if self._start is None:
            self._start = self._since = self._batch_start = perf_counter()

    def end_step(self, count: int) -> None:
        if self._start is None:
            return
        if count and not self.counts_steps:
            self._switch(perf_counter(), self.phase, self.phase)
        end = self._since
        self._end_batch(end)
        is_at_edge = self._is_first_step or not count
        seconds = tuple(map(operator.sub, self._seconds, self._outside_loop) if is_at_edge else self._seconds)
        longest = max(0.0, sum(seconds) - self._aside) / count if count else 0
        # If a loader reads ahead, the rows of its last batch were counted in an earlier step.
        rows = self._loader_rows or (0 if self._loader_ended and self._had_loader else self.rows)
        self._is_first_step = self._loader_ended = False
        self._loader_start, self._outside_loop = None, [0.0] * len(PHASES)
        step = Steps(self._start, end, count, seconds, rows if count else 0, self._aside, longest, 0, self._restarts)
        self._start, self._seconds, self._aside, self._restarts = end, [0.0] * len(PHASES), 0.0, 0.0
        self._loader_rows = self.rows = 0
        self._had_loader, self._has_loader, self.wants_rows = self._has_loader, False, True
        if self._had_loader:
            self._gap, self.has_loader_rows = 0.0, False
        self._emit(step)

    def pause(self) -> None:
        """Emits the unfinished work. The time until the next hooked call belongs to no step."""
        if self.compiled_optimizer is not None:
            self._catch_up()
        self._loop_start.stop()
        self.end_step(0)
        self._restart()

    def _switch(self, now: float, ended: int, begun: int) -> None:
        self._seconds[ended] += now - self._since
        self._since, self.phase = now, begun
        if self.mark_gpu:
            self.mark_gpu(ended)

    def _end_batch(self, now: float) -> None:
        """Ends the time from one batch to the next. If the model ran only without gradients, it was validation."""
        if self._no_grad_seconds and not self._trained:
            self._aside += now - self._batch_start
        else:
            self._aside += self._no_grad_seconds
            self._loader_rows += self._batch_rows
        self._begin_batch(now)

    def _begin_batch(self, now: float) -> None:
        self._batch_start, self._batch_rows, self._no_grad_seconds, self._trained = now, 0, 0.0, False

    def _catch_up(self) -> None:
        """Accounts for an optimizer's step that happened in compiled code."""
        optimizer, self.compiled_optimizer = self.compiled_optimizer, None
        if self._start is not None:
            self._switch(perf_counter(), OPTIMIZER, OTHER)
            self._last = OPTIMIZER
            if self._had_backward:
                self._count(optimizer)

    def _watch_loop_start(self) -> None:
        if not (self._has_loader or self._had_loader) and self.counts_steps:
            self._loop_start.start()

    def _at_loop_start(self) -> None:
        if self.compiled_optimizer is not None:
            self._catch_up()
        if self.phase == OTHER and self._start is not None:
            self._switch(perf_counter(), OTHER, OTHER)
            self._last = _LOOP_START
