"""Computes the loss and the metrics of a batch, in the process that runs the last stage."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dlnb.core.events import Validated
from dlnb.pipeline.common.devices import autocast
from dlnb.pipeline.common.error_notes import located
from dlnb.pipeline.common.trees import map_tensors
from dlnb.pipeline.data.batch import Batch, join
from dlnb.pipeline.loss.objective import Objective
from dlnb.pipeline.metrics.concat_batches import BatchOutputs
from dlnb.pipeline.metrics.loss_and_accuracy import LossAndAccuracy
from dlnb.pipeline.metrics.metrics_argument import MetricAccumulator
from dlnb.pipeline.runtime.forward_backward import Forward
from dlnb.pipeline.runtime.stage import StageContext


def loss_with_rng(
    objective: Objective, context: StageContext, device: torch.device, key: object, first: int = 0
) -> Callable[[int, Any, Any], Tensor]:
    def loss(part: int, output: Any, target: Any) -> Tensor:
        context.statistics.at(len(context.rng.rng_modes) - 1, first + part)  # The loss may call the model.
        with autocast(device, context.precision), context.rng.guard_loss((key, first + part), device):
            value = objective(output, target)
        context.statistics.at(None, part)
        return value

    return loss


class EvalTarget(NamedTuple):
    """The target for the outputs of one chunk, or of a whole batch."""

    target: Any
    rows: int
    items: float  # How many items the loss averages.


def eval_targets(objective: Objective, batch: Batch, chunks: list[Batch], has_metrics: bool) -> list[EvalTarget]:
    """Metrics get the whole batch, so that chunks don't affect them, unless the model returns its own loss."""
    parts = chunks if objective.is_own or (objective.splits and not has_metrics) else [batch]
    return [EvalTarget(part.target, part.rows, objective.count(part)) for part in parts]


class Evaluator:
    """Accumulates the loss and the metrics over one validation."""

    def __init__(self, objective: Objective, metrics: dict[str, Any], device: torch.device, step: int) -> None:
        self._score, self._metrics = LossAndAccuracy(objective), MetricAccumulator(metrics, device)
        self._device, self._step, self.when = device, step, validating(step)

    def add(self, forward: Forward, targets: list[EvalTarget], context: StageContext, key: object) -> None:
        device, parts = self._device, itertools.count()

        def add(part: EvalTarget, output: Any) -> None:
            target = map_tensors(lambda tensor: tensor.detach().to(device), part.target)
            guard = context.rng.guard_loss((key, next(parts)), device)
            with located(f"in the loss, {self.when}"), autocast(device, context.precision), guard:
                self._score.add(output, target, part.items)
            with located(f"in a metric, {self.when}"):
                self._metrics.add(BatchOutputs(output, target, part.rows, part.items, self._score.padding))

        if len(targets) > 1:
            forward.outputs(lambda chunk, output: add(targets[chunk], output), grad=False)
        else:
            add(targets[0], join(forward.outputs(lambda _, output: output, grad=False)))

    def result(self) -> Validated:
        with located(f"in a metric, {self.when}"), torch.no_grad():
            metrics = self._metrics.result()
        return Validated(self._step, self._score.result() | metrics, self._score.matrix.result())


def validating(step: int) -> str:
    return f"in the validation after step {step}"
