"""The Triton backend: chooses a kernel and its grid."""

from functools import cache
from math import ceil
from typing import Any

import torch
from torch import Tensor

from dlnb.kernels.cuda import triton_kernels
from dlnb.kernels.cuda.interface import Job

_BLOCK = 1024
_FEW = (32, 256)  # Histogram sizes. Each needs its own compile, and for more bins atomic additions are quicker.
_PROGRAMS = 4096  # Enough to fill every multiprocessor of a large card.


def length(job: Job) -> Tensor:
    (rows, width), block = job.values.shape, 4 * _BLOCK
    found = job.values.new_zeros(2, dtype=torch.int64)
    run = triton_kernels.length[(ceil(rows * width / block),)]
    run(found=found, total=rows * width, batched=rows > 1, block=block, **_shared(job._replace(weights=None)))
    return found


def count(job: Job, size: int) -> tuple[Tensor, Tensor]:
    (rows, width), keys = job.values.shape, job.keys(size)
    few = job.weights is None and keys <= _FEW[-1] and width >= _BLOCK
    copies = 1 if few else _copies(job.values, keys)
    # One allocation needs only one fill with zeros. Its last counter is the flag.
    space = job.values.new_zeros(rows * copies * keys + 1, dtype=job.sum_type)
    table, flag = space[:-1], space[-1:]
    shared = {"table": space, "flag": flag, "size": size, "keys": keys, "block": _BLOCK, **_shared(job)}
    if few:
        parts = max(min(ceil(width / (4 * _BLOCK)), ceil(_PROGRAMS / rows)), ceil(width / 2**30))  # Counts are 32-bit.
        triton_kernels.few[(rows * parts,)](parts=parts, bins=next(bins for bins in _FEW if bins >= keys), **shared)
    else:
        run = triton_kernels.many[(ceil(rows * width / _BLOCK),)]
        run(total=rows * width, copies=copies, weighted=job.weights is not None, batched=rows > 1, **shared)
    return table if copies == 1 else table.view(rows, copies, keys).sum(1).view(-1), flag


def _copies(values: Tensor, keys: int) -> int:
    """How many copies of the table to add to, so that fewer atomic additions wait for each other."""
    rows, width = values.shape
    fitting = _most_counters(values.device) // max(1, rows * keys)
    return max(1, min(256, fitting, width // (4 * max(keys, _BLOCK))))


@cache
def _most_counters(device: torch.device) -> int:
    """In all copies of a table together, so that they take a third of the L2 cache."""
    return int(torch.cuda.get_device_properties(device).L2_cache_size if device.type == "cuda" else 2**22) // 24


def _shared(job: Job) -> dict[str, Any]:
    other = next(tensor for tensor in (job.weights, job.predicted, job.values) if tensor is not None)
    batched = len(job.values) > 1
    return {
        "values": job.values,
        "other": other,
        "width": job.values.shape[1],
        "mode": job.mode,
        "row_step": job.values.stride(0) * batched,
        "step": job.values.stride(1),
        "other_row_step": other.stride(0) * batched,
        "other_step": other.stride(1),
        "paired": job.predicted is not None,
        "enable_fp_fusion": False,  # There is nothing to fuse, and Triton 3.9 warns unless it is told.
    }
