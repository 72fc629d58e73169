"""For the zero-bubble schedule: lets a layer pass its input's gradient on first, and compute its weight's later."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from dlnb.pipeline.model.hooks import has_hooks

Sums = dict[Tensor, Tensor]  # By weight. They are kept apart from `.grad`, which another stage's thread may add to.
Work = Callable[[Sums], None]
Postpone = Callable[[Work], bool]  # Returns False if the work must be done now.
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


def layers(model: nn.Module) -> list[nn.Module]:
    """The trained, unchanged Linears and convolutions. With a shared weight, the order of its sum would vary."""
    uses = Counter[Tensor](weight for _, weight in model.named_parameters(remove_duplicate=False))

    def is_plain(layer: Any) -> bool:
        pads_plainly = type(layer) in _CONVOLUTIONS and layer.padding_mode == "zeros" and type(layer.padding) is tuple
        if not (pads_plainly or type(layer) is nn.Linear) or "forward" in vars(layer) or has_hooks(layer):
            return False
        is_own = all(type(each) is nn.Parameter and uses[each] == 1 for each in layer.parameters())
        return is_own and layer.weight.requires_grad and layer.weight.is_floating_point()

    return list(filter(is_plain, model.modules()))


def call(layer: Any, function: Callable[[Tensor], Any], value: Tensor, postpone: Postpone) -> Any:
    """`function(value)`, which is the layer's usual call."""
    weight = layer.weight
    is_batch = type(layer) is nn.Linear or value.dim() == weight.dim()
    if type(value) is not type(weight.data) or value.device != weight.device or not is_batch:
        return function(value)
    return _Late.apply(layer, postpone, value, weight, layer.bias)


def add_gradients(sums: Sums) -> None:
    for weight, total in sums.items():
        weight.grad = total if weight.grad is None else total.add_(weight.grad)


def _gradients(layer: Any, gradient: Tensor, value: Tensor, weight: Tensor, wanted: list[bool]) -> Any:
    """Those that are `wanted` of the input's, the weight's and the bias's, with the same rounding as autograd's."""
    value, weight = value.to(gradient.dtype), weight.to(gradient.dtype)  # As autocast has done.
    if type(layer) is not nn.Linear:
        geometry = layer.stride, layer.padding, layer.dilation, False, layer.output_padding, layer.groups
        return torch.ops.aten.convolution_backward(gradient, value, weight, [len(weight)], *geometry, wanted)
    rows = gradient.reshape(-1, gradient.shape[-1])
    return (
        gradient @ weight if wanted[0] else None,
        rows.T @ value.reshape(-1, value.shape[-1]) if wanted[1] else None,
        rows.sum(0) if wanted[2] else None,
    )


class _Late(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: Any, postpone: Postpone, value: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        ctx.save_for_backward(value)
        ctx.layer, ctx.postpone, ctx.weights = layer, postpone, (weight, bias)
        return layer.forward(value).detach()  # A view would refuse to be changed in place.

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (value,), layer, (weight, bias) = ctx.saved_tensors, ctx.layer, ctx.weights
        of_value, *of_weights = ctx.needs_input_grad[2:]

        def later(sums: Sums) -> None:
            parts = _gradients(layer, gradient, value, weight, [False, *of_weights])[1:]
            for own, part, want in zip((weight, bias), parts, of_weights, strict=True):
                if want:
                    sums[own] = sums[own].add_(part.to(own.dtype)) if own in sums else part.to(own.dtype)

        now = torch.is_grad_enabled() or not ctx.postpone(later)
        wanted = [of_value, *(want and now for want in of_weights)]
        found = _gradients(layer, gradient, value, weight, wanted)
        return None, None, *(each if want else None for each, want in zip(found, wanted, strict=True))
