"""Checks and converts NumPy arrays and lists, and counts them on the CPU. Nothing here imports torch."""

from numbers import Integral
from typing import Any

import numpy as np

from dlnb.core.errors import BadType, BadValue
from dlnb.kernels.common import arguments, bad_values
from dlnb.kernels.common.arguments import Bins
from dlnb.kernels.common.tiles import Array
from dlnb.kernels.cpu import count


def bincount(input: Any, weights: Any, bins: Bins, dim: Any, out: Any) -> Array:
    values = numbers(input, "input")
    if weights is not None:
        weights = numbers(weights, "weights")
        arguments.check_weights(values.shape, weights.shape)
    if dim is not None:
        dim = arguments.axis(dim, values.shape)
    if out is None:
        return to_result_type(count.bincount(values, weights, bins, dim), weights)
    if not isinstance(out, np.ndarray):
        raise BadType(f"`out` must be a NumPy array, like the result; got a {type(out).__name__}.")
    if not out.flags.writeable:
        raise BadValue("`out` is read-only. Pass a copy.")
    arguments.check_out_type(out.dtype.name, weights is not None and weights.dtype.kind == "f")
    result = count.bincount(values, weights, arguments.with_out(bins, out.shape, values.shape, dim), dim)
    if weights is not None and weights.dtype.kind in "iu":
        bad_values.check_sums(out + result, out + result.astype(np.float64))
    with np.errstate(all="ignore"):
        out += result
    return out


def confusion_matrix(target: Any, predicted: Any, classes: int | None) -> Array:
    target, predicted = numbers(target, "target"), numbers(predicted, "predicted")
    arguments.check_pair(target.shape, predicted.shape)
    return count.confusion_matrix(target, predicted, classes)


def to_result_type(result: Array, weights: Array | None) -> Array:
    if weights is not None and weights.dtype.kind in "fV" and weights.dtype.itemsize < 8:
        return result.astype(np.float32)
    return result


def numbers(given: Any, name: str) -> Array:
    array = given if type(given) is np.ndarray else converted(given, name)
    kind = array.dtype.kind
    if kind in "iub" or (kind == "f" and array.dtype.itemsize <= 8):
        return array
    if kind == "O" and not array.ndim:
        raise BadType(f"`{name}` must be a tensor, an array or a list; got a {type(given).__name__}.")
    if kind == "O" and all(isinstance(each, Integral) and abs(int(each)) < 2**63 for each in array.flat):
        return array.astype(np.int64)
    fix = {
        "O": "It has an integer beyond 64 bits, a missing value, or an entry that is not a number.",
        "c": "Pass its real and imaginary parts in turn.",
        "f": "Convert it to float64.",
    }.get(kind, "")
    if kind in "OUST" and array.size and isinstance(array.flat[0], str | bytes):
        fix = "Number the strings first: import numpy as np; names, labels = np.unique(strings, return_inverse=True)."
        if not all(isinstance(each, str | bytes) for each in array.flat):
            fix = "Not all of its entries are strings. Remove or fill each missing value."
    raise BadType(f"`{name}` must hold integers, bools or floats; its type is {array.dtype}. {fix}".strip())


def converted(given: Any, name: str) -> Array:
    if getattr(given, "requires_grad", False):
        raise BadType(f"`{name}` needs a gradient, which an array can't carry. Make `input` a tensor too.")
    if hasattr(given, "recordmask") and given.mask.any():
        raise BadValue(f"`{name}` has masked entries, which would be counted. Use its compressed() or filled().")
    try:
        return np.asarray(given)
    except (ValueError, TypeError, RuntimeError) as error:
        fix = "Join its parts first, or make both arguments tensors on one device."
        raise BadType(f"`{name}` can't be read as one array: {str(error).rstrip('.')}. {fix}") from None
