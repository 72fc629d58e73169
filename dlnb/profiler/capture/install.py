"""Installs one set of hooks, which all open profiles share, and passes the hooks' records to those profiles."""

import os
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from time import perf_counter
from typing import Any, Protocol

from dlnb.core import broadcast, events
from dlnb.core.errors import one_line
from dlnb.core.patches import Patches
from dlnb.profiler import torch_internals
from dlnb.profiler.capture import cuda_stats, loop_start, model_calls, step_counter, step_timer
from dlnb.profiler.capture.gpipe_events import PipelineSteps
from dlnb.profiler.capture.rank_usage import RankUsage
from dlnb.profiler.capture.step_timer import StepTimer
from dlnb.profiler.capture.worker_lines import WorkerLines
from dlnb.profiler.store import records
from dlnb.profiler.store.records import Facts, Sample, Steps
from dlnb.profiler.torch_internals import compiled_graphs

# An inspection is a costly measurement that lasts a few steps: timing operators, or counting syncs with the GPU.
_INSPECTED_STEPS = 3
_OPS_AFTER, _SYNCS_AFTER = 2, 8  # The number of steps after which each inspection begins.
_GPU_PHASES = "GPU phases"


class Listener(Protocol):
    ops: bool
    ignored_threads: set[int]  # The threads of background runs whose steps this profile leaves out.

    def take(self, record: Steps | Facts | Sample) -> None: ...


