"""Counts on the CPU. It guesses the largest value from a sample, and scans the input only if the guess fails."""

import contextlib
import math

import numpy as np

from dlnb.core.errors import Mismatch
from dlnb.kernels.common import bad_values, tiles
from dlnb.kernels.common.arguments import Bins
from dlnb.kernels.common.tiles import Array, OutOfTable
from dlnb.kernels.cpu import batched, flat, pairs, small_inputs


def bincount(values: Array, weights: Array | None, bins: Bins, dim: int | None) -> Array:
    """The result is int64, or float64 for float weights."""
    if (result := small_inputs.count(values, weights, bins, dim)) is not None:
        return result
    values, weights = np.atleast_1d(values), None if weights is None else np.atleast_1d(weights)
    result = _count(values, weights, bins, dim)
    if weights is not None and weights.dtype.kind in "iu" and bad_values.may_overflow(weights):
        bad_values.check_sums(result, _sums_in_floats(values, weights, result.shape, dim))
    return result


def _sums_in_floats(values: Array, weights: Array, shape: tuple[int, ...], dim: int | None) -> Array:
    """The same sums in float64, to check for overflow. The weights are converted a piece at a time."""
    sums, bins = np.zeros(shape), Bins(size=shape[dim or 0], drop=True)
    length = values.shape[dim or 0]
    step = max(1, max(tiles.TILE, sums.size) * length // values.size)
    for start in range(0, length, step):
        piece = (*[slice(None)] * (dim or 0), slice(start, start + step))
        sums += _count(values[piece], weights[piece].astype(np.float64), bins, dim)
    return sums


def confusion_matrix(target: Array, predicted: Array, classes: int | None) -> Array:
    if (result := small_inputs.pairs(target, predicted, classes)) is not None:
        return result
    bins, target, predicted = Bins(size=classes), np.atleast_1d(target), np.atleast_1d(predicted)
    bad_values.check_memory((classes or 0) ** 2, lambda: bad_values.explain_size(target, -1, bins, "target", target))
    with contextlib.suppress(OutOfTable):
        return pairs.count(target, predicted, classes, pairs.guess(target, predicted) if classes is None else classes)
    top, cause = bad_values.scan_pairs(target, predicted, bins)
    bad_values.check_memory(bins.length(top) ** 2, cause)
    with contextlib.suppress(OutOfTable):
        return pairs.count(target, predicted, classes, bins.length(top))
    raise Mismatch(bad_values.CHANGED)


def _count(values: Array, weights: Array | None, bins: Bins, dim: int | None) -> Array:
    rows = 1 if dim is None else math.prod(values.shape[:dim] + values.shape[dim + 1 :])
    rows *= 1 if dim in (None, values.ndim - 1) else 2  # For any other axis, a transposed copy is made too.
    bad_values.check_memory(max(1, rows) * bins.length(-1), lambda: bad_values.explain_size(values, -1, bins))
    with contextlib.suppress(OutOfTable):
        if dim is None:
            return flat.count(values, weights, bins)
        return batched.count_with_guess(values, weights, bins, dim)
    top = bad_values.scan(values, bins)
    bad_values.check_memory(rows * bins.length(top), lambda: bad_values.explain_size(values, top, bins))
    with contextlib.suppress(OutOfTable):
        if dim is None:
            return flat.count_into_result(values, weights, bins, bins.length(top))
        return batched.count(values, weights, bins, dim, bins.length(top))
    raise Mismatch(bad_values.CHANGED)
