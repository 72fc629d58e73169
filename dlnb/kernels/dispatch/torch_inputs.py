"""Checks calls on tensors. Plain eager calls go straight to a device's code, and the rest through `torch_ops`."""

from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from dlnb.core.errors import BadType, BadValue
from dlnb.kernels.common import arguments, as_numpy, bad_values
from dlnb.kernels.common.arguments import Bins
from dlnb.kernels.common.torch_internals import RECORDING, in_dispatch_mode, in_forward_ad, in_functorch, in_jit_trace
from dlnb.kernels.cpu import small_inputs
from dlnb.kernels.dispatch import by_device, numpy_inputs, torch_ops
from dlnb.kernels.dispatch.numpy_inputs import to_result_type


def bincount(input: Tensor, weights: Any, bins: Bins, dim: Any, out: Any) -> Tensor:
    if out is None and dim is None and (result := _try_small_call(input, weights, bins)) is not None:
        return result
    check(input, "input")
    if out is None and _can_count_as_arrays(input, weights):
        return torch.from_numpy(numpy_inputs.bincount(as_numpy.array(input), weights, bins, dim, None))
    if weights is not None:
        weights = _on_same_device(weights, "weights", input, "input")
        arguments.check_weights(input.shape, weights.shape)
    if dim is not None:
        dim = arguments.axis(dim, input.shape)
    if out is not None:
        if not isinstance(out, Tensor):
            raise BadType(f"`out` must be a tensor, like the result; got a {type(out).__name__}.")
        _on_same_device(out, "out", input, "input")
        floating = weights is not None and weights.is_floating_point()
        arguments.check_out_type(str(out.dtype).removeprefix("torch."), floating)
        bins = arguments.with_out(bins, out.shape, input.shape, dim)
    result = _count(input, weights, bins, dim, wide=out is not None and out.is_floating_point())
    if out is None:
        return result
    if weights is not None and not out.is_floating_point() and out.is_cpu and not torch.compiler.is_compiling():
        RECORDING.require()
        if _is_eager(out, result):
            bad_values.check_sums((out + result).numpy(), (out + result.double()).numpy())
    return cast(Tensor, out).add_(result)


def confusion_matrix(target: Any, predicted: Any, classes: int | None) -> Tensor:
    if isinstance(target, Tensor):
        check(target, "target")
        if _can_count_as_arrays(target, predicted):
            return torch.from_numpy(numpy_inputs.confusion_matrix(as_numpy.array(target), predicted, classes))
        predicted = _on_same_device(predicted, "predicted", target, "target")
    else:
        check(predicted, "predicted")
        if _can_count_as_arrays(predicted, target):
            return torch.from_numpy(numpy_inputs.confusion_matrix(target, as_numpy.array(predicted), classes))
        target = _on_same_device(target, "target", predicted, "predicted")
    arguments.check_pair(target.shape, predicted.shape)
    if _is_eager(target, predicted):
        return by_device.confusion_matrix(target, predicted, classes)
    return torch_ops.confusion_matrix(target.detach(), predicted.detach(), classes)


def _try_small_call(input: Tensor, weights: Any, bins: Bins) -> Tensor | None:
    """The commonest call skips the checks. For whatever they would refuse, `numpy()` or `small_inputs` fails too."""
    if not (_is_eager(input, weights) and input.is_cpu):
        return None
    if weights is not None and in_forward_ad():
        return None
    try:
        values, amounts = input.numpy(), None if weights is None else weights.numpy()
    except (TypeError, RuntimeError):
        return None
    if amounts is not None and amounts.shape != values.shape:
        return None
    counts = small_inputs.count(values, amounts, bins, None)
    return None if counts is None else torch.from_numpy(counts if amounts is None else to_result_type(counts, amounts))


def _count(input: Tensor, weights: Tensor | None, bins: Bins, dim: int | None, wide: bool) -> Tensor:
    if _is_eager(input, weights) and not _needs_gradient(weights):
        return by_device.bincount(input, weights, bins, dim, wide)
    return torch_ops.bincount(input.detach(), weights.double() if wide and weights is not None else weights, bins, dim)


def _is_eager(first: Tensor, second: Tensor | None = None) -> bool:
    """Whether both are plain tensors with data, and nothing in torch is recording or transforming the call."""
    return (
        not torch.compiler.is_compiling()
        and type(first) is Tensor
        and (second is None or type(second) is Tensor)
        and not (first.is_meta or in_functorch() or in_dispatch_mode() or in_jit_trace())
    )


def _can_count_as_arrays(tensor: Tensor, other: Any) -> bool:
    """Whether to view the tensor as an array, which is free. Making a tensor of the array `other` may need a copy."""
    return isinstance(other, np.ndarray) and _is_eager(tensor) and tensor.is_cpu and tensor.dtype != torch.bfloat16


def _needs_gradient(weights: Tensor | None) -> bool:
    return weights is not None and ((weights.requires_grad and torch.is_grad_enabled()) or in_forward_ad())


def _on_same_device(given: Any, name: str, other: Tensor, other_name: str) -> Tensor:
    if not isinstance(given, Tensor):
        array = numpy_inputs.numbers(given, name)
        return torch.from_numpy(array.astype(f"{array.dtype.kind}{array.itemsize}", order="C")).to(other.device)
    check(given, name)
    if not (given.is_cpu and other.is_cpu) and given.device != other.device:
        raise BadValue(f"`{name}` is on {given.device} and `{other_name}` is on {other.device}. Move one of them.")
    return given


def check(tensor: Tensor, name: str) -> None:
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise BadType(f"`{name}` must be a dense tensor. Convert it with to_dense(), values() or dequantize().")
    if tensor.dtype.is_complex:
        raise BadType(f"`{name}` is complex. Pass its real and imaginary parts in turn.")
