"""Short hashes that tell whether tensors or plain data have changed."""

import hashlib
import uuid
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from dlnb.pipeline.common import pages


def quick_digest(content: dict[Any, Any]) -> str:
    """Hashes sums of the tensors' bits, which is quick on any device and notices even a write through `.data`."""
    digest = hashlib.blake2b(digest_size=8)
    for name, value in content.items():
        if isinstance(value, torch.Tensor) and value.is_complex():
            value = torch.view_as_real(value.detach().resolve_conj())
        if isinstance(value, torch.Tensor) and value.layout is torch.strided:
            kind = {1: torch.uint8, 2: torch.int16}.get(value.element_size(), torch.int32)
            bits = value.detach().reshape(-1).contiguous().view(kind)
            value = value.dtype, value.shape, list(map(_sums, bits.split(2**22)))
        else:
            value = uuid.uuid4()
        digest.update(repr((name, value)).encode())
    return digest.hexdigest()


def _sums(bits: torch.Tensor) -> tuple[int, int]:
    pages.load(bits)
    found = _sum(bits), _sum(bits[::3])
    pages.release(bits)
    return found


def _sum(bits: torch.Tensor) -> int:
    """On a CPU, a sum first copies its input to int64, so it is taken in small pieces."""
    return sum(int(piece.sum()) for piece in bits.split(2**18)) if bits.is_cpu else int(bits.sum())


def exact_digest(value: Any) -> str:
    """Hashes every byte of plain data, equally in every process. Of any other object, only the class name counts."""
    digest = hashlib.blake2b(digest_size=8)

    def add(item: Any, depth: int) -> None:
        if isinstance(item, torch.Tensor) and item.layout is torch.strided:
            digest.update(bytes_of(item))
        elif isinstance(item, np.ndarray) and not item.dtype.hasobject:
            digest.update(item.tobytes())
        elif isinstance(item, Mapping | list | tuple) and depth:
            for part in item.items() if isinstance(item, Mapping) else item:
                add(part, depth - 1)
        else:
            plain = isinstance(item, int | float | str | bytes | np.generic | PurePath)
            digest.update(f"{item if plain else type(item).__name__},".encode(errors="replace"))

    add(value, 12)
    return digest.hexdigest()


def bytes_of(tensor: torch.Tensor) -> memoryview:
    flat = tensor.detach().cpu().clone(memory_format=torch.contiguous_format).view(-1)
    return flat.view(torch.uint8).numpy().data
