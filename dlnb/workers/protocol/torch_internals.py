"""The private names of torch that workers use. This doesn't import torch, which a worker may lack."""

from collections.abc import Hashable
from typing import Any

STORAGE_LOADER = ("torch.storage", "_load_from_bytes")  # The function that a pickled tensor calls.
GLOBAL_HOOKS = ("torch.nn.modules.module", "_global_")  # The module with the tables of global hooks, and their prefix.


def write_count(tensor: Any) -> Hashable:
    """A value that changes when the tensor is written in place. If torch doesn't count writes, it always changes."""
    return 0 if tensor.is_inference() else getattr(tensor, "_version", object())
