"""torch.ops.dlnb.bincount and torch.ops.dlnb.confusion_matrix, for autograd, vmap, compile and export."""

from typing import Any

import torch
from torch import Tensor

from dlnb.core.errors import BadType
from dlnb.kernels.common import arguments
from dlnb.kernels.common.arguments import Bins
from dlnb.kernels.common.torch_internals import in_forward_ad, in_functorch
from dlnb.kernels.dispatch import by_device


def bincount(input: Tensor, weights: Tensor | None, bins: Bins, dim: int | None) -> Tensor:
    mode = "drop" if bins.drop else "raise"
    if weights is not None and weights.is_floating_point() and (in_functorch() or in_forward_ad()):
        counts = torch.ops.dlnb.bincount(input, None, bins.minlength, bins.size, dim, mode)
        return _scattered(input, weights, counts, bins.size, dim)
    result: Tensor = torch.ops.dlnb.bincount(input, weights, bins.minlength, bins.size, dim, mode)
    return result


def confusion_matrix(target: Tensor, predicted: Tensor, classes: int | None) -> Tensor:
    result: Tensor = torch.ops.dlnb.confusion_matrix(target, predicted, classes)
    return result


def _scattered(input: Tensor, weights: Tensor, counts: Tensor, size: int | None, dim: int | None) -> Tensor:
    """The sums by torch's own operators, since torch.func and forward mode ignore a custom operator's derivative."""
    # The zeros depend on the counts. Otherwise a compiler would remove our operator, and its errors with it.
    zeros, axis = _padded(counts.clamp(max=0).double(), dim or 0), dim or 0
    amounts = weights.double().reshape(-1) if dim is None else weights.double()
    sums = zeros.scatter_add(axis, _padded_bins(input, size, dim), amounts)
    return sums.narrow(axis, 1, counts.shape[axis]).to(by_device.result_type(weights)).contiguous()


def _padded(table: Tensor, axis: int) -> Tensor:
    """The table with an extra first bin, for the values that are dropped."""
    return torch.nn.functional.pad(table.movedim(axis, -1), (1, 0)).movedim(-1, axis)


def _padded_bins(input: Tensor, size: int | None, dim: int | None) -> Tensor:
    values = input.double() if input.is_floating_point() else input.long()
    counted = values >= 0 if size is None else (values >= 0) & (values < size)
    index = torch.where(counted, values + 1, 0).long()
    return index.reshape(-1) if dim is None else index


def _bincount(
    input: Tensor,
    weights: Tensor | None = None,
    minlength: int = 0,
    size: int | None = None,
    dim: int | None = None,
    out_of_range: str = "raise",
) -> Tensor:
    if input.is_complex() or (weights is not None and weights.is_complex()):
        raise BadType("Complex numbers can't be counted. Pass their real and imaginary parts in turn.")
    if weights is not None:
        arguments.check_weights(input.shape, weights.shape)
    dim = None if dim is None else arguments.axis(dim, input.shape)
    return by_device.bincount(input, weights, arguments.bins(minlength, size, out_of_range), dim)


def _bincount_fake(
    input: Tensor,
    weights: Tensor | None = None,
    minlength: int = 0,
    size: int | None = None,
    dim: int | None = None,
    out_of_range: str = "raise",
) -> Tensor:
    shape: list[Any] = [0] if dim is None else list(input.shape)
    shape[dim or 0] = torch.library.get_ctx().new_dynamic_size() if size is None else size
    return input.new_empty(shape, dtype=by_device.result_type(weights))


def _bincount_vmap(
    info: Any,
    in_dims: tuple[int | None, ...],
    input: Tensor,
    weights: Tensor | None = None,
    minlength: int = 0,
    size: int | None = None,
    dim: int | None = None,
    out_of_range: str = "raise",
) -> tuple[Tensor, int]:
    def batch_first(tensor: Tensor, axis: int | None) -> Tensor:
        tensor = tensor.expand(info.batch_size, *tensor.shape) if axis is None else tensor.movedim(axis, 0)
        return tensor if dim is not None else tensor.unsqueeze(-1).flatten(1)

    input, weights = batch_first(input, in_dims[0]), None if weights is None else batch_first(weights, in_dims[1])
    along = 1 if dim is None else dim + 1 if dim >= 0 else dim
    return torch.ops.dlnb.bincount(input, weights, minlength, size, along, out_of_range), 0


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0])
    ctx.size, ctx.dim = inputs[3:5]
    ctx.dtype = None if inputs[1] is None else inputs[1].dtype


def _backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    """Each weight gets its bin's gradient. A dropped one gets zero."""
    if ctx.dtype is None or not ctx.dtype.is_floating_point:
        return (None,) * 6
    (input,), axis = ctx.saved_tensors, ctx.dim or 0
    found = _padded(grad_output, axis).gather(axis, _padded_bins(input, ctx.size, ctx.dim)).reshape(input.shape)
    return None, found.to(ctx.dtype), None, None, None, None


def _confusion_matrix(target: Tensor, predicted: Tensor, classes: int | None = None) -> Tensor:
    arguments.check_pair(target.shape, predicted.shape)
    classes = None if classes is None else arguments.length("classes", classes)
    return by_device.confusion_matrix(target, predicted, classes)


def _confusion_matrix_fake(target: Tensor, predicted: Tensor, classes: int | None = None) -> Tensor:
    side = torch.library.get_ctx().new_dynamic_size() if classes is None else classes
    return target.new_empty((side, side), dtype=torch.int64)


def _confusion_matrix_vmap(
    info: Any, in_dims: tuple[int | None, ...], target: Tensor, predicted: Tensor, classes: int | None = None
) -> tuple[Tensor, int]:
    sides = [
        [tensor] * info.batch_size if axis is None else tensor.unbind(axis)
        for tensor, axis in zip((target, predicted), in_dims, strict=False)
    ]
    matrices = [confusion_matrix(rows, columns, classes) for rows, columns in zip(*sides, strict=True)]
    side = max(map(len, matrices))
    return torch.stack([torch.nn.functional.pad(each, (0, side - len(each)) * 2) for each in matrices]), 0


_bincount_op = torch.library.custom_op("dlnb::bincount", _bincount, mutates_args=())
_bincount_op.register_fake(_bincount_fake)
_bincount_op.register_autograd(_backward, setup_context=_setup_context)
_bincount_op.register_vmap(_bincount_vmap)
_confusion_matrix_op = torch.library.custom_op("dlnb::confusion_matrix", _confusion_matrix, mutates_args=())
_confusion_matrix_op.register_fake(_confusion_matrix_fake)
_confusion_matrix_op.register_vmap(_confusion_matrix_vmap)
