"""The public functions `bincount` and `confusion_matrix`, which check their options and pick NumPy or torch."""

import sys
from typing import Any

from numpy import ndarray

from dlnb.core.errors import BadValue
from dlnb.kernels.common import arguments
from dlnb.kernels.dispatch import numpy_inputs

_DEFAULT = arguments.Bins()


def bincount(
    input: Any,
    weights: Any = None,
    minlength: int = 0,
    *,
    size: int | None = None,
    dim: int | None = None,
    out_of_range: str = "raise",
    out: Any = None,
) -> Any:
    """Count how often each of 0, 1, 2, ... occurs.

    Args:
        input: A tensor, an array or a list of whole numbers, of any shape and type.
        weights: One for each value, summed in place of 1. An integer here is the `size`.
        minlength: The least number of bins.
        size: The exact number of bins. Default: the largest value, plus one.
        dim: The axis to count along, which the bins replace. Default: count all values together.
        out_of_range: "raise", or "drop" to skip values below 0 or from `size` up.
        out: Added to and returned. It sets the size, and an error leaves it as it was.

    Returns:
        A tensor on the input's device, or an array for an array or a list. Counts and sums of integer weights are
        int64. Float weights are summed in float64, and return as float64 if they were that, else as float32.

    Raises:
        ValueError: For a negative value, a fraction or NaN, with its index, or a result too large for memory.
    """
    if weights is not None and arguments.is_size(weights):
        if size is not None:
            raise BadValue("An integer as the second argument is the size, and `size` is given too. Keep one.")
        weights, size = None, weights
    if size is None and type(minlength) is int and minlength == 0 and out_of_range == "raise":
        bins = _DEFAULT
    else:
        bins = arguments.bins(minlength, size, out_of_range)
    if type(input) is ndarray or not is_tensor(input):
        return numpy_inputs.bincount(input, weights, bins, dim, out)
    import dlnb.kernels.dispatch.torch_inputs as tensors  # Once it is loaded, this form of import is fastest.

    return tensors.bincount(input, weights, bins, dim, out)


def confusion_matrix(target: Any, predicted: Any, classes: int | None = None) -> Any:
    """Count each pair of a true and a predicted class: `matrix[true, predicted]`, in int64.

    Args:
        target: A tensor, an array or a list of classes, of any shape. Places where it is -100 are left out.
        predicted: Classes, in the same shape.
        classes: How many there are. Default: the largest in either, plus one.

    Returns:
        A tensor if either argument is one, on its device, or else an array.
    """
    if classes is not None:
        classes = arguments.length("classes", classes)
    if is_tensor(target) or is_tensor(predicted):
        import dlnb.kernels.dispatch.torch_inputs as tensors

        return tensors.confusion_matrix(target, predicted, classes)
    return numpy_inputs.confusion_matrix(target, predicted, classes)


def is_tensor(given: Any) -> bool:
    return isinstance(given, getattr(sys.modules.get("torch"), "Tensor", ()))
