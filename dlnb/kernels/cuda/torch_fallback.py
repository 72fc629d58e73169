"""Counts with torch's own operators. Triton's kernels are checked against this, and it replaces them if they fail."""

from itertools import repeat

import torch
from torch import Tensor

from dlnb.kernels.common.arguments import IGNORED
from dlnb.kernels.cuda.interface import DROP_NEGATIVE, DROP_OUTSIDE, UNBOUNDED, Job

_PIECE = 2**21  # Values. It bounds the temporaries.


def length(job: Job) -> Tensor:
    found = job.values.new_zeros(2, dtype=torch.int64)
    for piece in _pieces(job):
        index, column, counted, wrong = _read(piece, UNBOUNDED)
        longest = ((torch.maximum(index, column) + 1) * counted).max()
        found = torch.maximum(found, torch.stack([longest, wrong.any().long()]))
    return found


def count(job: Job, size: int) -> tuple[Tensor, Tensor]:
    rows, keys = len(job.values), job.keys(size)
    table = job.values.new_zeros(rows * keys + 1, dtype=job.sum_type)  # The last bin takes the uncounted values.
    starts = keys * torch.arange(rows, device=table.device)[:, None]
    flag = table.new_zeros(1, dtype=torch.bool)
    for piece in _pieces(job):
        index, column, counted, wrong = _read(piece, size)
        key = torch.where(counted, starts + (index if job.predicted is None else index * size + column), rows * keys)
        amounts = counted if piece.weights is None else piece.weights
        table.index_add_(0, key.reshape(-1), amounts.to(table.dtype).reshape(-1))
        flag |= wrong.any()
    return table[:-1], flag


def _pieces(job: Job) -> list[Job]:
    step = max(1, _PIECE // len(job.values))
    weights, predicted = (repeat(None) if each is None else each.split(step, 1) for each in job[1:3])
    return list(map(Job, job.values.split(step, 1), weights, predicted, repeat(job.mode)))


def _read(job: Job, size: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    index, fits, wrong = _classify(job.values, size, job.mode)
    if job.predicted is None:
        return index, index, fits, wrong
    column, column_fits, column_wrong = _classify(job.predicted, size, job.mode)
    not_ignored = job.values != IGNORED if job.values.dtype.is_signed else torch.ones_like(fits)
    return index, column, fits & column_fits, (wrong | column_wrong) & not_ignored


def _classify(values: Tensor, size: int, mode: int) -> tuple[Tensor, Tensor, Tensor]:
    number = values.double() if values.is_floating_point() else values.long()
    within = (number >= 0) & (number < size)
    index = torch.where(within, number, 0).long()
    fits = within & (index == number)
    if mode == DROP_OUTSIDE:
        return index, fits, ~fits & (within | number.isnan())
    return index, fits, ~fits & ~(number < 0) if mode == DROP_NEGATIVE and values.dtype.is_signed else ~fits
