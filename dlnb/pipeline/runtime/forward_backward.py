"""Runs one batch through the stages, with each thread or process following its part of the schedule."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from dlnb.pipeline.common.autograd_graphs import Gradients
from dlnb.pipeline.common.error_notes import locate, located
from dlnb.pipeline.common.torch_internals import Term, loss_terms
from dlnb.pipeline.common.trees import detach, map_tensors, tensors
from dlnb.pipeline.data.batch import Batch, join
from dlnb.pipeline.loss import builtin_losses, verify_count
from dlnb.pipeline.loss.objective import Objective
from dlnb.pipeline.plans import schedule
from dlnb.pipeline.plans.plan import Plan, recomputes
from dlnb.pipeline.plans.schedule import Schedule, Task
from dlnb.pipeline.runtime.device_copies import DeviceCopier
from dlnb.pipeline.runtime.stage import Stage
from dlnb.pipeline.runtime.timeline import Timeline
from dlnb.pipeline.split.blocks import Values


class Transport(Protocol):
    """Runs this process's part of a schedule, and carries activations and gradients from task to task."""

    def follow(self, tasks: Schedule, perform: Callable[[Task], None]) -> None: ...

    def send(self, lane: int, key: Task, item: Any, /) -> None: ...

    def receive(self, lane: int, key: Task, /) -> Any: ...


@dataclass(frozen=True)
class LossTargets:
    """How the chunks' outputs become the loss."""

    targets: list[Any]  # One for each chunk, or a single target if `whole`.
    weights: list[float]
    own: bool  # The model returns its loss.
    whole: bool  # The loss is computed once, on the joined outputs of all chunks.
    verify_weights: bool  # Check `weights` against what the model's own loss really divides by.

    @classmethod
    def of(cls, objective: Objective, batch: Batch, chunks: list[Batch], weights: list[float] | None) -> "LossTargets":
        whole = len(chunks) > 1 and not objective.splits
        targets = [None if objective.is_own else part.target for part in ([batch] if whole else chunks)]
        verify_weights = len(chunks) > 1 and objective.own_count is not None and not objective.is_sum
        return cls(
            targets, [1.0] if whole else weights or objective.weights(chunks), objective.is_own, whole, verify_weights
        )

    def correction(self, terms: list[list[Term]]) -> list[float] | None:
        return verify_count.correction(self.weights, terms) if self.verify_weights else None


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
    """Adds the gradients of `scale` times the batch's loss to the weights."""

    def __init__(self, context: StepContext, inputs: list[Values], targets: LossTargets, scale: float) -> None:
        super().__init__(context, inputs)
        self._scale, self._own, self._whole, self._weights = scale, targets.own, targets.whole, targets.weights
        self._verify_weights = targets.verify_weights
        self.terms: list[list[Term]] = []
        self._targets = [context.copier.send(target, context.stages[-1].device) for target in targets.targets]
        self._losses: dict[int, Tensor] = {}
        self._outputs: list[Any] = []  # For a whole-batch loss: each chunk's output, detached from its graph.

    def run(self, loss: Callable[[int, Any, Any], Tensor], rewind: Callable[[], None]) -> float:
        """`loss(chunk, output, target)` is the objective; `rewind` undoes an extra forward pass."""
        self._loss = loss
        if self._whole and self._context.plan.schedule != "gpipe":
            # The first backward pass comes before the last forward pass, and the loss needs them all.
            self._outputs = self.outputs(lambda _, output: output, grad=True)
            rewind()
        actions = {
            "forward": self._forward,
            "recompute": self._recompute,
            "backward": self._backward,
            "weights": self._weight_gradients,
        }
        self._follow(self._tasks, lambda task: actions[task.action](task), True)
        return sum(self._weights[part] * value.item() for part, value in self._losses.items())

    def _forward(self, task: Task) -> None:
        stage, inputs = self._context.stages[task.stage], self._receive(task)
        keep = not recomputes(self._context.plan.recompute, task.chunk, len(self._inputs))
        gathering = task.stage == self._last and self._whole and len(self._outputs) < len(self._inputs)
        if task.stage == self._last and not keep and not gathering:
            stage.postpone(task.chunk, inputs)
            return
        start = self._context.timeline.now(task.stage)
        values = stage.forward(task.chunk, inputs, keep)
        if gathering:
            self._outputs.append(map_tensors(detach, values["output"]))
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
            with located(self._place(task.stage, "the loss" + self._whole * " of the chunks' joined outputs")):
                roots, gradients = self._from_loss(task.chunk, stage.outputs(task.chunk)["output"])
            stage.record_memory(task.chunk, *roots)
        split_backward = self._context.plan.schedule == "zero-bubble"
        self._send_on(task, stage.backward(task.chunk, roots, gradients, split_backward), start)

    def _weight_gradients(self, task: Task) -> None:
        start = self._context.timeline.now(task.stage)
        self._context.stages[task.stage].weights(task.chunk)
        self._context.timeline.add(task.stage, task.action, task.chunk, start)

    def _from_loss(self, chunk: int, output: Any) -> tuple[list[Tensor], Gradients]:
        if self._whole:
            if not self._losses:
                torch.autograd.backward(*self._loss_and_gradient(0, join(self._outputs)))
            leaves, self._outputs[chunk] = tensors(self._outputs[chunk]), None
            return tensors(output), [leaf.grad for leaf in leaves]
        if self._verify_weights:
            self.terms.append(list(loss_terms(builtin_losses.models_own_loss(output, None).grad_fn)))
        if not self._weights[chunk]:
            roots = [] if self._own else tensors(output)  # The model's own loss is NaN here: a mean of no items.
            return roots, [torch.zeros_like(root) for root in roots]
        return self._loss_and_gradient(chunk, output)

    def _loss_and_gradient(self, part: int, output: Any) -> tuple[list[Tensor], Gradients]:
        value = self._loss(part, output, self._targets[part].open())
        if not value.requires_grad:
            raise RuntimeError("The loss has no gradient. Something in the model or the loss detaches it.")
        self._losses[part] = value.detach()
        return [value], [torch.full_like(value, self._weights[part] * self._scale)]
