"""The loops `rows` and `pairs` in NumPy, for calls too small to wait for a compile.

They add in the same order as Numba's loops, so float sums have the same bits whichever ran.
"""

import numpy as np

from dlnb.kernels.common.tiles import KEEP_ALL, Array

_PIECE = 2**13  # Keeps the temporaries in the cache.


def rows(values: Array, weights: Array | None, table: Array, drop_from: int) -> tuple[int, int]:
    capacity, width, length = table.shape[1], len(values) // len(table), 0
    for start in range(0, len(values), _PIECE):
        stop = min(start + _PIECE, len(values))
        keys = values[start:stop].astype(np.int64)
        counted: Array | slice = slice(None)
        high = int(keys.view(np.uint64).max())
        if high >= capacity:
            counted = keys.view(np.uint64) < capacity
            wrong = ~counted if drop_from == KEEP_ALL else ~counted & (keys.view(np.uint64) < np.uint64(drop_from))
            if wrong.any():
                stop = start + int(wrong.argmax())
                counted[stop - start :] = False
            high = int(keys[counted].max(initial=-1))
        length = max(length, high + 1)
        if len(table) > 1:
            keys += np.arange(start, start + len(keys)) // width * capacity
        amounts = 1 if weights is None else weights[start : start + _PIECE][counted].astype(table.dtype, copy=False)
        with np.errstate(all="ignore"):
            np.add.at(table.reshape(-1), keys[counted], amounts)
        if stop < start + len(keys):
            return stop, length
    return len(values), length


def pairs(target: Array, predicted: Array, table: Array, ignored: int) -> tuple[int, int]:
    length = 0
    for start in range(0, len(target), _PIECE):
        row, column = target[start : start + _PIECE], predicted[start : start + _PIECE]
        counted = row != ignored
        row, column = row[counted].astype(np.int64), column[counted].astype(np.int64)
        if len(row):
            length = max(length, int(row.view(np.uint64).max()) + 1, int(column.view(np.uint64).max()) + 1)
            if length > len(table):
                return start, 0
            np.add.at(table.reshape(-1), row * len(table) + column, 1)
    return len(target), length
