"""The loss and the measures of one batch, wherever the last stage runs."""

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
from dlnb.pipeline.metrics.concat_batches import Part
from dlnb.pipeline.metrics.loss_and_accuracy import Score
from dlnb.pipeline.metrics.user_metrics import MetricAccumulator
from dlnb.pipeline.runtime.forward_backward import Forward
from dlnb.pipeline.runtime.stage import StageContext


def guarded_loss(
    objective: Objective, conditions: StageContext, device: torch.device, key: object, first: int = 0
) -> Callable[[int, Any, Any], Tensor]:
    def loss(part: int, output: Any, target: Any) -> Tensor:
        conditions.statistics.at(len(conditions.draws.guards) - 1, first + part)  # It may call the model.
        with autocast(device, conditions.precision), conditions.draws.guard_loss((key, first + part), device):
            value = objective(output, target)
        conditions.statistics.at(None, part)
        return value

    return loss


class EvalTarget(NamedTuple):
    """What some outputs are judged by."""

    target: Any
    rows: int
    items: float  # That the loss averages.


def marks(objective: Objective, batch: Batch, chunks: list[Batch], measured: bool) -> list[EvalTarget]:
    """A metric sees whole batches, so that it doesn't depend on the chunks, unless the outputs can't be joined."""
    parts = chunks if objective.is_own or (objective.splits and not measured) else [batch]
    return [EvalTarget(part.target, part.rows, objective.count(part)) for part in parts]


class Evaluator:
    """Lives for one validation."""

    def __init__(self, objective: Objective, metrics: dict[str, Any], device: torch.device, step: int) -> None:
        self._score, self._tally, self._device, self._step = (
            Score(objective),
            MetricAccumulator(metrics, device),
            device,
            step,
        )
        self.when = validating(step)

    def add(self, forward: Forward, marked: list[EvalTarget], conditions: StageContext, key: object) -> None:
        device, parts = self._device, itertools.count()

        def add(part: EvalTarget, output: Any) -> None:
            target = map_tensors(lambda tensor: tensor.detach().to(device), part.target)
            guard = conditions.draws.guard_loss((key, next(parts)), device)
            with located(f"in the loss, {self.when}"), autocast(device, conditions.precision), guard:
                self._score.add(output, target, part.items)
            with located(f"in a metric, {self.when}"):
                self._tally.add(Part(output, target, part.rows, part.items, self._score.padding))

        if len(marked) > 1:
            forward.outputs(lambda chunk, output: add(marked[chunk], output), grad=False)
        else:
            add(marked[0], join(forward.outputs(lambda _, output: output, grad=False)))

    def result(self) -> Validated:
        with located(f"in a metric, {self.when}"), torch.no_grad():
            measures = self._tally.result()
        return Validated(self._step, self._score.result() | measures, self._score.matrix.shown())


def validating(step: int) -> str:
    return f"in the validation after step {step}"
