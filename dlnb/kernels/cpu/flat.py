"""Counts a whole array in one pass. A sample of it decides which loop runs, and the first size of the tables."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from dlnb.kernels.common import tiles
from dlnb.kernels.common.arguments import Bins
from dlnb.kernels.common.tiles import TILE, Array, Index, OutOfTable
from dlnb.kernels.cpu import count_tables, jit, numpy_loops, thread_pool
from dlnb.kernels.cpu.count_tables import CountTable, Limits

_SEGMENTS = 64
_FEW_BYTES = 10
_CACHED = 2**17  # Bins.
_SPARSE = 2**26  # Bins. From here up, the free memory is checked first.


def count(values: Array, weights: Array | None, bins: Bins) -> Array:
    """Raises `OutOfTable` for an invalid value, and for a value so large that most bins would stay empty."""
    values, weights = _flattened(values, weights)
    sample = tiles.as_integers(tiles.sample(values), bins)
    counted = sample[~tiles.out_of_range(sample, bins)] if bins.drop else sample
    top = int(counted.max(initial=0))
    segments = _segments(values.size, top) if weights is not None else 1
    limits = Limits(top, min(max(values.size // segments, 2**16), _SPARSE), tiles.drop_from(values, bins))
    limits.capacity(top)
    make = _choose_table(values, sample, limits) if weights is None else None
    parts = _counts(values, bins, make, top) if make else _sums(values, weights, bins, limits, segments)
    length = max([top + 1 if len(counted) else 0, *(part.length() for part in parts)])
    if bins.size is not None and length > bins.size and not bins.drop:
        raise OutOfTable
    result = np.zeros(bins.length(length - 1), tiles.sum_type(weights))
    for part in parts:
        part.add_to(result)
    return result


def count_into_result(values: Array, weights: Array | None, bins: Bins, length: int) -> Array:
    """Counts straight into the result on one thread, so that only the memory pages with counts are touched."""
    values, weights = _flattened(values, weights)
    result = np.zeros(length, tiles.sum_type(weights))
    loop, drop_from = rows_loop(values, weights), tiles.drop_from(values, bins)
    for index in tiles.cut(values.shape):
        tile = tiles.as_integers(values[index], bins)
        if loop(tile, None if weights is None else tiles.plain(weights[index]), result[None], drop_from)[0] < len(tile):
            raise OutOfTable
    return result


def rows_loop(values: Array, weights: Array | None) -> jit.Loop:
    types = tiles.integer_type(values), None if weights is None else tiles.plain_type(weights)
    return jit.loop(values.size, "rows", *types) or numpy_loops.rows


def _flattened(values: Array, weights: Array | None) -> tuple[Array, Array | None]:
    if weights is None:
        return tiles.flatten(values, any_order=True)[0], None
    values, weights = tiles.flatten(values, weights, any_order=not tiles.is_float(weights))
    return values, weights


def _choose_table(values: Array, sample: Array, limits: Limits) -> Callable[[], CountTable] | None:
    def loop(name: str) -> jit.Loop | None:
        return jit.loop(values.size, name, sample.dtype)

    if limits.top >= _CACHED:
        return (compiled := loop("byte_counters")) and partial(count_tables.ByteCounters, compiled, limits)
    near, far = _repeat_shares(values)
    if far > 0.85:
        return (runs := loop("runs")) and partial(count_tables.Interleaved, runs, limits, 1)
    alike = near > 0.25
    if sample.dtype == np.uint8:
        if len(common := np.flatnonzero(np.bincount(sample))) <= _FEW_BYTES:
            return (compiled := loop("few_bytes")) and partial(count_tables.FewBytes, compiled, common.astype(np.uint8))
        if values.size >= 2 * jit.LARGE and not alike:
            compiled = jit.loop(values.size, "byte_pairs", np.dtype(np.uint16))
            return compiled and partial(count_tables.BytePairs, compiled)
    # More copies keep more equal neighbours apart, as long as all copies fit in the L1 cache.
    copies = 8 if limits.top < 64 or alike else 4 if limits.top < 512 else 2 if limits.top < 2048 else 1
    return (compiled := loop("interleaved")) and partial(count_tables.Interleaved, compiled, limits, copies)


def _repeat_shares(values: Array) -> tuple[float, float]:
    """The share of values that equal the next value, and the share that seem to begin a run of 64 equal values."""
    if values.ndim > 1 or values.size < 2**12:
        return 0, 0
    step = (values.size // 64) | 1
    first, second, middle, last = (values[offset : values.size - 64 + offset : step] for offset in (0, 1, 31, 64))
    near = first == second
    return np.count_nonzero(near) / len(near), np.count_nonzero(near & (first == middle) & (first == last)) / len(near)


def _counts(values: Array, bins: Bins, make: Callable[[], CountTable], top: int) -> list[CountTable]:
    def work(indices: Iterator[Index]) -> CountTable:
        count_table = make()
        for index in indices:
            count_table.add(tiles.as_integers(values[index], bins))
        return count_table

    threads = max(1, min(thread_pool.threads(), values.size // max(TILE, 2 * top)))
    in_place = values.flags.c_contiguous and values.dtype == tiles.integer_type(values) and values.flags.aligned
    most = min(max(values.size // (8 * threads), TILE), 2**22 // values.itemsize) if in_place else TILE
    return thread_pool.run_jobs(work, tiles.cut(values.shape, most), threads)


def _segments(count: int, top: int) -> int:
    """How many segments to sum separately. It ignores the thread count, which therefore can't change a float sum."""
    most = count // max(jit.LARGE // 2, 4 * top)
    return min(_SEGMENTS, 1 << max(0, most.bit_length() - 1))


def _sums(values: Array, weights: Array | None, bins: Bins, limits: Limits, segments: int) -> list[CountTable]:
    loop, indices = rows_loop(values, weights), tiles.cut(values.shape)
    parts: dict[int, CountTable] = {}

    def work(numbers: Iterator[int]) -> None:
        for number in numbers:
            parts[number] = count_table = count_tables.Sums(loop, limits, tiles.sum_type(weights))
            for index in indices[number * len(indices) // segments : (number + 1) * len(indices) // segments]:
                count_table.add(
                    tiles.as_integers(values[index], bins), None if weights is None else tiles.plain(weights[index])
                )

    thread_pool.run_jobs(work, range(segments), segments)
    return [parts[number] for number in range(segments)]
