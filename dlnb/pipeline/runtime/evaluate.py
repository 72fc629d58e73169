"""Computes the loss and the metrics of a batch, in the process that runs the last stage."""

import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch

from dlnb.core.events import Validated
from dlnb.pipeline.common.error_notes import located
from dlnb.pipeline.common.trees import map_tensors
from dlnb.pipeline.data.batch import Batch, join
from dlnb.pipeline.loss import builtin_losses
from dlnb.pipeline.loss.objective import Objective
from dlnb.pipeline.metrics.concat_batches import BatchOutputs
from dlnb.pipeline.metrics.loss_and_accuracy import LossAndAccuracy
from dlnb.pipeline.metrics.metrics_argument import MetricAccumulator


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
        self.parts = 0  # How many outputs have been added.
        self._objective, self._device, self._step, self.when = objective, device, step, validating(step)

    def add(
        self,
        forward: Callable[[Callable[[int, Any], Any]], list[Any]],
        targets: list[EvalTarget],
        in_loss: Callable[[int], AbstractContextManager[Any]],
    ) -> None:
        """`forward(finish)` returns `finish(chunk, output)` for each chunk. `in_loss(part)` is the loss's context."""
        loss, parts = self._objective.loss, itertools.count()

        def add(part: EvalTarget, output: Any) -> None:
            target, items = map_tensors(lambda tensor: tensor.detach().to(self._device), part.target), part.items
            # Without a trial, it is the output that first shows whether the loss is a mean over labels.
            if not self._objective.loss_count and builtin_losses.splits(loss, builtin_losses.logits(output), target):
                items = builtin_losses.count(loss, target)
            with located(f"in the loss, {self.when}"), in_loss(next(parts)):
                self._score.add(output, target, items)
            self.parts += 1
            with located(f"in a metric, {self.when}"):
                self._metrics.add(BatchOutputs(output, target, part.rows, items, self._score.padding))

        if len(targets) > 1:
            forward(lambda chunk, output: add(targets[chunk], output))
        else:
            add(targets[0], join(forward(lambda _, output: output)))

    def result(self) -> Validated:
        with located(f"in a metric, {self.when}"), torch.no_grad():
            metrics = self._metrics.result()
        return Validated(self._step, self._score.result() | metrics, self._score.matrix.result())


def validating(step: int) -> str:
    return f"in the validation after step {step}"
