"""A tensor as a NumPy array. Calls on arrays must not import this module, since it imports torch."""

import torch
from torch import Tensor

from dlnb.kernels.common.tiles import BFLOAT16, Array


def array(tensor: Tensor) -> Array:
    """The array shares the tensor's memory if the tensor is on the CPU."""
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().resolve_neg().view(torch.int16).numpy(force=True).view(BFLOAT16)
    try:
        return tensor.numpy()
    except (TypeError, RuntimeError):  # The tensor is on another device, requires a gradient, or is an 8-bit float.
        tiny = tensor.is_floating_point() and tensor.itemsize == 1
        return (tensor.float() if tiny else tensor).numpy(force=True)
