"""Tells whether tensors have changed."""

import hashlib
import uuid
from typing import Any

import torch


def digest_of(content: dict[Any, Any]) -> str:
    """Sums of the tensors' bits, which are quick on any device. A write through `data` leaves no other trace."""
    digest = hashlib.blake2b(digest_size=8)
    for name, value in content.items():
        if isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_complex():
            kind = {1: torch.uint8, 2: torch.int16}.get(value.element_size(), torch.int32)
            bits = value.detach().reshape(-1).contiguous().view(kind)
            value = value.dtype, value.shape, [(int(p.sum()), int(p[::3].sum())) for p in bits.split(2**22)]
        else:
            value = uuid.uuid4()
        digest.update(repr((name, value)).encode())
    return digest.hexdigest()
