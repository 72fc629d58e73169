"""One set of hooks, shared by all profiles that are open. The last to close removes it."""

import os
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from time import perf_counter
from typing import Any, Protocol

from dlnb.core import broadcast, events
from dlnb.core.errors import in_brief
from dlnb.core.patches import Patches
from dlnb.profiler.capture import cuda_stats, loop_start, step_counter, step_timer, torch_internals
from dlnb.profiler.capture.gpipe_events import Pipeline
from dlnb.profiler.capture.rank_usage import Ranks
from dlnb.profiler.capture.step_timer import Stepper
from dlnb.profiler.capture.torch_internals import compiled_graphs
from dlnb.profiler.store import records
from dlnb.profiler.store.records import Facts, Sample, Steps

_WINDOW = 3  # Steps that a closer look takes.
_OPS_AFTER, _SYNCS_AFTER = 2, 8  # Steps.


class Listener(Protocol):
    ops: bool
    deaf_to: set[int]  # The threads of runs whose steps are not its own.

    def take(self, record: Steps | Facts | Sample) -> None: ...


class _Hooks:
    def __init__(self) -> None:
        self.listeners: list[Listener] = []
        self.stepper = Stepper(self._step_ended)
        self._patches = Patches()
        self._look: ExitStack | None = None  # A closer look that is under way.
        self._look_ends = self._steps = 0
        self._rivals: set[int] = set()
        self._pipelines: dict[int, Pipeline] = {}  # By thread.
        self._ranks = Ranks()
        self._forward: Any = None
        self._clock: cuda_stats.Clock | None = None
        self._graphs = compiled_graphs()
        self._overhead = 0.0  # Our own time within the step that is under way.
        self._operators: Any = None
        self._failed: dict[str, str] = {}

    def install(self) -> None:
        self._patches.enter_context(broadcast.listening(self._hear))
        for thread, started in broadcast.claims().items():
            self._claim(thread, started)
        for thread in self.stepper.muted - broadcast.claims().keys():  # It has ended meanwhile.
            self._release(thread)
        self._patches.when_imported("torch", self._hook_torch)
        self._patches.when_imported("keras", self._hook_keras)

    def remove(self) -> None:
        self.stepper.owner, self.stepper.busy = 0, True  # Whoever still holds a hook finds it idle.
        self._patches.close()

    def pause(self) -> None:
        """Hands out all that is known. The time until the loop goes on belongs to no step."""
        if self.stepper.busy:
            return
        self.stepper.pause()
        self.stepper.counts = True
        self._end_look()
        if self._clock:
            with self._guard("GPU phases"):
                self._hand_out(*self._clock.finished(0))
        if self._operators:
            (operators, steps), self._operators = self._operators, None
            with self._guard("Operators"):
                self._tell({"ops": operators.tables(steps)} if steps else {})
        self._steps = 0

    def _hook_torch(self) -> None:
        with self._guard("Steps"):
            from dlnb.profiler.capture import operators, torch_hooks

            run_in_steps = [torch_hooks, torch_internals, step_timer, step_counter, loop_start, cuda_stats, operators]
            torch_hooks.never_compile([*run_in_steps, records, sys.modules[__name__]])
            begun: list[Any] = []
            self._rivals = operators.users_profilers(self._patches)
            torch_hooks.hook_steps(self._patches, self.stepper, self._tell, begun)
            self._forward = torch_hooks.Forward(self.stepper)
            with self._guard("Calls of modules"):
                self._forward.install(self._patches)
            with self._guard("DataLoaders"):
                torch_hooks.hook_loaders(self._patches, self.stepper, self._tell, begun)

    def _hook_keras(self) -> None:
        with self._guard("Keras steps"):
            from dlnb.profiler.capture import keras_hooks

            keras_hooks.install(self._patches, self.stepper, self._tell)

    def _hear(self, event: object) -> None:
        thread = threading.get_ident()
        if isinstance(event, broadcast.Claimed):
            if thread == self.stepper.owner:
                self.stepper.pause()
            self._claim(thread, event.started) if event.claimed else self._release(thread)
        elif isinstance(event, events.Used):
            self._hand_out(*self._ranks.hear(event))
        elif (pipeline := self._pipelines.get(thread)) and any(thread not in each.deaf_to for each in self.listeners):
            pipeline.hear(event)

    def _claim(self, thread: int, started: events.Started | None) -> None:
        self.stepper.muted.add(thread)
        if started:
            self._pipelines[thread] = Pipeline(started, self._step_ended, self._tell)

    def _release(self, thread: int) -> None:
        self.stepper.muted.discard(thread)
        self._pipelines.pop(thread, None)
        for listener in self.listeners:
            listener.deaf_to.discard(thread)  # Another thread may get its number.

    def _step_ended(self, step: Steps) -> None:
        graphs = compiled_graphs()
        if self._look or self._overhead or graphs != self._graphs:
            aside = step.seconds if self._look else min(step.seconds, step.aside + self._overhead)
            longest = (step.seconds - aside) / max(1, step.steps)
            step = step._replace(aside=aside, longest=longest, compiles=max(0, graphs - self._graphs))
            self._graphs, self._overhead = graphs, 0.0
        if self._clock and not self.stepper.muted:
            with self._guard("GPU phases"):
                self._hand_out(*self._clock.end(step))
        else:
            self._hand_out(step)
        before, self._steps = self._steps, self._steps + step.steps
        if before < self._steps and (before <= _SYNCS_AFTER or self._look):
            start = perf_counter()
            self._look_closer(before)
            self._overhead = perf_counter() - start

    def _look_closer(self, before: int) -> None:
        if "torch" in sys.modules:
            self._tell({"threads": sys.modules["torch"].get_num_threads()})
        if self._steps >= self._look_ends:
            self._end_look()
        on_gpu = None if self.stepper.muted else cuda_stats.started()
        if on_gpu and not self._clock and "GPU phases" not in self._failed:
            with self._guard("GPU phases"):
                self._clock = cuda_stats.Clock(on_gpu)
                self.stepper.clock = self
        if self._look:
            return
        self._look_ends = self._steps + _WINDOW
        if before < _OPS_AFTER <= self._steps and self._forward and any(each.ops for each in self.listeners):
            with self._guard("Operators"):
                self._time_operators()
        elif before < _SYNCS_AFTER <= self._steps and on_gpu:
            with self._guard("Waits for the GPU"):
                self._count_syncs(on_gpu)

    def mark(self, ended: int) -> None:
        try:
            if self._clock:
                self._clock.mark(ended)
        except RuntimeError as error:  # The device has failed, and the user's own next call will say so.
            self._fail("GPU phases", error)

    def _time_operators(self) -> None:
        from dlnb.profiler.capture.operators import Operators

        operators, first = Operators(bool(self._rivals)), self._steps

        def stop() -> None:
            self._forward.label = None
            operators.stop()
            self._operators = operators, self._steps - first

        self._forward.label, self._look = operators.label, ExitStack()
        self._look.callback(stop)

    def _count_syncs(self, on_gpu: Any) -> None:
        lines: Counter[tuple[str, str]] = Counter()
        first, self._look = self._steps, ExitStack()

        def report() -> None:
            if steps := self._steps - first:
                self._tell({"syncs": [[*line, count / steps] for line, count in lines.most_common(5)]})

        self._look.callback(report)
        self._look.enter_context(cuda_stats.counting_syncs(on_gpu, lines))

    def _end_look(self) -> None:
        if self._look:
            look, self._look = self._look, None
            with self._guard("A closer look"):
                look.close()

    def _hand_out(self, *new: Steps | Facts | Sample) -> None:
        for listener in self.listeners:
            if not (listener.deaf_to and threading.get_ident() in listener.deaf_to):
                for record in new:
                    listener.take(record)

    def _tell(self, facts: dict[str, Any]) -> None:
        self._hand_out(Facts(facts))

    @contextmanager
    def _guard(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._fail(name, error)

    def _fail(self, name: str, error: Exception) -> None:
        if name == "GPU phases":
            self._clock = self.stepper.clock = None
        self._failed[name] = in_brief(error)
        self._tell({"unhooked": dict(self._failed)})


_open: _Hooks | None = None
_lock = threading.RLock()


@contextmanager
def listening(listener: Listener) -> Iterator[Callable[[], None]]:
    """Gives a function that hands out all that is known so far."""
    global _open
    with _lock:
        first = _open is None
        hooks = _open = _open or _Hooks()
        hooks.pause()
        hooks.listeners = [*hooks.listeners, listener]
    try:
        if first:
            hooks.install()
        yield hooks.pause
    finally:
        with _lock:
            try:
                hooks.pause()
            finally:
                hooks.listeners = [each for each in hooks.listeners if each is not listener]
                if not hooks.listeners:
                    hooks.remove()
                    _open = None


def _in_child() -> None:
    global _open, _lock
    if _open:
        _open.remove()
    _open, _lock = None, threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_child)
