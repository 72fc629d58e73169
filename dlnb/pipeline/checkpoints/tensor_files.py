"""Writes a safetensors file a piece at a time. The library would first need all its tensors in RAM."""

import json
import zlib
from pathlib import Path

import torch
from torch import Tensor

from dlnb.pipeline.common import pages
from dlnb.pipeline.common.serialization import TENSOR_TYPES


def write(tensors: dict[str, Tensor], path: Path, checksum: int) -> int:
    """Returns the file's CRC-32, continued from `checksum`."""
    # The widest entries come first, so that every tensor is aligned.
    names, header, end = sorted(tensors, key=lambda name: (-tensors[name].element_size(), name)), {}, 0
    for name in names:
        tensor, start, end = tensors[name], end, end + tensors[name].nbytes
        header[name] = {"dtype": TENSOR_TYPES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(start_of_file := len(text).to_bytes(8, "little") + text)
        checksum = zlib.crc32(start_of_file, checksum)
        for piece in (piece for name in names for piece in pages.pieces(tensors[name]) if len(piece)):
            data = piece.to("cpu").clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().data
            file.write(data)
            checksum = zlib.crc32(data, checksum)
    return checksum
