"""Runs one batch through the stages, with each process following its part of the schedule."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from dlnb.pipeline.common.error_notes import locate, located
from dlnb.pipeline.common.trees import tensors
from dlnb.pipeline.distributed.rank.stage import Stage
from dlnb.pipeline.loss.chunk_losses import ChunkLosses
from dlnb.pipeline.plans import schedule
from dlnb.pipeline.plans.plan import Plan, recomputes
from dlnb.pipeline.plans.schedule import Schedule, Task
from dlnb.pipeline.runtime.device_copies import DeviceCopier
from dlnb.pipeline.runtime.timeline import Timeline
from dlnb.pipeline.split.blocks import Values


class Transport(Protocol):
    """Runs this process's part of a schedule, and carries activations and gradients from task to task."""

    def follow(self, tasks: Schedule, perform: Callable[[Task], None]) -> None: ...

    def send(self, lane: int, key: Task, item: Any, /) -> None: ...

    def receive(self, lane: int, key: Task, /) -> Any: ...


@dataclass(frozen=True)
class StepContext:
    plan: Plan
    stages: Sequence[Stage]
    transport: Transport
    copier: DeviceCopier
    timeline: Timeline
    when: str  # For errors: "at step 7".


class Forward:
    """Runs every chunk forward and keeps nothing but what `finish(chunk, output)` makes of it."""

    def __init__(self, context: StepContext, inputs: list[Values]) -> None:
        plan = context.plan
        self._context, self._last = context, plan.stages - 1
        self._inputs = [context.copier.send(values, context.stages[0].device) for values in inputs]
        self._tasks = schedule.build(plan.schedule, plan.stages, len(inputs), plan.lanes)

    def outputs(self, finish: Callable[[int, Any], Any], grad: bool) -> list[Any]:
        results = []

        def perform(task: Task) -> None:
            stage, inputs = self._context.stages[task.stage], self._receive(task)
            start = self._context.timeline.now(task.stage)
            values = stage.forward(task.chunk, inputs, keep=False)
            stage.forget(task.chunk)
            if task.stage == self._last:
                results.append(finish(task.chunk, values["output"]))
            self._send_on(task, values, start)

        self._follow(schedule.forward_only(self._tasks), perform, grad)
        return results

    def _follow(self, tasks: Schedule, perform: Callable[[Task], None], grad: bool) -> None:
        def located_task(task: Task) -> None:
            try:
                with torch.set_grad_enabled(grad):
                    perform(task)
            except Exception as error:
                block = self._context.stages[task.stage].running
                half = "forward" if task.action == "forward" else "backward"
                locate(error, self._place(task.stage, block.label if block else f"the {half} pass"))
                raise

        self._context.transport.follow(tasks, located_task)

    def _place(self, stage: int, part: str) -> str:
        return f"in stage {stage + 1} of {self._last + 1}, in {part}, {self._context.when}"

    def _receive(self, task: Task) -> Any:
        if task.action == "forward" and task.stage == 0:
            return self._inputs[task.chunk].open()
        return self._context.transport.receive(task.stage % len(self._tasks), task).open()

    def _send_on(self, task: Task, value: Any, start: Any) -> None:
        context = self._context
        context.timeline.add(task.stage, task.action, task.chunk, start)
        stage = task.stage + (1 if task.action == "forward" else -1)
        if 0 <= stage <= self._last:
            pending = context.copier.send(value, context.stages[stage].device)
            context.transport.send(stage % len(self._tasks), Task(task.action, stage, task.chunk), pending)


class Training(Forward):
    """Adds the gradients of the batch's loss to the weights."""

    def __init__(self, context: StepContext, inputs: list[Values], losses: ChunkLosses) -> None:
        super().__init__(context, inputs)
        self._losses = losses

    def run(self, rewind: Callable[[], None]) -> None:
        """`rewind` undoes an extra forward pass."""
        if self._losses.targets.whole and self._context.plan.schedule != "gpipe":
            # The first backward pass comes before the last forward pass, and the loss needs them all.
            self.outputs(lambda _, output: self._losses.gather(output), grad=True)
            rewind()
        actions = {
            "forward": self._forward,
            "recompute": self._recompute,
            "backward": self._backward,
            "weights": self._weight_gradients,
        }
        self._follow(self._tasks, lambda task: actions[task.action](task), True)

    def _forward(self, task: Task) -> None:
        stage, inputs = self._context.stages[task.stage], self._receive(task)
        keep = not recomputes(self._context.plan.recompute, task.chunk, len(self._inputs))
        gathering = task.stage == self._last and self._losses.lacks_outputs(len(self._inputs))
        if task.stage == self._last and not keep and not gathering:
            stage.postpone(task.chunk, inputs)
            return
        start = self._context.timeline.now(task.stage)
        values = stage.forward(task.chunk, inputs, keep)
        if gathering:
            self._losses.gather(values["output"])
        self._send_on(task, values, start)

    def _recompute(self, task: Task) -> None:
        stage, timeline = self._context.stages[task.stage], self._context.timeline
        if action := stage.missing(task.chunk):
            start = timeline.now(task.stage)
            stage.outputs(task.chunk)
            timeline.add(task.stage, action, task.chunk, start)

    def _backward(self, task: Task) -> None:
        stage, timeline = self._context.stages[task.stage], self._context.timeline
        self._recompute(task)  # First, so that it overlaps with the wait for the gradients.
        if task.stage < self._last:
            roots, gradients = tensors(stage.outputs(task.chunk)), self._receive(task)
            start = timeline.now(task.stage)
        else:
            start = timeline.now(task.stage)
            with located(self._place(task.stage, self._losses.title)):
                roots, gradients = self._losses.start(task.chunk, stage.outputs(task.chunk)["output"])
            stage.record_memory(task.chunk, *roots)
        split_backward = self._context.plan.schedule == "zero-bubble"
        self._send_on(task, stage.backward(task.chunk, roots, gradients, split_backward), start)

    def _weight_gradients(self, task: Task) -> None:
        start = self._context.timeline.now(task.stage)
        self._context.stages[task.stage].weights(task.chunk)
        self._context.timeline.add(task.stage, task.action, task.chunk, start)
