"""Cuts one thread's time into phases and steps, from the calls that the hooks report.

It runs in the user's loop, so it does little. The time between two calls is "other", but for the loss before a backward
pass, and the making of a batch by code that is no DataLoader.
"""

import operator
from collections.abc import Callable
from threading import get_ident
from time import perf_counter
from typing import Protocol

from dlnb.profiler.capture.loop_start import LoopTop
from dlnb.profiler.capture.step_counter import Turns
from dlnb.profiler.store.records import BACKWARD, DATA, FORWARD, OPTIMIZER, OTHER, PHASES, Steps

_TOP = -1  # In place of a phase: the loop began its next turn.
_APART = 0.25  # Seconds. Before the first step and after the last, so long a gap is not the loop's.
_WORTH_WATCHING = 3e-4  # Seconds between a step and the next forward pass.


class Clock(Protocol):
    def mark(self, ended: int) -> None: ...


class Stepper:
    def __init__(self, emit: Callable[[Steps], None]) -> None:
        self.owner = get_ident()
        self.busy = False  # In a phase within which no other begins.
        self.muted: set[int] = set()  # Threads whose loops report their own steps.
        self.unseen: object = None  # Set by compiled code, which stepped this optimizer and could call nothing.
        self.counts = True  # False while a framework says where steps end.
        self.clock: Clock | None = None
        self._emit = emit
        self._top = LoopTop(self._at_top)
        self._restart()

    def _restart(self) -> None:
        self._start: float | None = None  # Of the step.
        self._seconds = [0.0] * len(PHASES)
        self.phase, self._since = OTHER, 0.0
        self._last, self._left = OTHER, 0.0  # The phase that ended last, and when.
        self._gap = 2 * _WORTH_WATCHING  # The longest lately, from there to a forward pass.
        self._aside = self._restarts = 0.0
        self._graded = self.wants_rows = True
        self._loaded = self.rows = 0  # Rows that loaders gave, and that the model got.
        self._loader = self._had_loader = self.busy = False  # In this step, and in the one before.
        self.loads = False  # Whether a loader has told this step's rows.
        self._derived = self._fetched = False  # Since an optimizer last stepped.
        self._cycle, self._cycle_rows, self._evaluated, self._trained = 0.0, 0, 0.0, False  # See `_end_cycle`.
        self._leads, self._stepped_within = True, False  # In the first step; by an optimizer inside another phase.
        self._apart = [0.0] * len(PHASES)
        self._pass: tuple[float, int, float] | None = None  # When a loader began, until a backward pass.
        self._ran_out = False
        self._turns = Turns()

    def listens(self) -> bool:
        return not self.busy and get_ident() == self.owner and self.owner not in self.muted

    def enter(self, phase: int, graded: bool = True, scores: bool = False) -> int:
        """Returns what `leave` needs. A forward pass may be without gradients, or be a loss that `scores`."""
        if self.unseen is not None:
            self._catch_up()
        now, outer, ended = perf_counter(), self.phase, self.phase
        if self._start is None:
            self._start = self._since = self._cycle = now
        elif outer == OTHER:
            if phase == BACKWARD or scores or (phase == FORWARD and self._last == FORWARD and graded and self._graded):
                ended = FORWARD
            elif phase == FORWARD and self._last == _TOP:
                ended = DATA
            if phase == FORWARD and self._last != DATA and self._last != FORWARD:
                self._gap = max(now - self._left, 0.98 * self._gap)
            if now - self._since > _APART and phase == FORWARD and not self._derived:
                self._apart[ended] += now - self._since
        if self._top.watching:
            self._top.stop()
        # `_switch`, without the call. Here each costs a microsecond, as the model has emptied the caches.
        self._seconds[ended] += now - self._since
        self._since, self.phase, self._graded = now, phase, graded
        if self.clock:
            self.clock.mark(ended)
        self.busy = phase != OPTIMIZER  # An optimizer may call a closure.
        if phase == DATA:
            self._end_cycle(now)
        elif graded:
            self._trained = True
        return outer

    def leave(self, outer: int) -> float:
        """Returns how long the phase took."""
        now, phase = perf_counter(), self.phase
        seconds = now - self._since
        self._seconds[phase] += seconds
        if self.clock:
            self.clock.mark(phase)
        self._since = self._left = now
        self.phase, self._last, self.busy = outer, phase, False
        if phase == BACKWARD:
            self._derived, self.wants_rows, self._pass = True, True, None
            if outer == OTHER and self._gap > _WORTH_WATCHING:
                self._watch()
        elif not self._graded:
            self._evaluated += seconds
        if self._stepped_within:
            self._stepped_within = self._derived = False
            self.end_step(1)
        return seconds

    def begin_loader(self) -> None:
        if self._start is not None and self.phase == OTHER and (gap := perf_counter() - self._since) > _APART:
            self._apart[OTHER] += gap
        self.enter(DATA)
        self._pass = self._since, self._loaded, self._aside

    def end_loader(self) -> None:
        """A whole pass with no backward one was validation, or a look at the data."""
        self._ran_out = self._pass is None
        if self._pass:
            (start, self._loaded, aside), self._pass = self._pass, None
            self._aside, self.rows, self.wants_rows = aside + self._since - start, 0, True
            self._cycle, self._cycle_rows, self._evaluated, self._trained = self._since, 0, 0.0, False

    def leave_loader(self, rows: int, restart: bool) -> None:
        seconds = self.leave(OTHER)  # Also if an optimizer raised, and so never left its phase.
        self._fetched = self._loader = True
        self._cycle_rows, self.loads = self._cycle_rows + rows, rows > 0
        if restart:
            self._restarts += seconds

    def enter_optimizer(self) -> None:
        thread = get_ident()
        if self.busy or thread in self.muted:
            inside = self.phase == BACKWARD or (self.phase == FORWARD and thread == self.owner)
            self._stepped_within = inside and self.counts and thread not in self.muted
            return
        if thread != self.owner:  # The loop is in another thread.
            self._restart()
            self.owner = thread
        self.enter(OPTIMIZER)

    def leave_optimizer(self, optimizer: object) -> None:
        """A step ends with the first optimizer of each turn, so a loop with several counts its turns."""
        if not self.listens():
            return
        if self.phase == OPTIMIZER:
            self.leave(OTHER)
        elif self._last == BACKWARD:  # It began in compiled code.
            self._switch(perf_counter(), OPTIMIZER, OTHER)
            self._last = OPTIMIZER
        self._count(optimizer)
        if self._gap > _WORTH_WATCHING:
            self._watch()

    def _count(self, optimizer: object) -> None:
        if self._start is not None and self.counts:
            steps = self._turns.count(optimizer, self._derived and self._fetched)
            if steps:
                self.end_step(steps)
        self._derived = self._fetched = False

    def begin(self) -> None:
        """A step begins here, unless one is under way."""
        if self._start is None:
            self._start = self._since = self._cycle = perf_counter()

    def end_step(self, count: int) -> None:
        if self._start is None:
            return
        if count and not self.counts:
            self._switch(perf_counter(), self.phase, self.phase)
        end = self._since
        self._end_cycle(end)
        seconds = tuple(map(operator.sub, self._seconds, self._apart) if self._leads or not count else self._seconds)
        longest = max(0.0, sum(seconds) - self._aside) / count if count else 0
        # A loader that reads ahead has given the last batch already.
        rows = self._loaded or (0 if self._ran_out and self._had_loader else self.rows)
        self._leads, self._ran_out, self._pass, self._apart = False, False, None, [0.0] * len(PHASES)
        step = Steps(self._start, end, count, seconds, rows if count else 0, self._aside, longest, 0, self._restarts)
        self._start, self._seconds, self._aside, self._restarts = end, [0.0] * len(PHASES), 0.0, 0.0
        self._loaded = self.rows = 0
        self._had_loader, self._loader, self.wants_rows = self._loader, False, True
        if self._had_loader:
            self._gap, self.loads = 0.0, False
        self._emit(step)

    def pause(self) -> None:
        """Until the next call, the time belongs to no step."""
        if self.unseen is not None:
            self._catch_up()
        self._top.stop()
        self.end_step(0)
        self._restart()

    def _switch(self, now: float, ended: int, begun: int) -> None:
        self._seconds[ended] += now - self._since
        self._since, self.phase = now, begun
        if self.clock:
            self.clock.mark(ended)

    def _end_cycle(self, now: float) -> None:
        """From one batch to the next. One in which the model ran only without gradients was validation."""
        if self._evaluated and not self._trained:
            self._aside += now - self._cycle
        else:
            self._aside += self._evaluated
            self._loaded += self._cycle_rows
        self._cycle, self._cycle_rows, self._evaluated, self._trained = now, 0, 0.0, False

    def _catch_up(self) -> None:
        optimizer, self.unseen = self.unseen, None
        if self._start is not None:
            self._switch(perf_counter(), OPTIMIZER, OTHER)
            self._last = OPTIMIZER
            if self._derived:
                self._count(optimizer)

    def _watch(self) -> None:
        if not (self._loader or self._had_loader) and self.counts:
            self._top.start()

    def _at_top(self) -> None:
        if self.unseen is not None:
            self._catch_up()
        if self.phase == OTHER and self._start is not None:
            self._switch(perf_counter(), OTHER, OTHER)
            self._last = _TOP
