"""Counts on CUDA. It synchronises with the device only to learn the number of bins, or to raise an error."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from dlnb.core.errors import Mismatch
from dlnb.kernels.common import as_numpy, bad_values, torch_internals
from dlnb.kernels.common.arguments import Bins
from dlnb.kernels.cuda import self_test
from dlnb.kernels.cuda.interface import DROP_NEGATIVE, DROP_OUTSIDE, RAISE, Job
from dlnb.machine.memory import free_on


def bincount(input: Tensor, weights: Tensor | None, bins: Bins, dim: int | None) -> Tensor:
    """The result is int64, or float64 for float weights."""
    mode = RAISE if not bins.drop else DROP_NEGATIVE if bins.size is None else DROP_OUTSIDE
    values, amounts = _rows(input, weights, dim)

    def explain() -> str:
        array = as_numpy.array(input)
        return bad_values.explain_size(array, bad_values.scan(array, bins), bins)

    result, length = _count(Job(values, amounts, mode=mode), bins, explain)
    if dim is not None:
        result = result.view(*input.shape[:dim], *input.shape[dim + 1 :], length).movedim(-1, dim).contiguous()
    if weights is not None and mode != DROP_OUTSIDE and _may_overflow(weights):
        bad_values.check_sums(as_numpy.array(result), as_numpy.array(bincount(input, weights.double(), bins, dim)))
    return result


def confusion_matrix(target: Tensor, predicted: Tensor, classes: int | None) -> Tensor:
    bins, (values, columns) = Bins(size=classes), _rows(target, predicted, None)

    def explain() -> str:
        return bad_values.scan_pairs(as_numpy.array(target), as_numpy.array(predicted), bins)[1]()

    table, length = _count(Job(values, predicted=columns), bins, explain)
    return table.view(length, length)


def _count(job: Job, bins: Bins, explain: Callable[[], str]) -> tuple[Tensor, int]:
    """`explain` scans on the CPU. It raises for a bad value, and otherwise returns why the result is so large."""
    length, device = bins.length(-1), job.values.device
    if bins.size is None and job.values.numel():
        needed, wrong = self_test.run(job, lambda backend: backend.length(job)).tolist()
        if wrong:  # Either `explain` raises for a bad value, or a value is too large for any memory.
            bad_values.check_memory(2**62, explain, lambda: free_on(device))
        length = bins.length(needed - 1)
    if not self_test.capturing(device):
        bad_values.check_memory(max(1, len(job.values)) * job.keys(length), explain, lambda: free_on(device))
    if not job.values.numel():
        return job.values.new_zeros(len(job.values) * job.keys(length), dtype=job.sum_type), length
    table, flag = self_test.run(job, lambda backend: backend.count(job, length))
    if bins.size is not None and (job.mode == RAISE or job.values.is_floating_point()):
        if self_test.capturing(device):
            torch_internals.DEVICE_ASSERT.assert_async(flag == 0, "dlnb was given a value that it can't count.")
        elif flag:
            explain()
            raise Mismatch(bad_values.CHANGED)
    return table, length


def _rows(first: Tensor, second: Tensor | None, dim: int | None) -> tuple[Tensor, Tensor | None]:
    """Both tensors as 2-D, with a row for each separate count. They are views if the strides allow that."""
    order = list(range(first.dim()))
    if dim is not None:
        order.append(order.pop(dim))
    elif not first.is_contiguous():
        order.sort(key=first.stride, reverse=True)
    sizes = [first.shape[axis] for axis in order]
    shape = (1, first.numel()) if dim is None else (math.prod(sizes[:-1]), sizes[-1])

    def arranged(tensor: Tensor) -> Tensor:
        tensor = tensor.detach().resolve_neg().permute(order).reshape(shape)
        if tensor.itemsize == 1 and tensor.is_floating_point():
            return tensor.float()
        return tensor.view(torch.uint8) if tensor.dtype == torch.bool else tensor

    return arranged(first), None if second is None else arranged(second)


def _may_overflow(weights: Tensor) -> bool:
    is_bounded = weights.is_floating_point() or weights.numel() << 8 * weights.itemsize < 2**63
    if is_bounded or self_test.capturing(weights.device):
        return False
    low, high = torch.stack(weights.long().aminmax()).tolist()
    return (low < 0 and not weights.dtype.is_signed) or bool(weights.numel() * max(high, -low) >= 2**63)
