"""Counts a whole array in one pass. A sample chooses the loop and the first size of its tables."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from dlnb.kernels.common import tiles
from dlnb.kernels.common.arguments import Bins
from dlnb.kernels.common.tiles import TILE, Array, Index, Outside
from dlnb.kernels.cpu import count_tables, jit, numpy_loops, thread_pool
from dlnb.kernels.cpu.count_tables import Room, Tally

_SEGMENTS = 64
_FEW_BYTES = 10
_CACHED = 2**17  # Bins.
_SPARSE = 2**26  # Bins. From here up, the free memory is checked first.


def count(values: Array, weights: Array | None, bins: Bins) -> Array:
    """Raises `Outside` for a wrong value, and for one so large that most bins would stay empty."""
    values, weights = _flattened(values, weights)
    sample = tiles.whole(tiles.sample(values), bins)
    counted = sample[~tiles.beyond(sample, bins)] if bins.drop else sample
    top = int(counted.max(initial=0))
    segments = _segments(values.size, top) if weights is not None else 1
    room = Room(top, min(max(values.size // segments, 2**16), _SPARSE), tiles.kept_below(values, bins))
    room.capacity(top)
    make = _choose(values, sample, room) if weights is None else None
    parts = _counts(values, bins, make, top) if make else _sums(values, weights, bins, room, segments)
    length = max([top + 1 if len(counted) else 0, *(part.length() for part in parts)])
    if bins.size is not None and length > bins.size and not bins.drop:
        raise Outside
    result = np.zeros(bins.length(length - 1), tiles.sum_type(weights))
    for part in parts:
        part.add_to(result)
    return result


def directly(values: Array, weights: Array | None, bins: Bins, length: int) -> Array:
    """Into the result itself, on one thread, so that only the pages with counts are ever touched."""
    values, weights = _flattened(values, weights)
    result = np.zeros(length, tiles.sum_type(weights))
    loop, kept = rows_loop(values, weights), tiles.kept_below(values, bins)
    for index in tiles.cut(values.shape):
        tile = tiles.whole(values[index], bins)
        if loop(tile, None if weights is None else tiles.plain(weights[index]), result[None], kept)[0] < len(tile):
            raise Outside
    return result


def rows_loop(values: Array, weights: Array | None) -> jit.Loop:
    types = tiles.whole_type(values), None if weights is None else tiles.plain_type(weights)
    return jit.loop(values.size, "rows", *types) or numpy_loops.rows


def _flattened(values: Array, weights: Array | None) -> tuple[Array, Array | None]:
    if weights is None:
        return tiles.flatten(values, any_order=True)[0], None
    values, weights = tiles.flatten(values, weights, any_order=not tiles.is_float(weights))
    return values, weights


def _choose(values: Array, sample: Array, room: Room) -> Callable[[], Tally] | None:
    def loop(name: str) -> jit.Loop | None:
        return jit.loop(values.size, name, sample.dtype)

    if room.top >= _CACHED:
        return (narrow := loop("narrow")) and partial(count_tables.Narrow, narrow, room)
    near, far = _likeness(values)
    if far > 0.85:
        return (runs := loop("runs")) and partial(count_tables.Lanes, runs, room, 1)
    alike = near > 0.25
    if sample.dtype == np.uint8:
        if len(common := np.flatnonzero(np.bincount(sample))) <= _FEW_BYTES:
            return (sweeps := loop("sweeps")) and partial(count_tables.Sweeps, sweeps, common.astype(np.uint8))
        if values.size >= 2 * jit.LARGE and not alike:
            couples = jit.loop(values.size, "couples", np.dtype(np.uint16))
            return couples and partial(count_tables.Couples, couples)
    # More lanes part more equal neighbours, as long as all fit in the first-level cache.
    lanes = 8 if room.top < 64 or alike else 4 if room.top < 512 else 2 if room.top < 2048 else 1
    return (by_lanes := loop("lanes")) and partial(count_tables.Lanes, by_lanes, room, lanes)


def _likeness(values: Array) -> tuple[float, float]:
    """The share of values that equal the next one, and of those that seem to begin a run of 64."""
    if values.ndim > 1 or values.size < 2**12:
        return 0, 0
    step = (values.size // 64) | 1
    first, second, middle, last = (values[offset : values.size - 64 + offset : step] for offset in (0, 1, 31, 64))
    near = first == second
    return np.count_nonzero(near) / len(near), np.count_nonzero(near & (first == middle) & (first == last)) / len(near)


def _counts(values: Array, bins: Bins, make: Callable[[], Tally], top: int) -> list[Tally]:
    def work(indices: Iterator[Index]) -> Tally:
        tally = make()
        for index in indices:
            tally.add(tiles.whole(values[index], bins))
        return tally

    threads = max(1, min(thread_pool.threads(), values.size // max(TILE, 2 * top)))
    in_place = values.flags.c_contiguous and values.dtype == tiles.whole_type(values) and values.flags.aligned
    most = min(max(values.size // (8 * threads), TILE), 2**22 // values.itemsize) if in_place else TILE
    return thread_pool.share(work, tiles.cut(values.shape, most), threads)


def _segments(count: int, top: int) -> int:
    """Each has a table of its own. The number of threads has no say, so it can't change a float sum."""
    most = count // max(jit.LARGE // 2, 4 * top)
    return min(_SEGMENTS, 1 << max(0, most.bit_length() - 1))


def _sums(values: Array, weights: Array | None, bins: Bins, room: Room, segments: int) -> list[Tally]:
    loop, indices = rows_loop(values, weights), tiles.cut(values.shape)
    parts: dict[int, Tally] = {}

    def work(numbers: Iterator[int]) -> None:
        for number in numbers:
            parts[number] = tally = count_tables.Sums(loop, room, tiles.sum_type(weights))
            for index in indices[number * len(indices) // segments : (number + 1) * len(indices) // segments]:
                tally.add(tiles.whole(values[index], bins), None if weights is None else tiles.plain(weights[index]))

    thread_pool.share(work, range(segments), segments)
    return [parts[number] for number in range(segments)]
