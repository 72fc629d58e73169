"""For the zero-bubble schedule: lets a Linear pass its input's gradient on first, and compute its weights' later."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from dlnb.pipeline.model.hooks import has_hooks

Sums = dict[Tensor, Tensor]  # By weight. They are kept apart from `.grad`, which another stage's thread may add to.
Work = Callable[[Sums], None]
Postpone = Callable[[Work], bool]  # Returns False if the work must be done now.


def layers(model: nn.Module) -> list[nn.Linear]:
    """The trained, unchanged Linears. A shared weight is left out, since the order of its sum would vary."""
    uses = Counter[Tensor](weight for _, weight in model.named_parameters(remove_duplicate=False))
    found = [layer for layer in model.modules() if type(layer) is nn.Linear and "forward" not in vars(layer)]
    found = [layer for layer in found if not has_hooks(layer) and type(layer.weight) is nn.Parameter]
    return [layer for layer in found if layer.weight.requires_grad and uses[layer.weight] == 1]


def call(layer: nn.Linear, value: Tensor, postpone: Postpone) -> Any:
    return _Linear.apply(value, layer.weight, layer.bias, postpone)


def add_gradients(sums: Sums) -> None:
    for weight, total in sums.items():
        weight.grad = total if weight.grad is None else total.add_(weight.grad)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, weight: Tensor, bias: Tensor | None, postpone: Postpone) -> Tensor:
        ctx.save_for_backward(value)
        ctx.weight, ctx.postpone = weight, postpone
        return functional.linear(value, weight, bias).detach()  # A view would refuse to be changed in place.

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (value,), weight = ctx.saved_tensors, ctx.weight
        rows = gradient.reshape(-1, gradient.shape[-1])

        def inputs() -> Tensor:
            return value.reshape(-1, value.shape[-1]).to(rows.dtype).conj()  # type: ignore[no-any-return]

        def later(sums: Sums) -> None:
            # Not addmm_, which rounds otherwise than the other schedules do.
            part = (rows.T @ inputs()).to(weight.dtype)
            sums[weight] = sums[weight].add_(part) if weight in sums else part

        of_value = gradient @ weight.to(gradient.dtype).conj() if ctx.needs_input_grad[0] else None
        now = torch.is_grad_enabled() or not ctx.postpone(later)
        return of_value, rows.T @ inputs() if now else None, rows.sum(0) if ctx.needs_input_grad[2] else None, None
