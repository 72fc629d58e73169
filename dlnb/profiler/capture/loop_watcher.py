"""Samples the cell's stack from a thread, and records each loop: its costliest lines, and what holds its memory."""

import itertools
import random
import sys
import threading
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from dlnb.core.errors import one_line
from dlnb.profiler.capture.install import Hooks
from dlnb.profiler.capture.loop_finder import Line, LoopFinder, Position
from dlnb.profiler.capture.loop_memory import LoopMemory, explain_out_of_memory
from dlnb.profiler.source.frames import CellNumber, describe, from_users_code, is_users, prompt_switches
from dlnb.profiler.store.records import LOOP_FACTS, PHASES, Facts, Loop

_FASTEST, _SLOWEST = 0.01, 0.25  # Seconds between two samples. A longer loop needs them less often.
_WINDOW = 0.025  # The last part of a pause, at whose end this thread needs the GIL at once.
_SHORTEST = 0.05  # Seconds. Shorter statements are not recorded.
_LISTED = 10
_MAGIC = "get_ipython().run_cell_magic("


@dataclass
class _Running:
    path: tuple[Line, ...]
    start: float
    end: float
    memory: LoopMemory
    at: tuple[Line, int]  # The line and the phase of the latest sample.
    lines: dict[Line, list[float]]  # Seconds in each phase.
    worker_lines: Counter[Line] = field(default_factory=Counter)
    facts: dict[str, Any] = field(default_factory=dict)


class LoopWatcher:
    def __init__(
        self, hooks: Hooks, now: Callable[[], float], cell_number: CellNumber, fail: Callable[[Facts], None]
    ) -> None:
        self._hooks, self._now, self._cell_number, self._fail = hooks, now, cell_number, fail
        self._owner, self._finder = threading.get_ident(), LoopFinder(sys._getframe(1))
        self._lock, self._closing = threading.RLock(), threading.Event()
        self._loop: _Running | None = None
        self._ended: list[Loop] = []
        self._sampled = now()
        self._random = random.Random(0)  # The user's generator must not advance.
        self._thread = threading.Thread(target=self._run, name="dlnb-lines", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        self.end_cell()

    def end_cell(self) -> None:
        with self._lock:
            self._end_loop(self._now())
            self._finder.new_cell()
            self._sampled = self._now()

    def drain(self) -> list[Loop]:
        """The loops that have ended since the last call, and the running one as it is now."""
        with self._lock:
            ended, self._ended = self._ended, []
            return [*ended, *self._record(self._loop)]

    def note(self, facts: dict[str, Any]) -> None:
        """Gives facts, such as a loader's settings, to the loop that reports them."""
        if own := {name: value for name, value in facts.items() if name in LOOP_FACTS}:
            with self._lock:
                if threading.get_ident() == self._owner and (position := self._finder.find(sys._getframe(1))):
                    self._enter(position, self._now())
                if self._loop:
                    self._loop.facts |= own

    def hurry(self) -> None:
        """Memory may run out soon, so the next snapshot is taken whatever it costs."""
        if loop := self._loop:
            loop.memory.hurry()

    def explain(self, error: BaseException, raised: BaseException | None) -> dict[str, Any]:
        """What held the memory when `error` said that it had run out. It may have led to the `raised` one."""
        traces = [each.__traceback__ for each in ([error] if raised in (error, None) else [raised, error]) if each]
        steps = [step for trace in traces for step in traceback.walk_tb(trace)]
        frames = from_users_code(list(dict.fromkeys(frame for frame, _ in steps)))
        own = [
            (frame.f_code.co_filename, line) for frame, line in reversed(steps) if is_users(frame.f_code.co_filename)
        ]
        with self._lock:
            seen = [*own, *(self._loop.lines if self._loop else ())]
        found = explain_out_of_memory(error, frames, self._hooks.calls, seen, self._describe)
        return found | {"time": round(self._now(), 4), "at": self._describe(*own[0]) if own else []}

    def _run(self) -> None:
        try:
            pause = _FASTEST
            while pause <= _WINDOW or not self._closing.wait(pause - _WINDOW):
                # Uneven pauses keep the samples from falling into step with the loop.
                with prompt_switches():
                    if self._closing.wait(min(pause, _WINDOW) * self._random.uniform(0.25, 1.75)):
                        return
                pause = self._sample()
        except Exception as error:
            self._fail(Facts({"no_lines": one_line(error)}))

    def _sample(self) -> float:
        """Returns the seconds until the next sample."""
        with self._lock:
            now, phase = self._now(), self._hooks.timer.phase
            position = self._finder.find(sys._current_frames().get(self._owner))
            if position is None:
                self._end_loop(self._sampled)
                self._sampled = now
                return 2 * _WINDOW
            loop = self._enter(position, now)
            loop.lines[position.line][phase] += now - self._sampled
            loop.at, self._sampled = (position.line, phase), now
        if not self._hooks.timer.self_reporting:  # A pipeline's threads move tensors that a look would hold on to.
            loop.memory.look_if_due(now, position.frames)
        return min(_SLOWEST, max(_FASTEST, (now - loop.start) / 30))

    def _enter(self, position: Position, now: float) -> _Running:
        if not self._loop or self._loop.path != position.loop:
            self._end_loop(self._sampled)
            lines: dict[Line, list[float]] = defaultdict(lambda: [0.0] * len(PHASES))
            memory = LoopMemory(self._hooks.calls, self._now, lines, self._describe)
            self._loop = _Running(position.loop, self._sampled, now, memory, (position.line, 0), lines)
        self._loop.end = now
        return self._loop

    def _end_loop(self, time: float) -> None:
        if loop := self._loop:
            loop.end, self._loop = time, None
            loop.memory.close()
            self._ended += self._record(loop)

    def _record(self, loop: _Running | None) -> list[Loop]:
        if not loop or loop.end - loop.start < _SHORTEST:
            return []
        path = [each for each in itertools.starmap(self._describe, loop.path) if not each[1].startswith(_MAGIC)]
        if not path:  # The profiler's own work.
            return []
        place, text = path[0][0] + f" (in {path[-1][0]})" * (len(path) > 1), path[-1][1]
        loop.worker_lines += self._hooks.worker_lines.take()
        lines = sorted(loop.lines.items(), key=lambda each: -sum(each[1]))[:_LISTED]
        values = {
            "lines": [[*self._describe(*line), [round(each, 4) for each in seconds]] for line, seconds in lines],
            "worker_lines": [[*self._describe(*line), round(n, 4)] for line, n in loop.worker_lines.most_common(4)],
            "at": [*self._describe(*loop.at[0]), PHASES[loop.at[1]]],
            "batch": self._hooks.calls.batch(),
            "facts": dict(loop.facts),
        }
        return [Loop(round(loop.start, 4), round(loop.end, 4), place, text, values | loop.memory.values)]

    def _describe(self, file: str, line: int) -> list[str]:
        return describe(file, line, self._cell_number)
