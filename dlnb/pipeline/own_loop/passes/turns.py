"""Lets one pass at a time into each stage, in the order of the 1F1B schedule, and records the timeline.

The user's thread runs the forward passes. The backward pass of a micro-batch may run in a thread of its own, beside
the next forward pass. Each stage sees the backward passes in their order, so the gradients add up as in the plain loop.
"""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from dlnb.pipeline.runtime.timeline import Timeline


@dataclass(eq=False)
class Flight:
    """A backward pass that runs beside the user's thread."""

    chunk: int
    stage: int  # The one that it is in or waits for.
    is_straight: bool  # It never returns to a stage that it has left.
    passed: float = -1  # The last stage that a later forward pass has left.


class _Here(threading.local):
    flight: Flight | None = None
    action = "forward"
    turn: tuple[int, Any, Timeline] | None = None  # The stage, and when the turn began.


class Turns:
    def __init__(self) -> None:
        self.timeline: Timeline | None = None
        self.last, self.chunk = 0, 0  # The last stage, and the number of the micro-batch in its step.
        self._changed, self._here = threading.Condition(), _Here()
        self._flights: list[Flight] = []
        self._taken: set[int] = set()
        self._visited: list[int] = []  # By forward passes, since the last backward pass.

    def enter(self, stage: int) -> None:
        here = self._here
        if here.turn and here.turn[0] == stage:
            return
        self.leave()
        with self._changed:
            if flight := here.flight:
                flight.stage = stage
            elif here.action == "forward":
                self._pass(stage - 1)
                del self._visited[2 * self.last + 2 :]  # So many already show that it is not straight.
                self._visited.append(stage)
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._may_enter(stage, flight))
            self._taken.add(stage)
            timeline = self.timeline or _UNTIMED
            here.turn = stage, timeline.now(stage), timeline

    def leave(self) -> None:
        here = self._here
        if here.turn:
            (stage, began, timeline), here.turn = here.turn, None
            timeline.add(stage, here.action, here.flight.chunk if here.flight else self.chunk, began)
            with self._changed:
                self._taken.discard(stage)
                if not here.flight:
                    self._pass(stage)
                self._changed.notify_all()

    @contextmanager
    def doing(self, action: str) -> Iterator[None]:
        """Inside, this thread's turns count as `action`. It keeps the stage that it is in."""
        outer = self._here.action
        try:
            self._switch(action)
            yield
        finally:
            self._switch(outer)

    @contextmanager
    def stepping_out(self) -> Iterator[None]:
        """Inside, all backward passes can run to their ends."""
        turn = self._here.turn
        self.leave()
        with self._changed:
            self._pass(math.inf)
            self._changed.notify_all()
        yield
        if turn:
            self.enter(turn[0])

    def new_flight(self) -> Flight:
        with self._changed:
            self._pass(math.inf)
            self._flights.append(Flight(self.chunk, self.last, all(a <= b for a, b in pairwise(self._visited))))
            self._changed.notify_all()
            return self._flights[-1]

    def next_chunk(self) -> None:
        self.chunk, self._visited = self.chunk + 1, []

    @contextmanager
    def flying(self, flight: Flight) -> Iterator[None]:
        try:
            self._here.flight = flight
            yield
        finally:
            self.leave()
            self._here.flight = None
            with self._changed:
                self._flights.remove(flight)
                self._changed.notify_all()

    def _switch(self, action: str) -> None:
        here = self._here
        if here.turn:
            stage, began, timeline = here.turn
            timeline.add(stage, here.action, here.flight.chunk if here.flight else self.chunk, began)
            here.turn = stage, timeline.now(stage), timeline
        here.action = action

    def _pass(self, stage: float) -> None:
        for flight in self._flights:
            flight.passed = max(flight.passed, stage)

    def _may_enter(self, stage: int, flight: Flight | None) -> bool:
        if stage in self._taken:
            return False
        if flight is None:
            return all(each.stage < stage for each in self._flights[: None if stage == self.last else -1])
        # A GPU works in the order of its launches. So the next forward pass goes first, or it would queue behind this.
        earlier = self._flights[: self._flights.index(flight)]
        is_due = stage == self.last or flight.passed >= stage
        return is_due and all(each.is_straight and each.stage < stage for each in earlier)


_UNTIMED = Timeline((), enabled=False)
