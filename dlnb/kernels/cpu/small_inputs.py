"""The fast path for small, ordinary calls. These functions return None for any other call, and for a bad value."""

import numpy as np

from dlnb.kernels.common.arguments import IGNORED, Bins
from dlnb.kernels.common.bad_values import SURELY_FITS, may_overflow
from dlnb.kernels.common.tiles import KEEP_ALL, Array, sum_type
from dlnb.kernels.cpu import jit, thread_pool
from dlnb.kernels.cpu.jit import LARGE, SMALL

_ONE_THREAD = 2**21  # Values. With fewer, a second thread saves less than it takes to plan and start.
# For each integer type, the unsigned type of the same width, and the largest value that the type itself holds.
_INTEGERS = {
    np.dtype(f"{kind}{size}"): (np.dtype(f"u{size}"), int(np.iinfo(f"{kind}{size}").max))
    for kind in "iu"
    for size in (1, 2, 4, 8)
}
_INT64 = np.dtype(np.int64)
_FLOATS = {np.dtype(np.float32), np.dtype(np.float64)}


def count(values: Array, weights: Array | None, bins: Bins, dim: int | None) -> Array | None:
    """The result is int64, or float64 for float weights."""
    total = values.size
    if not 0 < total < LARGE or (dim is not None and dim != values.ndim - 1):
        one_thread = LARGE <= total < _ONE_THREAD and weights is None and dim is None and thread_pool.threads() <= 2
        in_place = one_thread and values.dtype in _INTEGERS and values.flags.c_contiguous
        return _interleaved(values.ravel(), bins.minlength, bins.size) if in_place else None
    flat = values.ravel()
    if flat.dtype not in _INTEGERS:
        if flat.dtype.kind != "b":
            return None
        flat = flat.astype(np.uint8)
    if weights is None and dim is None:
        return _counts(flat, bins)
    top = _top(flat)
    length = top + 1 if bins.size is None and top >= bins.minlength else bins.length(top)
    rows = 1 if dim is None else total // values.shape[-1]
    if not 0 <= top < length or rows * length > SURELY_FITS:
        return None
    if weights is not None:
        weights = weights.ravel()
        if weights.dtype not in _FLOATS and (weights.dtype not in _INTEGERS or may_overflow(weights)):
            return None
    result = _by_rows(flat, weights, rows, length) if total >= SMALL else None
    if result is None:
        keys = flat if flat.dtype.char not in "LQ" else flat.view(_INT64)  # bincount refuses uint64.
        if rows > 1:
            keys = (keys.reshape(rows, -1) + np.arange(0, rows * length, length)[:, None]).ravel()
        if weights is None or weights.dtype.kind == "f":
            result = np.bincount(keys, weights, rows * length)
        else:
            result = np.zeros(rows * length, _INT64)
            np.add.at(result, keys, weights.astype(_INT64, copy=False))
    return result if dim is None else result.reshape(*values.shape[:-1], length)


def pairs(target: Array, predicted: Array, classes: int | None) -> Array | None:
    small = target.size < SMALL
    if not 0 < target.size < LARGE or not (small or (target.flags.carray and predicted.flags.carray)):
        return None
    rows, columns = target.ravel(), predicted.ravel()
    tops = _top(rows), _top(columns)
    length = max(tops) + 1 if classes is None else classes
    if min(tops) < 0 or max(tops) >= length or length * length > SURELY_FITS:
        return None
    if loop := jit.loop(len(rows), "pairs", rows.dtype, columns.dtype):
        table = np.zeros((length, length), _INT64)
        return table if loop(rows, columns, table, IGNORED)[0] == len(rows) else None
    if not small:  # The keys would be as large as the input.
        return None
    keys = rows.astype(_INT64, copy=False) * length + columns.astype(_INT64, copy=False)
    return np.bincount(keys, None, length * length).reshape(length, length)


def _top(values: Array) -> int:
    """The largest value, or -1 if one is negative or the type is unusual."""
    known = _INTEGERS.get(values.dtype)
    if known is None:
        return -1
    unsigned = values.view(known[0])
    # argmax has a fifth of the overhead of max, but copies what is read-only.
    top: int = unsigned.item(unsigned.argmax()) if len(values) < SMALL or values.flags.carray else int(unsigned.max())
    return top if top <= known[1] else -1


def _counts(values: Array, bins: Bins) -> Array | None:
    least, size, _ = bins
    if len(values) < SMALL:
        top = values.item(values.argmax())
    elif (result := _interleaved(values, least, size)) is not None:
        return result
    elif (top := _top(values)) < 0:
        return None
    length = size if size is not None else top + 1 if top >= least else least
    if not 0 <= top < length <= SURELY_FITS:
        return None
    if len(values) >= SMALL:
        result = _interleaved(values, length, size) if length < len(values) >> 2 else _by_rows(values, None, 1, length)
        if result is not None:
            return result
    try:
        return np.bincount(values if values.dtype.char not in "LQ" else values.view(_INT64), None, length)
    except ValueError:  # A value is negative.
        return None


def _interleaved(values: Array, least: int, size: int | None) -> Array | None:
    """For few bins. The table is a sample's largest value rounded up to a power of two; a larger value gives None."""
    count, sample = len(values), values[:: -(len(values) >> 6 | 1)]
    top = sample.item(sample.argmax())
    length = max(top + 1, least) if size is None else size
    if not (0 <= top < length < count >> 2 and values.flags.aligned):
        return None
    if not (loop := jit.loop(count, "interleaved", values.dtype)):
        return None
    capacity = 1 << (length - 1).bit_length()
    table = np.zeros((8 if top < 16 and count > 2**14 else 1, capacity), np.uint32)
    if loop(values, table, capacity, KEEP_ALL) < count:
        return None
    counts: Array = table[0] if len(table) == 1 else np.add.reduce(table)
    if length < capacity and len(later := counts[length:].nonzero()[0]):
        if size is not None:
            return None
        length += later.item(-1) + 1
    return counts[:length].astype(_INT64)


def _by_rows(values: Array, weights: Array | None, rows: int, length: int) -> Array | None:
    if not values.flags.aligned or not (weights is None or weights.flags.aligned):
        return None
    if loop := jit.loop(len(values), "rows", values.dtype, None if weights is None else weights.dtype):
        result = np.zeros(rows * length, sum_type(weights))
        if loop(values, weights, result.reshape(rows, length), KEEP_ALL)[0] == len(values):
            return result
    return None
