"""Counts (target, prediction) pairs for a confusion matrix, without making an array of combined indices."""

from collections.abc import Iterator

import numpy as np

from dlnb.kernels.common import tiles
from dlnb.kernels.common.arguments import IGNORED, Bins
from dlnb.kernels.common.bad_values import SURELY_FITS
from dlnb.kernels.common.tiles import TILE, Array, Index, OutOfTable
from dlnb.kernels.cpu import jit, numpy_loops, thread_pool


def guess(target: Array, predicted: Array) -> int:
    """A number of classes that is likely enough."""
    samples = _as_integers(tiles.sample(target), tiles.sample(predicted))
    top = max(int(sample[samples[0] != IGNORED].max(initial=0)) for sample in samples)
    capacity = top + top // 32 + 4
    if capacity * capacity > SURELY_FITS:
        raise OutOfTable
    return capacity


def count(target: Array, predicted: Array, classes: int | None, capacity: int) -> Array:
    target, predicted = tiles.flatten(target, predicted, any_order=True)
    types = tiles.integer_type(target), tiles.integer_type(predicted)
    loop = jit.loop(target.size, "pairs", *types) or numpy_loops.pairs

    def work(indices: Iterator[Index]) -> tuple[Array, int]:
        table, used = np.zeros((capacity, capacity), np.int64), 0
        for index in indices:
            rows, columns = _as_integers(target[index], predicted[index])
            done, length = loop(rows, columns, table, IGNORED)
            if done < len(rows):
                raise OutOfTable
            used = max(used, length)
        return table, used

    # A tile may be copied to convert it, so keep it a small share of the input.
    indices = tiles.cut(target.shape, min(TILE, max(2**10, target.size // 64)))
    parts = thread_pool.run_jobs(work, indices, target.size // max(TILE, 2 * capacity * capacity))
    total = parts[0][0]
    for table, _ in parts[1:]:
        total += table
    length = max(used for _, used in parts) if classes is None else classes
    return np.ascontiguousarray(total[:length, :length])


def _as_integers(target: Array, predicted: Array) -> tuple[Array, Array]:
    rows = tiles.as_integers(target, Bins())
    if tiles.is_float(predicted):  # What was predicted for an ignored target may be NaN.
        predicted = np.where(rows == IGNORED, 0, tiles.plain(predicted))
    return rows, tiles.as_integers(predicted, Bins())
