"""Sends real (not traced) tensors to the CUDA or the CPU code. Tensors on other devices are counted on the CPU."""

import torch
from torch import Tensor

from dlnb.kernels.common.arguments import Bins
from dlnb.kernels.common.as_numpy import array
from dlnb.kernels.cpu import count as cpu
from dlnb.kernels.cuda import count as cuda
from dlnb.kernels.dispatch import numpy_inputs


def bincount(input: Tensor, weights: Tensor | None, bins: Bins, dim: int | None, wide: bool = False) -> Tensor:
    """With `wide`, float sums stay float64."""
    if input.is_cuda:
        result = cuda.bincount(input, weights, bins, dim)
        return result if wide else result.to(result_type(weights))
    amounts = None if weights is None else array(weights)
    counts = cpu.bincount(array(input), amounts, bins, dim)
    result = torch.from_numpy(counts if wide else numpy_inputs.to_result_type(counts, amounts))
    return result if input.is_cpu else result.to(input.device)


def confusion_matrix(target: Tensor, predicted: Tensor, classes: int | None) -> Tensor:
    if target.is_cuda:
        return cuda.confusion_matrix(target, predicted, classes)
    result = torch.from_numpy(cpu.confusion_matrix(array(target), array(predicted), classes))
    return result if target.is_cpu else result.to(target.device)


def result_type(weights: Tensor | None) -> torch.dtype:
    if weights is None or not weights.is_floating_point():
        return torch.int64
    return torch.float64 if weights.dtype == torch.float64 else torch.float32
