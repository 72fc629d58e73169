"""The counting loops that Numba compiles. `jit` gives them their types.

Numba checks no index, so each loop compares every value with the table's length, as uint64, where a negative is huge.
It stops at the first value that doesn't fit, and returns how many came before. Values from `drop_from` up are dropped,
unless that is the largest uint64. Numba's cache watches one file, so the loops call nothing outside this.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic

Array = np.ndarray[Any, Any]
U: Any = np.uint64  # An unsigned index spares Numba's test for a negative one.

_ALL = U(2**64 - 1)
_PREFETCH_AHEAD = U(512)  # Values.
_RUN = 64
_BLOCK = 4096


def _prefetch_intrinsic(_context: Any, array: Any, index: Any) -> Any:
    """A prefetch, so that counting and reading memory overlap. Past the end of the array it does nothing."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(signature.args[0])(context, builder, args[0]).data
        address = builder.bitcast(builder.gep(data, [args[1]]), cgutils.voidptr_t)
        word = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [address.type, word, word, word])
        hint = builder.module.declare_intrinsic("llvm.prefetch", [address.type], kind)
        builder.call(hint, [address, word(0), word(3), word(1)])
        return context.get_dummy_value()

    return types.none(array, index), generate


_prefetch: Any = intrinsic(_prefetch_intrinsic)


@njit(inline="always")
def _one_by_one(values: Array, start: int, stop: int, table: Array, capacity: Any, drop_from: Any) -> int:
    for i in range(start, stop):
        value = U(values[U(i)])
        counted = (value < drop_from) | (drop_from == _ALL)
        value *= U(counted)  # No branch, since dropped values may be many and scattered.
        if value >= capacity:
            return i
        table[value] += counted
    return stop


def interleaved(values: Array, table: Array, capacity: Any, drop_from: Any) -> int:
    """Neighbours go to different rows of `table`, so that equal ones don't wait for each other's store.

    The table has 1, 2, 4 or 8 rows, and `capacity` is a power of two.
    """
    count, last = len(values), len(table) - 1
    t0, t1, t2, t3 = table[0], table[1 & last], table[2 & last], table[3 & last]
    t4, t5, t6, t7 = table[4 & last], table[5 & last], table[6 & last], table[7 & last]
    start = 0
    while start < count:
        while start + 8 <= count:
            i = U(start)
            _prefetch(values, i + _PREFETCH_AHEAD)
            a, b, c, d = U(values[i]), U(values[i + U(1)]), U(values[i + U(2)]), U(values[i + U(3)])
            e, f, g, h = U(values[i + U(4)]), U(values[i + U(5)]), U(values[i + U(6)]), U(values[i + U(7)])
            if a | b | c | d | e | f | g | h >= capacity:
                break
            t0[a] += 1
            t1[b] += 1
            t2[c] += 1
            t3[d] += 1
            t4[e] += 1
            t5[f] += 1
            t6[g] += 1
            t7[h] += 1
            start += 8
        stop = min(start + 8, count)
        start = _one_by_one(values, start, stop, t0, capacity, drop_from)
        if start < stop:
            break
    return start


def runs(values: Array, table: Array, capacity: Any, drop_from: Any) -> int:
    """For long runs of equal values. A SIMD comparison finds a block all equal, which is then one addition."""
    count, row = len(values), table[0]
    for start in range(0, count, _RUN):
        stop = min(start + _RUN, count)
        if stop - start == _RUN:
            first, differ = values[start], False
            for j in range(_RUN):
                differ |= values[U(start + j)] != first
            for j in range(0, _RUN, 8):
                _prefetch(values, U(start + j) + _PREFETCH_AHEAD)
            if not differ and U(first) < capacity:
                row[U(first)] += _RUN
                continue
        done = _one_by_one(values, start, stop, row, capacity, drop_from)
        if done < stop:
            return done
    return count


def few_bytes(values: Array, table: Array, common: Array) -> None:
    """For bytes with few distinct values. One SIMD pass over a block counts each of `common`. `table` has 256 bins."""
    for start in range(0, len(values), _BLOCK):
        block = values[start : start + _BLOCK]
        left = len(block)
        for value in common:
            found = np.uint16(0)
            for i in range(len(block)):
                found = np.uint16(found + (block[i] == value))
            table[value] += found
            left -= int(found)
        if left:
            for i in range(len(block)):
                rare = True
                for value in common:
                    rare &= block[i] != value
                if rare:
                    table[block[i]] += 1


def byte_pairs(values: Array, table: Array, carries: Array) -> None:
    """For other bytes. Two are read as one 16-bit value, which halves the stores. `table` has 8-bit counters."""
    for value in values:
        low = np.uint8(table[value] + 1)
        table[value] = low
        if low == 0:
            carries[U(value & 255)] += 256
            carries[U(value >> 8)] += 256


def byte_counters(values: Array, table: Array, carries: Array, drop_from: Any) -> tuple[int, int]:
    """For tables larger than the cache: each bin has an 8-bit counter, and is listed in `carries` when that wraps.

    Also returns the number of carries. `carries` is as long as `values`.
    """
    capacity, carried = U(len(table)), 0
    for i in range(len(values)):
        _prefetch(values, U(i) + _PREFETCH_AHEAD)
        value = U(values[i])
        if value >= capacity:
            if value >= drop_from and drop_from != _ALL:
                continue
            return i, carried
        low = np.uint8(table[value] + 1)
        table[value] = low
        if low == 0:
            carries[carried] = value
            carried += 1
    return len(values), carried


def rows(values: Array, weights: Array | None, table: Array, drop_from: Any) -> tuple[Any, Any]:
    """Adds each row of `values`, in order, to its row of `table`. Also returns the largest value counted, plus one."""
    capacity, length = U(table.shape[1]), U(0)
    width = len(values) // len(table)
    for row in range(len(table)):
        for i in range(U(row * width), U((row + 1) * width)):
            value = U(values[i])
            if value >= length:  # This is rare, so tracking the maximum costs nothing beyond the bounds check.
                if value >= drop_from and drop_from != _ALL:
                    continue
                if value >= capacity:
                    return np.intp(i), np.intp(length)
                length = value + U(1)
            if weights is None:
                table[row, value] += 1
            else:
                table[row, value] += table.dtype.type(weights[i])
    return len(values), np.intp(length)


def pairs(target: Array, predicted: Array, table: Array, ignored: int) -> tuple[Any, Any]:
    """Counts in a square table. Also returns the largest class counted, plus one."""
    capacity, length = U(len(table)), U(0)
    for i in range(len(target)):
        label = target[i]
        row, column = U(label), U(predicted[i])
        if row >= length or column >= length:
            if label == ignored:
                continue
            if row >= capacity or column >= capacity:
                return i, np.intp(length)
            length = max(row, column) + U(1)
        table[row, column] += 1
    return len(target), np.intp(length)
