"""Scans the input for its largest value, and words the errors for bad values, huge results and overflow."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from dlnb.core.errors import BadValue, Overflow, TooLarge
from dlnb.core.units import format_size
from dlnb.kernels.common import tiles
from dlnb.kernels.common.arguments import IGNORED, Bins
from dlnb.kernels.common.tiles import Array
from dlnb.machine.memory import free_memory

CHANGED = "The values changed while they were counted. Count a copy, or stop what writes to them."
SURELY_FITS = 2**23  # Counters. Asking for the free memory would take longer than a small call does.
_PIECE = 2**15


def scan(values: Array, bins: Bins, name: str = "input", target: Array | None = None) -> int:
    """The largest value to count, or -1. Raises for the first bad value. Skips places where `target` is `IGNORED`."""
    top = -1
    for start, piece, ignored in _pieces(values, target):
        if piece.dtype.kind != "f":
            high = int(piece.max())
            if ignored is None and piece.min() >= 0 and (bins.size is None or high < bins.size):
                top = max(top, high)
                continue
        wrong = tiles.out_of_range(piece, bins)
        counted = ~wrong if bins.drop else np.ones(len(piece), bool)
        if piece.dtype.kind == "f":
            wrong |= ~np.isfinite(piece) | (np.floor(piece) != piece)
        if ignored is not None:
            counted &= ~ignored
        wrong &= counted
        if wrong.any():
            place = int(wrong.argmax())
            where = describe_entry(name, start + place, values.shape, piece[place])
            raise BadValue(f"{where}, {_reason(piece[place], bins, paired=target is not None)}")
        if counted.any():
            top = max(top, int(piece[counted].max()))
    return top


def scan_pairs(target: Array, predicted: Array, bins: Bins) -> tuple[int, Callable[[], str]]:
    """The largest class, and the `cause` to pass to `check_memory`."""
    sides = {"target": target, "predicted": predicted}
    tops = {name: scan(values, bins, name, target) for name, values in sides.items()}
    name = max(tops, key=tops.__getitem__)
    return tops[name], lambda: explain_size(sides[name], tops[name], bins, name, target)


def check_memory(counters: int, cause: Callable[[], str], free: Callable[[], int] = free_memory) -> None:
    """Refuses before allocating. The system may grant memory that it doesn't have, and then kill the kernel."""
    if counters > SURELY_FITS and 8 * counters > (available := free()):
        need = format_size(8 * counters) if counters < 2**47 else "over 1,000 TB"
        raise TooLarge(f"The result would take {need}, with {format_size(available)} free. {cause()}")


def explain_size(values: Array, top: int, bins: Bins, name: str = "input", target: Array | None = None) -> str:
    """Names the argument or the value that makes the result so large, and the fix."""
    if bins.size is not None or bins.minlength > top:
        asked = "classes" if target is not None else "minlength" if bins.size is None else "size"
        return f"`{asked}` is {bins.length(top):,}. Pass a smaller one."
    for start, piece, ignored in _pieces(values, target):
        wide: Any = np.longdouble if tiles.is_float(piece) else np.uint64
        places = np.flatnonzero(piece.astype(wide) == wide(top))
        for place in places if ignored is None else places[~ignored[places]]:
            fix = "If such values are ids, number them with unique(return_inverse=True)."
            drop = ' To skip them, pass `size` and `out_of_range="drop"`.' if target is None else ""
            return f"{describe_entry(name, start + int(place), values.shape, piece[place])}. {fix}{drop}"
    return ""


def may_overflow(weights: Array) -> bool:
    """Whether a sum of these integers could leave int64."""
    if weights.size << 8 * weights.itemsize < 2**63:
        return False
    if weights.size < _PIECE:  # argmax and argmin have a fifth of the overhead of max and min.
        return bool(weights.size * max(weights.item(weights.argmax()), -weights.item(weights.argmin())) >= 2**63)
    bound = int(np.bitwise_or.reduce(weights, axis=None))  # One pass, unless some are negative.
    return weights.size * (bound if bound >= 0 else max(int(weights.max()), -int(weights.min()))) >= 2**63


def check_sums(exact: Array, rough: Array) -> None:
    """Raises if a sum in int64 (`exact`) wrapped around, which puts it 2**64 away from the sum in floats (`rough`)."""
    if (wrapped := np.abs(rough - exact) > 2.0**63).any():
        place = int(wrapped.argmax())
        where = describe_entry("result", place, exact.shape, f"about {rough.flat[place]:.3g}")
        raise Overflow(f"The weights add up to more than int64 holds: {where}. Pass them as floats.")


def _pieces(values: Array, target: Array | None) -> Iterator[tuple[int, Array, Array | None]]:
    start = 0
    values = np.atleast_1d(values)
    for index in tiles.cut(values.shape, _PIECE):
        piece = tiles.plain(values[index])
        ignored = None if target is None else tiles.plain(np.atleast_1d(target)[index]) == IGNORED
        yield start, piece, ignored if ignored is not None and ignored.any() else None
        start += len(piece)


def describe_entry(name: str, place: int, shape: tuple[int, ...], value: Any) -> str:
    index = str([int(part) for part in np.unravel_index(place, shape)]) if shape else ""
    return f"{name}{index} is {value!s}"


def _reason(value: Any, bins: Bins, paired: bool) -> str:
    if not np.isfinite(value) or np.floor(value) != value:
        return "which is not a whole number. Round the values, or remove such ones."
    if paired:
        limit = "classes start at 0" if value < 0 else f"`classes` is {bins.size}"
        return f"but {limit}. To leave a pair out, set its target to {IGNORED}."
    if value < 0:
        return 'but bins start at 0. To skip such values, pass `out_of_range="drop"`.'
    return f'but there are only {bins.size} bins. Ask for more, or pass `out_of_range="drop"` to skip such values.'
