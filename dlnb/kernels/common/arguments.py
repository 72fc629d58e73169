"""Checks the arguments of a call without reading the data, so the checks work on every device and under tracing."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from dlnb.core.checks import whole
from dlnb.core.errors import BadType, BadValue, one_of

IGNORED = -100  # The target that torch's losses leave out.


class Bins(NamedTuple):
    """The bins of a count. With `drop`, a value that has no bin is skipped, and otherwise it is an error."""

    minlength: int = 0
    size: int | None = None
    drop: bool = False

    def length(self, top: int) -> int:
        """The number of bins in the result, if `top` is the largest value counted."""
        return max(top + 1, self.minlength) if self.size is None else self.size


def bins(minlength: Any, size: Any, out_of_range: Any) -> Bins:
    if out_of_range != "raise" and out_of_range != "drop":
        one_of("out_of_range", out_of_range, ("raise", "drop"))
    minlength = 0 if minlength is None else length("minlength", minlength)
    if size is not None:
        size = length("size", size)
        if minlength > size:
            raise BadValue(f"`minlength` is {minlength}, but the result has exactly {size} bins. Leave it out.")
    return Bins(minlength, size, out_of_range == "drop")


def length(name: str, value: Any) -> Any:
    """A number of bins or classes. A SymInt is not converted, since that would fix a traced size to one value."""
    is_int = type(value) is int or type(value).__name__ == "SymInt"
    return value if is_int and value >= 0 else whole(name, value, least=0)


def axis(dim: Any, shape: Sequence[int]) -> int:
    dim = dim if type(dim) is int else whole("dim", dim, least=-len(shape))
    if not -len(shape) <= dim < len(shape):
        raise BadValue(f"`dim` is {dim}, but `input` has the shape {tuple(shape)}, with no such axis.")
    return int(dim % len(shape))


def is_size(second: Any) -> bool:
    """Whether the second argument is a size. The torch-bincount package has that where torch and NumPy have weights."""
    if isinstance(second, int) or type(second).__name__ == "SymInt":
        return not isinstance(second, bool)
    return getattr(second, "ndim", None) == 0 and "int" in str(second.dtype)


def check_weights(shape: Sequence[int], weights: Sequence[int]) -> None:
    if shape != weights:
        raise BadValue(
            f"`weights` has the shape {tuple(weights)} and `input` has {tuple(shape)}. Give one weight for each value."
        )


def check_pair(target: Sequence[int], predicted: Sequence[int]) -> None:
    if target != predicted:
        scores = len(predicted) == len(target) + 1 and predicted[-1] > 1
        fix = "If those are scores, pass their argmax over the classes." if scores else "They must be the same."
        raise BadValue(f"`target` has the shape {tuple(target)} and `predicted` has {tuple(predicted)}. {fix}")


def with_out(bins: Bins, out: Sequence[int], shape: Sequence[int], dim: int | None) -> Bins:
    """Checks the shape of `out`, and returns the bins with the size that `out` has."""
    size: Any = bins.size
    if size is None:
        size = out[dim or 0] if len(out) == (1 if dim is None else len(shape)) else "bins"
    expected = (size,) if dim is None else (*shape[:dim], size, *shape[dim + 1 :])
    if tuple(out) != expected:
        raise BadValue(f"`out` has the shape {tuple(out)}, but the result has ({', '.join(map(str, expected))}).")
    if bins.minlength > size:
        raise BadValue(f"`minlength` is {bins.minlength}, but `out` has {size} bins. Pass a longer one.")
    return Bins(0, size, bins.drop)


def check_out_type(name: str, floating: bool) -> None:
    if name not in (("float32", "float64") if floating else ("int64",)):
        need = "float32 or float64, for float weights" if floating else "int64, so that the counts stay exact"
        raise BadType(f"`out` is {name}. It must be {need}.")
