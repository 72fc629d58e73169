"""Counts along one axis, each row straight into its row of the result."""

import math
from collections.abc import Iterator

import numpy as np

from dlnb.kernels.common import tiles
from dlnb.kernels.common.arguments import Bins
from dlnb.kernels.common.bad_values import SURELY_FITS
from dlnb.kernels.common.tiles import TILE, Array, Index, OutOfTable
from dlnb.kernels.cpu import flat, jit, thread_pool


def count_with_guess(values: Array, weights: Array | None, bins: Bins, dim: int) -> Array:
    """Takes the number of bins from a sample, unless it is given. Raises `OutOfTable` if that proves too small."""
    top = -1
    if bins.size is None and values.size:
        top = int(tiles.as_integers(tiles.sample(values, 2048), bins).max())
        if top >= bins.minlength and values.size // values.shape[dim] * top > SURELY_FITS:
            raise OutOfTable
    return count(values, weights, bins, dim, bins.length(top))


def count(values: Array, weights: Array | None, bins: Bins, dim: int, length: int) -> Array:
    values, weights = np.moveaxis(values, dim, -1), None if weights is None else np.moveaxis(weights, dim, -1)
    result = np.zeros((*values.shape[:-1], length), tiles.sum_type(weights))
    if values.shape[-1] >= jit.LARGE:  # A single row is long enough to keep all threads busy.
        for row in np.ndindex(values.shape[:-1]):
            _long_row(values[row], None if weights is None else weights[row], bins, result[row])
    elif values.size:
        _short_rows(values, weights, bins, result)
    return np.ascontiguousarray(np.moveaxis(result, -1, dim))


def _long_row(values: Array, weights: Array | None, bins: Bins, result: Array) -> None:
    try:
        counts = flat.count(values, weights, bins)
    except OutOfTable:
        counts = flat.count_into_result(values, weights, bins, len(result))
    if len(counts) > len(result):
        raise OutOfTable
    result[: len(counts)] = counts


def _short_rows(values: Array, weights: Array | None, bins: Bins, result: Array) -> None:
    loop, drop_from = flat.rows_loop(values, weights), tiles.drop_from(values, bins)

    def work(indices: Iterator[Index]) -> None:
        for index in indices:
            tile, table = tiles.as_integers(values[index], bins), result[index]
            table = table.reshape(math.prod(table.shape[:-1]), table.shape[-1])
            if loop(tile, None if weights is None else tiles.plain(weights[index]), table, drop_from)[0] < len(tile):
                raise OutOfTable

    indices = tiles.cut(values.shape[:-1], max(1, TILE // values.shape[-1])) if values.ndim > 1 else [()]
    thread_pool.run_jobs(work, indices, values.size // TILE)
