"""The Triton kernels. Offsets are 64-bit, and every value is compared with the size before it is an address.

Triton makes an integer argument that is 1 into a constant, so none of them may be used as a tensor.
"""

import triton
import triton.language as tl

from dlnb.kernels.common import arguments
from dlnb.kernels.cuda import interface

_IGNORED = tl.constexpr(arguments.IGNORED)
_DROP_NEGATIVE, _DROP_OUTSIDE = tl.constexpr(interface.DROP_NEGATIVE), tl.constexpr(interface.DROP_OUTSIDE)
_UNBOUNDED = tl.constexpr(interface.UNBOUNDED)


@triton.jit
def _classify(loaded: tl.tensor, size: tl.tensor, mode: tl.tensor) -> tuple[tl.tensor, ...]:
    """Each value's bin, whether that bin exists, and whether the value is an error."""
    if loaded.dtype.is_floating():
        number = loaded if loaded.dtype.is_fp64() else loaded.to(tl.float32)
        negative = number < 0
        index = tl.where((number >= 0) & (number < 4.6e18), number, -1).to(tl.int64)
        within = (index >= 0) & (index < size)
        fits = within & (index.to(number.dtype) == number)
        outside = ~within & (number == number)
    else:
        index = loaded.to(tl.int64)
        fits = (index >= 0) & (index < size)
        outside = ~fits
        negative = (index < 0) & loaded.dtype.is_int_signed()
    dropped = (negative & (mode == _DROP_NEGATIVE)) | (outside & (mode == _DROP_OUTSIDE))
    return index, fits, ~fits & ~dropped


@triton.jit
def _read(
    values: tl.tensor, predicted: tl.tensor, mask: tl.tensor, size: tl.tensor, mode: tl.tensor, paired: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Loads a block. Returns its bins, its predictions' bins, a mask of what to count, and a mask of errors."""
    loaded = tl.load(values, mask, other=0)
    index, fits, wrong = _classify(loaded, size, mode)
    column = index
    if paired:
        if loaded.dtype.is_int_signed() | loaded.dtype.is_floating():
            mask &= loaded != _IGNORED
        column, column_fits, column_wrong = _classify(tl.load(predicted, mask, other=0), size, mode)
        fits &= column_fits
        wrong |= column_wrong
    return index, column, mask & fits, mask & wrong


@triton.jit
def _places(total: tl.tensor, width: tl.tensor, batched: tl.constexpr, block: tl.constexpr) -> tuple[tl.tensor, ...]:
    place = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    row = place // width if batched else tl.zeros_like(place)
    return row, place - row * width if batched else place, place < total


@triton.jit
def _report(flag: tl.tensor, wrong: tl.tensor) -> None:
    tl.store(flag, 1, tl.max(wrong.to(tl.int32), 0) > 0)


@triton.jit(do_not_specialize=["mode"])
def length(
    values: tl.tensor,
    other: tl.tensor,
    found: tl.tensor,
    total: tl.tensor,
    width: tl.tensor,
    mode: tl.tensor,
    row_step: tl.tensor,
    step: tl.tensor,
    other_row_step: tl.tensor,
    other_step: tl.tensor,
    paired: tl.constexpr,
    batched: tl.constexpr,
    block: tl.constexpr,
) -> None:
    row, place, mask = _places(total, width, batched, block)
    own, others = values + row * row_step + place * step, other + row * other_row_step + place * other_step
    index, column, counted, wrong = _read(own, others, mask, _UNBOUNDED, mode, paired)
    tl.atomic_max(found, tl.max(tl.where(counted, tl.maximum(index, column) + 1, 0), 0), sem="relaxed")
    _report(found + 1, wrong)


@triton.jit(do_not_specialize=["size", "mode", "keys", "parts"])
def few(
    values: tl.tensor,
    other: tl.tensor,
    table: tl.tensor,
    flag: tl.tensor,
    width: tl.tensor,
    size: tl.tensor,
    mode: tl.tensor,
    keys: tl.tensor,
    parts: tl.tensor,
    row_step: tl.tensor,
    step: tl.tensor,
    other_row_step: tl.tensor,
    other_step: tl.tensor,
    paired: tl.constexpr,
    bins: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """For few bins. Each program makes a histogram of its part of a row, and adds that to the table once."""
    program = tl.program_id(0).to(tl.int64)
    row = program // parts
    counts, any_wrong = tl.zeros([bins], tl.int32), tl.zeros([block], tl.int1)
    for number in range(program % parts, (width - 1) // block + 1, parts):
        place = number * block + tl.arange(0, block).to(tl.int64)
        own, others = values + row * row_step + place * step, other + row * other_row_step + place * other_step
        index, column, counted, wrong = _read(own, others, place < width, size, mode, paired)
        key = index * size + column if paired else index
        counts += tl.histogram(tl.where(counted, key, 0).to(tl.int32), bins, mask=counted)
        any_wrong |= wrong
    slots = tl.arange(0, bins)
    tl.atomic_add(table + row * keys + slots, counts.to(tl.int64), (slots < keys) & (counts > 0), sem="relaxed")
    _report(flag, any_wrong)


@triton.jit(do_not_specialize=["size", "mode", "keys", "copies"])
def many(
    values: tl.tensor,
    other: tl.tensor,
    table: tl.tensor,
    flag: tl.tensor,
    total: tl.tensor,
    width: tl.tensor,
    size: tl.tensor,
    mode: tl.tensor,
    keys: tl.tensor,
    copies: tl.tensor,
    row_step: tl.tensor,
    step: tl.tensor,
    other_row_step: tl.tensor,
    other_step: tl.tensor,
    paired: tl.constexpr,
    weighted: tl.constexpr,
    batched: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """For many bins: atomic additions to one copy of the table. Values in the block's first bin are added as one."""
    row, place, mask = _places(total, width, batched, block)
    own, others = values + row * row_step + place * step, other + row * other_row_step + place * other_step
    index, column, counted, wrong = _read(own, others, mask, size, mode, paired)
    key = (row * copies + tl.program_id(0) % copies) * keys + (index * size + column if paired else index)
    amounts = tl.load(others, counted, other=0) if weighted else counted
    if amounts.dtype.is_floating():
        amounts = amounts if amounts.dtype.is_fp64() else amounts.to(tl.float32)
    amounts = amounts.to(table.dtype.element_ty)
    offsets = tl.arange(0, block)
    first = tl.min(tl.where(counted, offsets, block), 0)
    first_key = tl.sum(tl.where(offsets == first, key, 0), 0)
    same_key = counted & (key == first_key)
    tl.atomic_add(table + first_key, tl.sum(tl.where(same_key, amounts, 0), 0), first < block, sem="relaxed")
    tl.atomic_add(table + key, amounts, counted & ~same_key, sem="relaxed")
    _report(flag, wrong)
