"""Turns the chunks' outputs into the batch's loss, and into the gradients that each backward pass starts with."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dlnb.core.errors import BrokenRule
from dlnb.pipeline.common.autograd_graphs import Gradients
from dlnb.pipeline.common.torch_internals import Term, loss_terms
from dlnb.pipeline.common.trees import detach, map_tensors, tensors
from dlnb.pipeline.data.batch import Batch, join
from dlnb.pipeline.loss import builtin_losses, verify_count
from dlnb.pipeline.loss.objective import Objective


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


class ChunkLosses:
    def __init__(self, targets: LossTargets, scale: float, loss: Callable[[int, Any, Any], Tensor]) -> None:
        """`loss(part, output, target)` computes the loss. The gradients are those of `scale` times the batch's loss."""
        self.targets, self._scale, self._loss = targets, scale, loss
        self.terms: list[list[Term]] = []
        self.title = "the loss" + targets.whole * " of the chunks' joined outputs"
        self._values: dict[int, Tensor] = {}
        self._outputs: list[Any] = []  # For a whole-batch loss: each chunk's output, detached from its graph.

    def lacks_outputs(self, chunks: int) -> bool:
        return self.targets.whole and len(self._outputs) < chunks

    def gather(self, output: Any) -> None:
        self._outputs.append(map_tensors(detach, output))

    def start(self, chunk: int, output: Any) -> tuple[list[Tensor], Gradients]:
        """The roots of the chunk's backward pass, and their gradients."""
        if self.targets.whole:
            if not self._values:
                torch.autograd.backward(*self._loss_and_gradient(0, join(self._outputs)))
            leaves, self._outputs[chunk] = tensors(self._outputs[chunk]), None
            return tensors(output), [leaf.grad for leaf in leaves]
        if self.targets.verify_weights:
            self.terms.append(list(loss_terms(builtin_losses.models_own_loss(output, None).grad_fn)))
        if not self.targets.weights[chunk]:
            roots = [] if self.targets.own else tensors(output)  # The model's own loss is NaN here: a mean of no items.
            return roots, [torch.zeros_like(root) for root in roots]
        return self._loss_and_gradient(chunk, output)

    def value(self) -> float:
        return sum(self.targets.weights[part] * value.item() for part, value in self._values.items())

    def _loss_and_gradient(self, part: int, output: Any) -> tuple[list[Tensor], Gradients]:
        value = self._loss(part, output, self.targets.targets[part])
        if not value.requires_grad:
            raise BrokenRule("The loss has no gradient. Something in the model or the loss detaches it.")
        self._values[part] = value.detach()
        return [value], [torch.full_like(value, self.targets.weights[part] * self._scale)]
