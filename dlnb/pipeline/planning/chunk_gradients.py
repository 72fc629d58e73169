"""Checks that a batch's chunks give the gradients of the whole batch, and checks again when the model has changed.

Equal outputs are not enough: a backward pass or a term of the model's own loss can mix the rows too.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from dlnb.pipeline.common.autograd_graphs import in_this_thread, uneven_gradient
from dlnb.pipeline.common.compare_tensors import norm, tolerance
from dlnb.pipeline.common.devices import autocast, is_out_of_memory
from dlnb.pipeline.common.torch_internals import loss_terms
from dlnb.pipeline.common.trees import copied, tensors
from dlnb.pipeline.data.batch import Batch
from dlnb.pipeline.loss import builtin_losses, verify_count
from dlnb.pipeline.loss.objective import Objective
from dlnb.pipeline.model import attributes
from dlnb.pipeline.model.batchnorm import CHANGED_BY_BATCH_NORM, batch_norms
from dlnb.pipeline.model.buffers import Buffers
from dlnb.pipeline.model.sandbox import WriteGuard, sandboxed, zeros_randomised
from dlnb.pipeline.planning.model_settings import Settings
from dlnb.pipeline.rng import generators
from dlnb.pipeline.rng.per_chunk import ConstantRandom
from dlnb.pipeline.split.blocks import call_across_devices


class ChunkGradients:
    """Runs the model's own forward and backward on a few rows: whole, and in two chunks."""

    def __init__(self, model: nn.Module, objective: Objective, min_rows: int, precision: torch.dtype | None) -> None:
        self._model, self._objective, self._min_rows, self._precision = model, objective, min_rows, precision
        self._known: dict[int, str] = {}  # What `difference` found, by the switches that it ran with.
        self._magnitudes: set[tuple[int, int, int]] = set()  # All that the model's numbers have had so far.

    def remember(self, settings: Settings, difference: str) -> None:
        self._known[settings.switches] = difference
        self._magnitudes |= settings.magnitudes

    def at_step(self, batch: Batch) -> str:
        """Like `difference`, but runs the model only if its settings or the form of the batch are new."""
        settings = Settings.of(self._model, batch)
        if not settings.magnitudes <= self._magnitudes:  # A term that was too small to show may show now.
            self._known = {switches: reason for switches, reason in self._known.items() if reason}
        if settings.switches not in self._known:
            self._model.zero_grad()  # The last step's gradients would take the room that the check needs.
            if (difference := self.difference(batch)) is not None:
                self.remember(settings, difference)
        return self._known.get(settings.switches, "")

    def difference(self, batch: Batch) -> str | None:
        """Why chunks change the gradients, as a clause. Empty if they don't, and None if these rows can't tell."""
        if batch_norms(self._model):
            return CHANGED_BY_BATCH_NORM
        if not batch.cuttable or batch.rows < 2 * self._min_rows:
            return None
        # The first and the last rows. Each part is cut from the batch, where a shared tensor can't be taken for rows.
        ends = [list(range(self._min_rows)), list(range(batch.rows - self._min_rows, batch.rows))]
        sample, chunks = batch.take(ends[0] + ends[1]), list(map(batch.take, ends))
        weights = {name: weight for name, weight in self._model.named_parameters() if weight.requires_grad}
        with self._trial() as write_guard:
            try:
                gradients = self._add_whole(self._roots(sample, write_guard))
                sizes = {name: norm(weight.grad) for name, weight in weights.items() if weight.grad is not None}
                for name in sizes:  # The chunks then add up to zero, so no second set of gradients has to fit.
                    weights[name].grad.neg_()  # type: ignore[union-attr]
                # The first call may have filled a cache, so only the changes of later calls count.
                buffers, before = Buffers(self._model.modules()), (write_guard.writes, attributes.counters(self._model))
                if not self._add_chunks(chunks, [self._roots(chunk, write_guard) for chunk in chunks], gradients):
                    return None
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                return f"the model fails on a part of a batch ({type(error).__name__})"
            if buffers.changed() or before != (write_guard.writes, attributes.counters(self._model)):
                return "the model changes its own tensors or attributes at every call"
            errors = {name: norm(weight.grad) for name, weight in weights.items() if weight.grad is not None}
        if not 0 < sum(sizes.values()) < math.inf:  # The rows have no labels, or half precision has overflowed.
            return None
        dtypes = [weight.dtype for weight in self._model.parameters() if weight.is_floating_point()]
        rounding = max(tolerance(dtype, cuda=False) for dtype in (*dtypes, self._precision or torch.float64))
        # Rounding can flip a ReLU, and many float64 models compute their norms in float32. In half precision, a
        # small gradient can be mostly rounding error, so it is compared on the scale of the largest.
        allowed = min(0.1, max(1e-5, 100 * rounding, 0.05 * torch.cuda.is_initialized()))
        floor = max(sizes.values(), default=0) / (1 if rounding > 0.01 else 100)
        wrong = [name for name, error in errors.items() if error > allowed * max(sizes.get(name, 0), floor)]
        return f"chunks give {wrong[-1]} another gradient than the whole batch does" if wrong else ""

    @contextmanager
    def _trial(self) -> Iterator[WriteGuard]:
        with sandboxed(self._model) as write_guard, zeros_randomised(self._model, write_guard):
            for layer in self._model.modules():
                if isinstance(layer, nn.RNNBase):
                    layer.dropout = 0.0  # cuDNN's dropout can't be made constant.
            with generators.using(generators.capture()), ConstantRandom(), torch.enable_grad(), in_this_thread():
                yield write_guard

    def _roots(self, batch: Batch, write_guard: WriteGuard) -> list[Tensor]:
        """The model's own loss, or else its outputs. The user's loss is not called."""
        device = next(self._model.parameters()).device
        with generators.using(generators.capture()), autocast(device, self._precision), write_guard:
            output = call_across_devices(self._model, copied(batch.arguments, device))["output"]
        if self._objective.is_own:
            output = self._objective(output, None)
        elif not self._objective.is_custom:
            output = builtin_losses.logits(output)
        return [tensor for tensor in tensors(output) if tensor.requires_grad]

    def _add_whole(self, roots: list[Tensor]) -> list[Tensor]:
        """Adds the gradients of all rows. Returns the gradients that the backward pass began with."""
        gradients = list(map(torch.ones_like if self._objective.is_own else uneven_gradient, roots))
        torch.autograd.backward(roots, gradients)
        return gradients

    def _add_chunks(self, chunks: list[Batch], roots: list[list[Tensor]], gradients: list[Tensor]) -> bool:
        """Adds the chunks' gradients as a step would. Returns False if a step would not use chunks for these rows."""
        if not self._objective.is_own:
            by_output = zip(gradients, zip(*roots, strict=True), strict=True)
            pieces = [gradient.split(list(map(len, parts))) for gradient, parts in by_output]
            for number, outputs in enumerate(roots):
                torch.autograd.backward(outputs, [each[number] for each in pieces])
            return True
        shares = self._objective.weights(chunks)
        if self._objective.own_count and not self._objective.is_sum:
            corrected = verify_count.correction(shares, [list(loss_terms(loss.grad_fn)) for (loss,) in roots])
            shares = shares if corrected is None else corrected
        for (loss,), share in zip(roots, shares, strict=False):
            if share:
                (share * loss).backward()
        return bool(shares)