class Hooks:
    def __init__(self) -> None:
        self.listeners: list[Listener] = []
        self.timer = StepTimer(self._step_ended)
        self.calls, self.worker_lines = model_calls.ModelCalls(), WorkerLines()
        self._patches = Patches()
        self._inspection: ExitStack | None = None
        self._inspection_ends = self._steps = 0
        self._user_profilers: set[int] = set()  # The ids of the user's own torch profilers.
        self._pipelines: dict[int, PipelineSteps] = {}  # By thread.
        self._ranks = RankUsage()
        self._forward: Any = None
        self._gpu_timer: cuda_stats.GpuTimer | None = None
        self._graphs = compiled_graphs()
        self._overhead = 0.0  # Seconds that the profiler itself took in the current step.
        self._operators: Any = None
        self._failed: dict[str, str] = {}

    def install(self) -> None:
        self._patches.enter_context(broadcast.listening(self._on_event))
        for thread, started in broadcast.self_reporting_threads().items():
            self._claim(thread, started)
        for thread in self.timer.self_reporting - broadcast.self_reporting_threads().keys():  # Runs that just ended.
            self._release(thread)
        self._patches.when_imported("torch", self._hook_torch)
        self._patches.when_imported("keras", self._hook_keras)

    def remove(self) -> None:
        self.timer.owner, self.timer.busy = 0, True  # A hook that other code still holds now does nothing.
        self._patches.close()

    def pause(self) -> None:
        """Publishes all pending records. The time until the loop continues belongs to no step."""
        if self.timer.busy:
            return
        self.timer.pause()
        self.timer.counts_steps = True
        self._end_inspection()
        if self._gpu_timer:
            with self._optional(_GPU_PHASES):
                self._publish(*self._gpu_timer.finished(0))
        if self._operators:
            (operators, steps), self._operators = self._operators, None
            with self._optional(records.OPERATORS_PART):
                self._report({"ops": operators.tables(steps)} if steps else {})
        self._steps = 0
        self.calls.reset()

    def _hook_torch(self) -> None:
        with self._optional(records.STEPS_PART):
            from dlnb.profiler.capture import operators, torch_hooks

            run_in_steps = [torch_hooks, torch_internals, step_timer, step_counter, loop_start, cuda_stats, operators]
            torch_hooks.never_compile([*run_in_steps, records, sys.modules[__name__]])
            torch_hooks.never_compile([model_calls], nor_callees=True)
            new_loader: list[Any] = []
            self._user_profilers = operators.user_profilers(self._patches)
            torch_hooks.hook_steps(self._patches, self.timer, self.calls, self._report, new_loader)
            self._forward = torch_hooks.ForwardHook(self.timer, self.calls)
            with self._optional("Calls of modules"):
                self._forward.install(self._patches)
            with self._optional("DataLoaders"):
                torch_hooks.hook_loaders(
                    self._patches, self.timer, self.calls, self.worker_lines, self._report, new_loader
                )

    def _hook_keras(self) -> None:
        with self._optional("Keras steps"):
            from dlnb.profiler.capture import keras_hooks

            keras_hooks.install(self._patches, self.timer, self._report)

    def _on_event(self, event: object) -> None:
        thread = threading.get_ident()
        if isinstance(event, broadcast.ReportsOwnSteps):
            if thread == self.timer.owner:
                self.timer.pause()
            self._claim(thread, event.started) if event.claimed else self._release(thread)
        elif isinstance(event, events.Used):
            self._publish(*self._ranks.on_event(event))
        elif isinstance(event, broadcast.RankSteps):
            self._publish(*self._ranks.on_steps(event))
        elif isinstance(event, broadcast.CallBegins):
            event.observers.append("dlnb.profiler.capture.rank_steps:reporting")
        elif (pipeline := self._pipelines.get(thread)) and self._listeners_of(thread):
            pipeline.on_event(event)

    def _claim(self, thread: int, started: events.Started | None) -> None:
        self.timer.self_reporting.add(thread)
        if started:
            self._pipelines[thread] = PipelineSteps(started, self._step_ended, self._report)

    def _release(self, thread: int) -> None:
        self.timer.self_reporting.discard(thread)
        self._pipelines.pop(thread, None)
        for listener in self.listeners:
            listener.ignored_threads.discard(thread)  # A later thread may get the same id.

    def _step_ended(self, step: Steps) -> None:
        graphs, calls = compiled_graphs(), self.calls
        if (calls.observers or calls.jobs) and step.steps and not self.timer.self_reporting:
            calls.tell("on_step", step.phases)
            if calls.model() is None:  # The model is a plain function, so no forward pass will run the jobs.
                self.timer.leave_out(calls.run_jobs, None)
        if self._inspection or self._overhead or graphs != self._graphs:
            aside = step.seconds if self._inspection else min(step.seconds, step.aside + self._overhead)
            longest = (step.seconds - aside) / max(1, step.steps)
            step = step._replace(aside=aside, longest=longest, compiles=max(0, graphs - self._graphs))
            self._graphs, self._overhead = graphs, 0.0
        if self._gpu_timer and not self.timer.self_reporting:
            with self._optional(_GPU_PHASES):
                self._publish(*self._gpu_timer.end(step))
        else:
            self._publish(step)
        before, self._steps = self._steps, self._steps + step.steps
        if before < self._steps and (before <= _SYNCS_AFTER or self._inspection):
            start = perf_counter()
            self._inspect(before)
            self._overhead = perf_counter() - start

    def _inspect(self, before: int) -> None:
        if "torch" in sys.modules:
            self._report({"threads": sys.modules["torch"].get_num_threads()})
        if self._steps >= self._inspection_ends:
            self._end_inspection()
        cuda = None if self.timer.self_reporting else cuda_stats.started()
        if cuda and not self._gpu_timer and _GPU_PHASES not in self._failed:
            with self._optional(_GPU_PHASES):
                self._gpu_timer = cuda_stats.GpuTimer(cuda)
                self.timer.mark_gpu = self._mark_gpu
        if self._inspection:
            return
        self._inspection_ends = self._steps + _INSPECTED_STEPS
        if before < _OPS_AFTER <= self._steps and self._forward and any(each.ops for each in self.listeners):
            with self._optional(records.OPERATORS_PART):
                self._time_operators()
        elif before < _SYNCS_AFTER <= self._steps and cuda:
            with self._optional("Waits for the GPU"):
                self._count_syncs(cuda)

    def _mark_gpu(self, ended: int) -> None:
        try:
            if self._gpu_timer:
                self._gpu_timer.mark(ended)
        except RuntimeError as error:  # The device has failed, and the user's own next call will say so.
            self._fail(_GPU_PHASES, error)

    def _time_operators(self) -> None:
        from dlnb.profiler.capture.operators import OperatorProfiler

        operators, first = OperatorProfiler(bool(self._user_profilers)), self._steps

        def stop() -> None:
            self._forward.label = None
            operators.stop()
            self._operators = operators, self._steps - first

        self._forward.label, self._inspection = operators.label, ExitStack()
        self._inspection.callback(stop)

    def _count_syncs(self, cuda: Any) -> None:
        lines: Counter[tuple[str, str]] = Counter()
        first, self._inspection = self._steps, ExitStack()

        def report() -> None:
            if steps := self._steps - first:
                self._report({"syncs": [[*line, count / steps] for line, count in lines.most_common(5)]})

        self._inspection.callback(report)
        self._inspection.enter_context(cuda_stats.counting_syncs(cuda, lines))

    def _end_inspection(self) -> None:
        if self._inspection:
            inspection, self._inspection = self._inspection, None
            with self._optional("Operators or waits for the GPU"):
                inspection.close()

    def _publish(self, *new: Steps | Facts | Sample) -> None:
        for listener in self._listeners_of(threading.get_ident()):
            for record in new:
                listener.take(record)

    def _listeners_of(self, thread: int) -> list[Listener]:
        return [each for each in self.listeners if thread not in each.ignored_threads]

    def _report(self, facts: dict[str, Any]) -> None:
        self._publish(Facts(facts))

    @contextmanager
    def _optional(self, name: str) -> Iterator[None]:
        """If the block fails, the user's code goes on, and the recording says that the part `name` is unavailable."""
        try:
            yield
        except Exception as error:
            self._fail(name, error)

    def _fail(self, name: str, error: Exception) -> None:
        if name == _GPU_PHASES:
            self._gpu_timer = self.timer.mark_gpu = None
        self._failed[name] = one_line(error)
        self._report({"unhooked": dict(self._failed)})


_installed: Hooks | None = None
_lock = threading.RLock()


@contextmanager
def listening(listener: Listener) -> Iterator[Hooks]:
    """Passes records to `listener` during the block."""
    global _installed
    with _lock:
        first = _installed is None
        hooks = _installed = _installed or Hooks()
        hooks.pause()
        hooks.listeners = [*hooks.listeners, listener]
    try:
        if first:
            hooks.install()
        yield hooks
    finally:
        with _lock:
            try:
                hooks.pause()
            finally:
                hooks.listeners = [each for each in hooks.listeners if each is not listener]
                if not hooks.listeners:
                    hooks.remove()
                    hooks.worker_lines.close()
                    _installed = None


def _in_child() -> None:
    global _installed, _lock
    if _installed:
        _installed.remove()
        _installed.worker_lines.in_child()
    _installed, _lock = None, threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_child)
