"""The tables that one thread counts into, one class for each kind of loop. A table grows for a larger value."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from dlnb.kernels.common.tiles import Array, OutOfTable
from dlnb.kernels.cpu.jit import Loop

_FLUSH = 2**31  # Values between flushes. Even with one more tile, a 32-bit counter can't overflow.
_PADDING = 16  # Counters between two copies of a table. Without them, a bin's copies would share a cache set.


@dataclass(frozen=True)
class Limits:
    top: int  # The largest value of the sample.
    ceiling: int  # No table grows for a value from here up.
    drop_from: int  # See `tiles.drop_from`.

    def capacity(self, value: int) -> int:
        if not 0 <= value < self.ceiling:
            raise OutOfTable
        return max(256, 1 << value.bit_length())


class CountTable:
    _total: Array  # The count of each value, once `length` has been called.

    def add(self, values: Array) -> None:
        raise NotImplementedError

    def length(self) -> int:
        """The largest value counted, plus one. Call it once, after the last `add`."""
        return _used_length(self._total, 0)

    def add_to(self, result: Array) -> None:
        """Bins past the end of `result` are left out."""
        _add(result, self._total)


class Interleaved(CountTable):
    """Several copies of 32-bit counters, for the loops `interleaved` and `runs`."""

    def __init__(self, loop: Loop, limits: Limits, copies: int) -> None:
        self._loop, self._limits, self._copies = loop, limits, copies
        self._total = np.zeros(0, np.int64)
        self._allocate(limits.capacity(limits.top))

    def add(self, values: Array) -> None:
        while True:
            self._pending += len(values)
            done = self._loop(values, self._table, self._capacity, self._limits.drop_from)
            if done == len(values):
                break
            values = values[done:]
            self._flush(self._limits.capacity(int(values[0])))
        if self._pending > _FLUSH:
            self._flush(self._capacity)

    def length(self) -> int:
        self._flush(0)
        return _used_length(self._total, self._limits.top)

    def _flush(self, capacity: int) -> None:
        total = self._table[:, : self._capacity].sum(0, np.int64)
        _add(total, self._total)
        self._total = total
        self._allocate(max(capacity, self._capacity) if capacity else 0)

    def _allocate(self, capacity: int) -> None:
        self._capacity, self._pending = capacity, 0
        self._table = np.zeros((self._copies if capacity <= 2**16 else 1, capacity + _PADDING), np.uint32)


class FewBytes(CountTable):
    def __init__(self, loop: Loop, common: Array) -> None:
        self._loop, self._common = loop, common
        self._total = np.zeros(256, np.int64)

    def add(self, values: Array) -> None:
        self._loop(values, self._total, self._common)


class BytePairs(CountTable):
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._table, self._total = np.zeros(2**16, np.uint8), np.zeros(256, np.int64)

    def add(self, values: Array) -> None:
        start = values.ctypes.data % 2
        stop = start + (len(values) - start) // 2 * 2
        self._loop(values[start:stop].view(np.uint16), self._table, self._total)
        for single in (*values[:start], *values[stop:]):
            self._total[single] += 1

    def length(self) -> int:
        square = self._table.reshape(256, 256)
        self._total += square.sum(0, np.uint16).astype(np.int64) + square.sum(1, np.uint16)
        return super().length()


class ByteCounters(CountTable):
    def __init__(self, loop: Loop, limits: Limits) -> None:
        self._loop, self._limits = loop, limits
        self._table = np.zeros(limits.capacity(limits.top), np.uint8)
        self._new_carries = np.empty(0, np.int64)
        self._carries: list[Array] = []

    def add(self, values: Array) -> None:
        if len(self._new_carries) < len(values):
            self._new_carries = np.empty(len(values), np.int64)
        while True:
            done, carried = self._loop(values, self._table, self._new_carries, self._limits.drop_from)
            if carried:
                self._carries.append(self._new_carries[:carried].copy())
            if done == len(values):
                return
            values = values[done:]
            self._table = _grown(self._table, self._limits.capacity(int(values[0])))

    def length(self) -> int:
        carried = [int(carries.max()) + 1 for carries in self._carries]
        return max([_used_length(self._table, self._limits.top), *carried])

    def add_to(self, result: Array) -> None:
        _add(result, self._table)
        for carries in self._carries:
            np.add.at(result, carries[carries < len(result)], 256)


class Sums(CountTable):
    """64-bit sums, for the loop `rows` (in Numba or NumPy) on a single row."""

    def __init__(self, loop: Loop, limits: Limits, dtype: np.dtype[Any]) -> None:
        self._loop, self._limits = loop, limits
        self._table = np.zeros(limits.capacity(limits.top), dtype)
        self._length = 0

    def add(self, values: Array, weights: Array | None = None) -> None:
        while True:
            done, length = self._loop(values, weights, self._table[None], self._limits.drop_from)
            self._length = max(self._length, length)
            if done == len(values):
                return
            values, weights = values[done:], None if weights is None else weights[done:]
            self._table = _grown(self._table, self._limits.capacity(int(values[0])))

    def length(self) -> int:
        return self._length

    def add_to(self, result: Array) -> None:
        with np.errstate(all="ignore"):
            _add(result, self._table[: self._length])


def _add(result: Array, table: Array) -> None:
    shared = min(len(result), len(table))
    result[:shared] += table[:shared]


def _grown(table: Array, capacity: int) -> Array:
    larger = np.zeros(max(capacity, len(table)), table.dtype)
    larger[: len(table)] = table
    return larger


def _used_length(table: Array, start: int) -> int:
    """The index after the last bin that is not empty. Bins before `start` are not searched."""
    found = np.flatnonzero(table[start:] != 0)
    return start + int(found[-1]) + 1 if len(found) else 0
