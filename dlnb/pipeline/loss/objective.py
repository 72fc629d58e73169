"""Computes the loss from the model's outputs, and weights the chunks so that they add up to the whole batch's loss."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dlnb.core.errors import BadType, BadValue
from dlnb.machine.memory import is_out_of_memory
from dlnb.pipeline.data.batch import Batch, join
from dlnb.pipeline.loss import builtin_losses
from dlnb.pipeline.loss.infer_count import Count

_NEAR = 8  # Rows.
_MOST_SHOWN = 6  # Items of an output or a target, in an error.


@dataclass(frozen=True)
class Objective:
    loss: builtin_losses.Loss
    loss_count: Callable[[Any], Any] | None = None
    splits: bool = False  # If not, the loss sees the joined outputs of all chunks.
    own_count: Count | None = None  # For a model that returns its own loss, unless `loss_count` is given.

    def __call__(self, output: Any, target: Any) -> Tensor:
        output = builtin_losses.logits(output) if builtin_losses.is_builtin(self.loss) else output
        try:
            value = self.loss(output, target)
        except Exception as error:
            if not (self.is_own or is_out_of_memory(error)):
                error.add_note(f"dlnb: the loss got the output {_shapes(output)} and the target {_shapes(target)}.")
            raise
        if not isinstance(value, Tensor):
            raise BadType(f"`loss` must return a tensor with one number; it returned a {type(value).__name__}.")
        if value.numel() != 1:
            raise BadValue(f"`loss` returned the shape {tuple(value.shape)}. Reduce it, with .mean() or .sum().")
        return value.reshape(()) if value.dim() else value

    @property
    def is_own(self) -> bool:
        return self.loss is builtin_losses.models_own_loss

    @property
    def is_custom(self) -> bool:
        """Whether the loss is the user's code, outside the model."""
        return not self.is_own and not builtin_losses.is_builtin(self.loss)

    @property
    def is_sum(self) -> bool:
        if self.own_count:
            return self.own_count.is_sum
        return builtin_losses.is_builtin(self.loss) and getattr(self.loss, "reduction", "") == "sum"

    def count(self, chunk: Batch) -> float:
        """How many items the loss averages in `chunk`."""
        if self.own_count:
            return self.own_count(chunk)
        if self.loss_count is None:
            return builtin_losses.count(self.loss, chunk.target) if self.splits else chunk.rows
        given = self.loss_count(chunk.raw)
        try:
            count = float(given)
        except (TypeError, ValueError, RuntimeError):
            count = math.nan
        if not 0 <= count < math.inf:
            raise BadValue(f"`loss_count` must return one number, zero or more; it returned {given!r:.80}.")
        return count

    def weights(self, chunks: list[Batch]) -> list[float]:
        """Each chunk's share of the batch's loss. A chunk with share zero is skipped, since its mean would be 0/0."""
        if len(chunks) == 1 or self.is_sum:
            return [1.0] * len(chunks)
        counts = [self.count(chunk) for chunk in chunks]
        total = sum(counts)
        # With nothing to average, the loss decides what that means, as in the plain loop.
        return [count / total if total else 1 / len(chunks) for count in counts]

    def telling_indices(self, batch: Batch, count: int) -> list[int]:
        """`count` rows from all over the batch. A row without labels shows nothing, so a near one replaces it."""
        found: list[int] = []
        for row in batch.spread(count):
            near = sorted(
                set(range(max(0, row - _NEAR), min(batch.rows, row + _NEAR))) - set(found), key=lambda n: abs(n - row)
            )
            found.append(next((each for each in near if self._labels(batch.take([each]))), near[0]))
        return found

    def telling_rows(self, batch: Batch, count: int) -> Batch:
        return batch if count >= batch.rows or not batch.cuttable else batch.take(self.telling_indices(batch, count))

    def shortened(self, parts: list[Batch]) -> list[Batch]:
        """`parts` with a short piece of each sequence, which still has labels. Empty if there is no such piece."""
        halves = [each for part in parts if (each := part.halves())]
        if len(halves) < len(parts):
            return []
        best = list(max(zip(*halves, strict=True), key=lambda side: min(map(self._labels, side))))
        return (self.shortened(best) or best) if min(map(self._labels, best)) > 1 else []

    def _labels(self, batch: Batch) -> int:
        target, ignored = batch.target, getattr(self.loss, "ignore_index", -100)
        return int((target != ignored).sum()) if isinstance(target, Tensor) and target.dtype is torch.int64 else 1

    def confirm(self, batch: Batch, outputs: list[Any]) -> None:
        """Refuse a `loss_count` by which the chunks, with these outputs, don't add up to `batch`."""
        chunks = batch.chunks(len(outputs))
        with torch.no_grad():
            whole = self(join(outputs), batch.target)
            values = [float(self(output, chunk.target)) for chunk, output in zip(chunks, outputs, strict=True)]
        self.compare(batch, float(whole), chunks, values, max(1e-4, 8 * torch.finfo(whole.dtype).eps))

    def compare(self, batch: Batch, whole: float, chunks: list[Batch], values: list[float], tolerance: float) -> None:
        summed = sum(weight * value for weight, value in zip(self.weights(chunks), values, strict=True) if weight)
        if math.isfinite(whole) and not math.isclose(whole, summed, rel_tol=tolerance, abs_tol=1e-7):
            raise BadValue(
                f"`loss_count` doesn't describe this loss: on {batch.rows} rows the loss is {whole:.6g}, "
                f"and its chunks add up to {summed:.6g}. Correct it, or leave it out to use the whole batch."
            )


def _shapes(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{'[ragged]' if value.is_nested else list(value.shape)}"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{name}: {_shapes(item)}" for name, item in list(value.items())[:_MOST_SHOWN]) + "}"
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_shapes, value[:_MOST_SHOWN]))}{', …' * (len(value) > _MOST_SHOWN)})"
    return type(value).__name__
