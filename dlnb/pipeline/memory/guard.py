"""Counts the bytes of a forward pass as it runs, and stops it before it or its backward pass would cross the budget.

A GPU raises an error when it is full, but a CPU doesn't: the system swaps, or kills the kernel.
"""

import math
import weakref
from collections.abc import Iterable
from types import MethodWrapperType
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dlnb.pipeline.loss.lazy_logits import LazyLogits
from dlnb.pipeline.memory import result_sizes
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

    def before_fast_path(self, layer: nn.Module, value: Tensor) -> None:
        size = result_sizes.in_transformer(layer, value)
        self._require(size, size)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if type(func) is MethodWrapperType and LazyLogits not in types:  # It reads an attribute, such as `shape`.
            return func(*args, **(kwargs or {}))
        if self.room < math.inf and LazyLogits not in types and (size := result_sizes.of(func, args, kwargs or {})):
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
