"""Checks that a batch's chunks give the gradients of the whole batch, and checks again when the model has changed.

Equal outputs are not enough: a backward pass or a term of the model's own loss can mix the rows too.
"""

import math
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dlnb.pipeline.common.autograd_graphs import in_this_thread, uneven_gradient
from dlnb.pipeline.common.compare_tensors import norm, tolerance
from dlnb.pipeline.common.devices import autocast, is_out_of_memory
from dlnb.pipeline.common.torch_internals import loss_terms, module_hooks
from dlnb.pipeline.common.trees import copied, tensors
from dlnb.pipeline.data.batch import Batch
from dlnb.pipeline.loss import builtin_losses, verify_count
from dlnb.pipeline.loss.objective import Objective
from dlnb.pipeline.model import attributes
from dlnb.pipeline.model.sandbox import sandboxed, zeros_randomised
from dlnb.pipeline.rng import generators
from dlnb.pipeline.rng.per_chunk import ConstantRandom
from dlnb.pipeline.split.blocks import call_across_devices

# A model whose settings never come to rest gets these checks at once, and then one in so many steps.
_FIRST_CHECKS, _STEPS_PER_CHECK = 32, 50
_NUMBERS = (int, float, np.floating, np.integer)


class ChunkGradients:
    """Runs the model's own forward and backward on a few rows: whole, and in two chunks."""

    def __init__(
        self, model: nn.Module, first: Batch, objective: Objective, min_rows: int, precision: torch.dtype | None
    ) -> None:
        """`at_step` takes it that `difference` finds nothing in the `first` batch, with the model as it is now."""
        self._model, self._objective, self._min_rows, self._precision = model, objective, min_rows, precision
        self._known = {self._settings(first): ""}  # What `difference` found, by the settings that it ran with.
        self._steps, self._latest = 0, ""

    def at_step(self, batch: Batch) -> str:
        """Like `difference`, but runs the model only if its settings or the form of the batch are new."""
        self._steps += 1
        settings = self._settings(batch)
        if settings not in self._known and len(self._known) < _FIRST_CHECKS + self._steps // _STEPS_PER_CHECK:
            self._model.zero_grad()  # The last step's gradients would take the room that the check needs.
            self._known[settings] = self.difference(batch)
        self._latest = self._known.get(settings, self._latest)
        return self._latest

    def difference(self, batch: Batch) -> str:
        """Why chunks change the gradients, as a clause for a message. Empty if they don't."""
        sample = batch.sample_rows(2 * self._min_rows)
        chunks = sample.chunks(2, self._min_rows)
        if len(chunks) < 2:
            return ""
        weights = {name: weight for name, weight in self._model.named_parameters() if weight.requires_grad}
        with self._trial():
            whole = self._roots(sample)
            gradients = [torch.ones_like(root) if self._objective.is_own else uneven_gradient(root) for root in whole]
            torch.autograd.backward(whole, gradients)
            sizes = {name: norm(weight.grad) for name, weight in weights.items() if weight.grad is not None}
            for name in sizes:  # The chunks then add up to zero, so no second set of gradients has to fit.
                weights[name].grad.neg_()  # type: ignore[union-attr]
            try:
                if not self._add_chunks(chunks, gradients):
                    return ""
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                return f"the model fails on a part of a batch ({type(error).__name__})"
            errors = {name: norm(weight.grad) for name, weight in weights.items() if weight.grad is not None}
        dtypes = [weight.dtype for weight in self._model.parameters() if weight.is_floating_point()]
        rounding = max(tolerance(dtype, cuda=False) for dtype in (*dtypes, self._precision or torch.float64))
        # Rounding can flip a ReLU, and many float64 models compute their norms in float32. In half precision, a
        # small gradient can be mostly rounding error, so it is compared on the scale of the largest.
        allowed = min(0.1, max(1e-5, 100 * rounding, 0.05 * torch.cuda.is_initialized()))
        floor = max(sizes.values(), default=0) / (1 if rounding > 0.01 else 100)
        wrong = [name for name, error in errors.items() if error > allowed * max(sizes.get(name, 0), floor)]
        return f"chunks give {wrong[-1]} another gradient than the whole batch does" if wrong else ""

    @contextmanager
    def _trial(self) -> Iterator[None]:
        with zeros_randomised(self._model), sandboxed(self._model), torch.enable_grad(), in_this_thread():
            for layer in self._model.modules():
                if isinstance(layer, nn.RNNBase):
                    layer.dropout = 0.0  # cuDNN's dropout can't be made constant.
            with generators.using(generators.capture()), ConstantRandom():
                yield

    def _roots(self, batch: Batch) -> list[Tensor]:
        """The model's own loss, or else its outputs. The user's loss is not called."""
        device = next(self._model.parameters()).device
        with generators.using(generators.capture()), autocast(device, self._precision):
            output = call_across_devices(self._model, copied(batch.arguments, device))["output"]
        if self._objective.is_own:
            output = self._objective(output, None)
        elif not self._objective.is_custom:
            output = builtin_losses.logits(output)
        return [tensor for tensor in tensors(output) if tensor.requires_grad]

    def _add_chunks(self, chunks: list[Batch], gradients: list[Tensor]) -> bool:
        """Adds the chunks' gradients as a step would. Returns False if a step would not use chunks for these rows."""
        roots = list(map(self._roots, chunks))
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

    def _settings(self, batch: Batch) -> Hashable:
        """What the user's code can switch on: attributes, variables, hooks, and the plain values in a batch."""
        values, kinds = [batch.raw], set()
        for module in self._model.modules():
            values.append(any(module_hooks(module)))
            if not type(module).__module__.startswith("torch.nn."):
                values += (*dict(attributes.plain(module)).values(), *module._buffers.values())
                kinds.add(type(module))
        for kind in sorted(kinds, key=id):
            values += (*vars(kind).values(), *dict(attributes.variables(kind.forward)).values())
        # This runs at every step, and layers share most of their values, such as a config.
        rounded = {key: _rounded(value) for key, value in dict(zip(map(id, values), values, strict=True)).items()}
        return hash(tuple(map(rounded.__getitem__, map(id, values))))


def _rounded(value: Any) -> object:
    """Numbers are rounded to a power of two, so an annealed weight is checked again each time it has doubled."""
    if isinstance(value, _NUMBERS):
        return bool(value > 0), bool(value < 0), math.frexp(value)[1]
    if isinstance(value, (dict, tuple)):
        items = value.values() if isinstance(value, dict) else value
        return tuple([_rounded(item) for item in items if isinstance(item, (*_NUMBERS, Tensor))])
    if isinstance(value, Tensor):
        return (value.dtype, value.dim()) if value.dim() or value.is_complex() else _rounded(value.item())
    if hasattr(value, "__dict__") and not callable(value) and not hasattr(value, "__spec__"):
        return _rounded(vars(value))  # Such as a config.
    return value if isinstance(value, str) else type(value)
