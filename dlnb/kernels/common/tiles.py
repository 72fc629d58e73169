"""Cuts an array into tiles, and converts each to the form that the loops read, so that no input is copied whole."""

import math
from typing import Any

import numpy as np

from dlnb.kernels.common.arguments import Bins

Array = np.ndarray[Any, Any]
Index = tuple[int | slice, ...]

TILE = 2**18  # Values.
BFLOAT16 = np.dtype([("bfloat16", np.uint16)])  # Stands for torch's type, which NumPy lacks.
KEEP_ALL = 2**64 - 1


class OutOfTable(Exception):
    """A value doesn't fit the table. `bad_values.scan` tells whether it is invalid, or only larger than guessed."""


def cut(shape: tuple[int, ...], most: int = TILE) -> list[Index]:
    """The indices of tiles of at most `most` values, which cover the shape in C order."""
    if not math.prod(shape):
        return []
    inner = math.prod(shape[1:])
    if inner > most:
        rest = cut(shape[1:], most)
        return [(row, *index) for row in range(shape[0]) for index in rest]
    pieces = -(-shape[0] // (most // inner))
    step = -(-shape[0] // pieces)
    return [(slice(start, start + step),) for start in range(0, shape[0], step)]


def flatten(*arrays: Array, any_order: bool) -> list[Array]:
    """1-D views, where the strides allow that. With `any_order`, the values come in the order of their memory."""
    if any_order and not arrays[0].flags.c_contiguous:
        order = np.argsort([-abs(stride) for stride in arrays[0].strides], kind="stable")
        arrays = tuple(array.transpose(order) for array in arrays)
    if all(array.flags.c_contiguous for array in arrays):
        return [array.reshape(-1) for array in arrays]
    return list(arrays)


def sample(array: Array, count: int = 512) -> Array:
    step = (array.size // count) | 1
    return array[::step] if array.ndim == 1 else array.flat[::step]


def is_float(array: Array) -> bool:
    return array.dtype.kind in "fV"


def plain_type(array: Array) -> np.dtype[Any]:
    dtype: np.dtype[Any] = array.dtype
    if dtype.kind == "b":
        return np.dtype(np.uint8)
    if is_float(array) and dtype.itemsize < 4:
        return np.dtype(np.float32)
    return dtype if dtype.isnative else dtype.newbyteorder()


def integer_type(array: Array) -> np.dtype[Any]:
    return np.dtype(np.int64) if is_float(array) else plain_type(array)


def sum_type(weights: Array | None) -> np.dtype[Any]:
    return np.dtype(np.float64 if weights is not None and is_float(weights) else np.int64)


def plain(tile: Array) -> Array:
    """The tile as a 1-D, contiguous and aligned array of `plain_type`. It is copied only if necessary."""
    kind = tile.dtype.kind
    if kind == "V":
        tile = (tile.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    elif kind == "b":
        tile = (tile.view(np.uint8) != 0).view(np.uint8)  # Some libraries write true as 255.
    tile = np.ascontiguousarray(tile, plain_type(tile)).reshape(-1)
    return tile if tile.flags.aligned else tile.copy()


def as_integers(tile: Array, bins: Bins) -> Array:
    """Like `plain`, but floats become integers. Raises `OutOfTable` for a fraction or NaN that is not dropped."""
    tile = plain(tile)
    if tile.dtype.kind != "f":
        return tile
    with np.errstate(invalid="ignore"):
        numbers = tile.astype(np.int64)
    changed = numbers != tile
    if changed.any():
        if not (bins.drop and out_of_range(tile[changed], bins).all()):
            raise OutOfTable
        numbers[changed] = -1
    return numbers


def out_of_range(values: Array, bins: Bins) -> Array:
    """A mask of the values that are negative, or not below the size."""
    if values.dtype.kind == "f":
        values = values.astype(np.promote_types(values.dtype, np.float64))  # A narrow float would round the size.
    return values < 0 if bins.size is None else (values < 0) | (values >= bins.size)


def drop_from(values: Array, bins: Bins) -> int:
    """The loops read values as uint64, and drop those from this number up. With KEEP_ALL they drop none."""
    if not bins.drop or (bins.size is None and values.dtype.kind == "u"):
        return KEEP_ALL
    return 2**63 if bins.size is None else bins.size
