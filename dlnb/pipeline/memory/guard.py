"""Counts the bytes of a forward pass as it runs, and stops it before it or its backward pass would cross the budget.

A GPU raises an error when it is full, but a CPU doesn't: the system swaps, or kills the kernel.
"""

import math
import weakref
from collections.abc import Callable, Iterable
from itertools import zip_longest
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from dlnb.pipeline.loss.lazy_logits import LazyLogits
from dlnb.pipeline.memory.budget import RESOLUTION, resident, return_free_memory


class Overflow(BaseException):
    """It is no Exception, so that the model's own `except Exception` can't swallow it."""

    def __init__(self, needed: float) -> None:
        super().__init__(needed)
        self.needed = needed  # The bytes of activations that the pass needs at least.


class MemoryGuard(TorchFunctionMode):
    """A function mode, since a dispatch mode makes torch choose other kernels, and so changes the rounding."""

    def __init__(self, room: float, existing: Iterable[Tensor]) -> None:
        """`room` is for the activations. The `existing` tensors, and views of them, don't count."""
        super().__init__()
        self.in_backward = 3  # Beside a result, its backward pass holds two gradients and a copy of that size.
        self.peak = 0.0  # The most bytes that the pass has needed so far.
        self.room, self._live, self._largest = room, 0, 0
        self._known: dict[int, Any] = dict.fromkeys(map(id, map(_storage, existing)))
        # Operations keep tensors that they don't return, and only the system sees those.
        self._start = resident() if RESOLUTION / 2 <= room < math.inf else None
        self._unseen = self._since_reading = 0

    def take_largest(self) -> int:
        """The bytes of the largest result since the last call."""
        found, self._largest = self._largest, 0
        return found

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if estimate := _ESTIMATES.get(getattr(func, "__name__", "")):
            try:
                size = estimate(*args, **(kwargs or {}))
            except (TypeError, AttributeError, IndexError, RuntimeError):  # The operation itself knows better.
                size = 0
            self._require(size, size)
        result = func(*args, **(kwargs or {}))
        for tensor in result if type(result) is tuple else (result,):
            storage = _storage(tensor)
            if storage is not None and id(storage) not in self._known and not (args and storage is _storage(args[0])):
                self._add(storage)
        return result

    def _add(self, storage: Any) -> None:
        key, size = id(storage), storage.nbytes()

        def freed(_: object) -> None:
            self._live -= size
            del self._known[key]

        self._known[key] = weakref.ref(storage, freed)
        self._live += size
        self._since_reading += size
        if self._start is not None and self._since_reading > self.room / 64:
            self._since_reading, self._unseen = 0, max(0, resident() - self._start - self._live)
        self._require(size, 0)

    def _require(self, size: int, coming: int) -> None:
        """A result of `size` bytes exists, or is `coming`."""
        self._largest = max(self._largest, size)
        # An earlier large result has its backward pass when the later activations are gone, and was checked then.
        seen = self._live + coming + self.in_backward * size
        if seen + self._unseen > self.room and self._start is not None:
            return_free_memory()
            self._unseen = max(0, resident() - self._start - self._live)
        self.peak = max(self.peak, seen + self._unseen)
        if seen + self._unseen > self.room:
            raise Overflow(seen + self._unseen)


def _storage(tensor: Any) -> Any:
    try:
        return tensor.untyped_storage() if isinstance(tensor, Tensor) and not isinstance(tensor, LazyLogits) else None
    except RuntimeError:  # Sparse, or inside vmap.
        return None


def _broadcast(first: Iterable[int], second: Iterable[int]) -> int:
    return math.prod(map(max, zip_longest(reversed([*first]), reversed([*second]), fillvalue=1)))


def _elementwise(first: Any, second: Any, **_: Any) -> int:
    grows = isinstance(second, Tensor) and first.shape != second.shape
    return _broadcast(first.shape, second.shape) * first.element_size() if grows else 0


def _product(first: Tensor, second: Tensor, **_: Any) -> int:
    columns = second.shape[-1] if second.dim() > 1 else 1
    return _broadcast(first.shape[:-2], second.shape[:-2]) * first.shape[-2] * columns * first.element_size()


def _linear(input: Tensor, weight: Tensor, *_: Any, **__: Any) -> int:
    return math.prod(input.shape[:-1]) * len(weight) * input.element_size()


def _embedding(input: Tensor, weight: Tensor, *_: Any, **__: Any) -> int:
    return input.numel() * weight.shape[1] * weight.element_size()


def _convolution(input: Tensor, weight: Tensor, bias: Any = None, stride: Any = 1, *_: Any, **__: Any) -> int:
    step = stride ** (weight.dim() - 2) if isinstance(stride, int) else math.prod(stride)
    return int(input.nbytes // input.shape[1 - weight.dim()] * len(weight) // step)


def _attention(query: Tensor, key: Tensor, value: Any, attn_mask: Any = None, dropout_p: float = 0, **_: Any) -> int:
    """On a CPU, attention holds all its scores only if it has dropout."""
    holds_scores = dropout_p and query.device.type == "cpu"
    return math.prod(query.shape[:-1]) * key.shape[-2] * query.element_size() if holds_scores else 0


# The bytes that an operation will make, for those that can make far more than they are given.
_ESTIMATES: dict[str, Callable[..., int]] = {
    "linear": _linear,
    "embedding": _embedding,
    "scaled_dot_product_attention": _attention,
    **dict.fromkeys(["conv1d", "conv2d", "conv3d"], _convolution),
    **dict.fromkeys(["matmul", "__matmul__", "mm", "bmm"], _product),
    **dict.fromkeys(["addmm", "baddbmm"], lambda _, first, second, **__: _product(first, second)),
    **dict.fromkeys(["add", "sub", "mul", "div", "__add__", "__sub__", "__mul__", "__truediv__"], _elementwise),
}
