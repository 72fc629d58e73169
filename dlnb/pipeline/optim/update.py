"""Updates the weights: unscales the gradients, checks that they are finite, clips them, and steps the optimizer."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from dlnb.core.errors import NotFinite
from dlnb.pipeline.common import pages
from dlnb.pipeline.common.torch_internals import FOREACH, mark_stepped

# If gradients still overflow at this loss scale, the scale is not the cause.
_SMALLEST_SCALE = 2.0**-8
_FEW = 2**20  # Entries of gradients, which are then quicker to copy into one tensor than to go through.


@dataclass
class LossScale:
    """Follows the rule of torch's GradScaler, which itself can't tell a passing overflow from a lasting one."""

    value: float = 2.0**16
    good_steps: int = 0

    def overflowed(self) -> None:
        self.value, self.good_steps = self.value / 2, 0

    def succeeded(self) -> None:
        self.good_steps += 1
        if self.good_steps == 2000:
            self.value, self.good_steps = self.value * 2, 0


class GradientNorm(NamedTuple):
    norm: float
    not_finite_in: str | None  # The name of a weight whose gradient is not finite, if there is one.


def gradients_of(optimizer: Optimizer, names: dict[Tensor, str]) -> dict[str, Tensor]:
    weights = (weight for group in optimizer.param_groups for weight in group["params"])
    return {names.get(w, str(number)): _values(w) for number, w in enumerate(weights) if w.grad is not None}


def multiply(gradients: Iterable[Tensor], factor: float) -> None:
    for group in _by_device_and_dtype(gradients) if factor != 1 else ():
        if FOREACH.problem:
            for gradient in group:
                gradient.mul_(factor)
        else:
            FOREACH.multiply(group, factor)


def measure(named: dict[str, Tensor]) -> GradientNorm:
    norms_of = (lambda group: [each.norm() for each in group]) if FOREACH.problem else FOREACH.norms
    norms = [torch.stack(norms_of(group)) for group in _by_device_and_dtype(named.values())]
    norm = math.hypot(*(value for part in norms for value in part.tolist()))
    if math.isfinite(norm):
        return GradientNorm(norm, None)
    if not_finite_in := next((name for name, gradient in named.items() if not gradient.isfinite().all()), None):
        return GradientNorm(norm, not_finite_in)
    # Every gradient is finite, so only their squares overflowed.
    return GradientNorm(math.hypot(*(float(gradient.double().norm()) for gradient in named.values())), None)


def not_finite(named: dict[str, Tensor]) -> list[str]:
    """The names of the tensors that hold NaN or inf. A sum is quick, and finite only if all its terms are."""

    def is_finite(tensor: Tensor) -> bool:
        return all(part.sum().isfinite() or part.isfinite().all() for part in pages.in_parts(tensor))

    return [name for name, tensor in named.items() if not is_finite(tensor)]


@dataclass
class Updater:
    optimizer: Optimizer
    names: dict[Tensor, str]
    clip: float | None
    scale: LossScale | None

    def __post_init__(self) -> None:
        self.norm = math.nan  # Of the latest gradient, before clipping.
        self._grouped: list[int] = []  # The ids of the weights in `_groups`.
        self._groups: list[list[Tensor]] = []  # Weights whose gradients can be concatenated.

    def prepare(self, step: int) -> bool:
        """Unscale, check and clip the gradients. False if fp16 overflowed and the step is to be skipped."""
        if not (self.scale or self.clip) and self._are_finite():
            return True
        named = gradients_of(self.optimizer, self.names)
        multiply(named.values(), 1 / self.scale.value if self.scale else 1)
        factor = self.clip_factor(measure(named), step)
        multiply(named.values(), factor or 1)
        return factor is not None

    def clip_factor(self, size: GradientNorm, step: int) -> float | None:
        """The factor that clips gradients of this norm, or None if fp16 overflowed and the step is skipped."""
        self.norm = size.norm
        if size.not_finite_in is None:
            # As clip_grad_norm_ does.
            return 1.0 if self.clip is None else min(1.0, self.clip / (size.norm + 1e-6))
        if not self.scale or self.scale.value <= _SMALLEST_SCALE:
            raise NotFinite(f"The gradient of {size.not_finite_in} is not finite at step {step}.")
        self.scale.overflowed()
        mark_stepped(self.optimizer)
        return None

    def _are_finite(self) -> bool:
        """True if the gradients are small and finite. With hundreds of tiny ones, a norm for each takes too long."""
        weights = [weight for group in self.optimizer.param_groups for weight in group["params"]]
        if self._grouped != (ids := list(map(id, weights))):
            groups = defaultdict(list)
            are_few = sum(map(Tensor.numel, weights)) < _FEW and not any(map(Tensor.is_complex, weights))
            for weight in weights if are_few else ():
                groups[weight.dim(), weight.shape[1:], weight.dtype].append(weight)
            self._grouped, self._groups = ids, list(groups.values())
        total: Any = 0.0 if self._groups else math.nan
        try:
            for group in self._groups:
                if found := [each for weight in group if (each := weight.grad) is not None]:
                    entries = (torch.cat(found) if found[0].dim() else torch.stack(found)).flatten()
                    entries = entries.float() if entries.element_size() < 4 else entries
                    total = total + entries.dot(entries)
            self.norm = math.sqrt(total)
            return math.isfinite(self.norm)
        except (RuntimeError, TypeError):  # They are sparse, or on several devices.
            return False

    def apply(self) -> None:
        self.optimizer.step()
        if self.scale:
            self.scale.succeeded()


def _values(weight: Tensor) -> Tensor:
    assert weight.grad is not None
    if weight.grad.is_sparse:
        weight.grad = weight.grad.coalesce()
        return weight.grad.values()
    return weight.grad


def _by_device_and_dtype(gradients: Iterable[Tensor]) -> Iterable[list[Tensor]]:
    groups = defaultdict(list)
    for gradient in gradients:
        groups[gradient.device, gradient.dtype].append(gradient)
    return groups.values()
