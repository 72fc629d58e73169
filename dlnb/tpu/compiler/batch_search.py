"""Searches for the largest batch that fits on a target, with few compilations."""

from collections.abc import Callable

from dlnb.tpu.compiler.targets import Target

_TRIES = 9
_CLOSE = 1.07  # The search ends once a batch that is only this much larger doesn't fit.
_MOST = 2**17  # The most rows on one device.


def largest(need: Callable[[int], tuple[bool, int | None]], first: int, target: Target) -> int | None:
    """`need` compiles a batch size, and returns whether it fits and the bytes that it needs.

    Memory is nearly linear in the batch size, which guides the guesses. The result is always a size that was compiled.
    """
    low, high, size = 0, 0, first // target.devices  # Rows on one device: `low` fits, and `high` doesn't, unless 0.
    points: list[tuple[int, int]] = []
    for _ in range(_TRIES):
        fits, needed = need(size * target.devices)
        low, high = (size, high) if fits else (low, size)
        points += [(size, needed)] if needed else []
        if low >= _MOST or (high and high <= max(low + 1, low * _CLOSE)):
            break
        size = _guess(points[-2:], target.capacity, low, high)
    return low * target.devices or None


def _guess(points: list[tuple[int, int]], capacity: int, low: int, high: int) -> int:
    (size, needed), (other, others) = [(0, 0), (0, 0), *points][-2:]
    slope = (others - needed) / (other - size) if other != size else 0
    guess = other + (0.98 * capacity - others) / slope if slope > 0 else (low + high) / 2 if high else 8 * low
    if high and guess >= high / 1.03:
        guess = high / 1.06 if guess < 1.1 * high else (low + high) / 2
    guess = min(_MOST, max(guess, low * 1.06, low + 1), high - 1 if high else _MOST)
    rounded = int(guess) // 8 * 8
    return rounded if rounded > low and guess > 128 else int(guess)
