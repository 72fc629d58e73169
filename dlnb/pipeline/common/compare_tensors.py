"""Compares results up to rounding errors, which differ because torch picks its kernels by the tensors' shapes."""

import math
from typing import Any

import torch

from dlnb.pipeline.common import pages
from dlnb.pipeline.common.trees import tensors


def tolerance(dtype: torch.dtype, cuda: bool) -> float:
    """The relative error that rounding explains. CUDA's convolutions round float32 to ten bits."""
    return {torch.float64: 1e-9, torch.float32: 5e-3 if cuda else 1e-4}.get(dtype, 5e-2)


def norm(gradient: torch.Tensor) -> float:
    wide = torch.promote_types(gradient.dtype, torch.float32)
    return math.hypot(*(float(part.norm(dtype=wide)) for part in pages.in_parts(gradient.to_dense())))


def negated(gradient: torch.Tensor) -> torch.Tensor:
    """Negates it in place. Another pass then adds up to zero with it, so no second set of gradients has to fit."""
    for part in pages.in_parts(gradient):
        part.neg_()
    return gradient


def close(first: Any, second: Any, dtype: torch.dtype = torch.float64, slack: float = 1) -> bool:
    """Whether all tensors in the two are close. `dtype` is the least precise type used in computing them."""
    left, right = tensors(first), tensors(second)
    if [tensor.shape for tensor in left] != [tensor.shape for tensor in right]:
        return False
    for a, b in zip(left, right, strict=True):
        if a.layout is not torch.strided or not a.numel():
            continue
        b = b.detach().to(a.device)
        if not a.is_floating_point():
            if not torch.equal(a, b):
                return False
            continue
        allowed = min(0.1, slack * max(tolerance(each, torch.cuda.is_initialized()) for each in (a.dtype, dtype)))
        wide = torch.promote_types(a.dtype, torch.float32)
        a, b = (tensor.detach().to(wide).nan_to_num(0, 0, 0) for tensor in (a, b))
        if (a - b).abs().max() > allowed * a.abs().max():
            return False
    return True
