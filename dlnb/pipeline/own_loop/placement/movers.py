"""Function modes that move an operation's tensors to one device, in the model's code and in the user's own."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from dlnb.machine.memory import is_out_of_memory
from dlnb.pipeline.common.cross_device import MoveArguments
from dlnb.pipeline.common.devices import CPU
from dlnb.pipeline.common.torch_internals import BLOCK_CALLS
from dlnb.pipeline.common.trees import tensors
from dlnb.pipeline.runtime.between_devices import Mover


class MoveOnError(MoveArguments):
    """Few operations mix devices, so this looks at an operation's tensors only after it has failed."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := getattr(func, "__name__", "")).startswith("_foreach_"):
            return self._on_lists(func, types, args, kwargs)
        if name in ("to", "copy_") and kwargs and kwargs.get("non_blocking"):
            return _complete(func(*args, **kwargs), args[name == "copy_"])
        try:
            # A failed operation may have saved tensors already, which would upset a checkpoint's count.
            if not BLOCK_CALLS.saved_tensor_hooks(True):
                return func(*args, **(kwargs or {}))
        except RuntimeError as error:
            if is_out_of_memory(error) or len({each.device for each in tensors((args, kwargs))}) < 2:
                raise
        return super().__torch_function__(func, types, args, kwargs)

    def _on_lists(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """Such an operation could fail halfway through its lists, so it can't simply be tried."""
        lists = [each for each in args if isinstance(each, list | tuple) and each and isinstance(each[0], Tensor)]
        if all(len({tensor.device for tensor in row}) == 1 for row in zip(*lists, strict=False)):
            return func(*args, **(kwargs or {}))
        results: list[Tensor] = []
        for row in range(len(lists[0])):
            own = [each[row : row + 1] if isinstance(each, list | tuple) else each for each in args]
            results += super().__torch_function__(func, types, own, kwargs) or ()
        return lists[0] if func.__name__.endswith("_") else tuple(results)


def _complete(copy: Tensor, source: Tensor) -> Tensor:
    """Waits for a copy from a GPU to the CPU, where nothing else would wait for it.

    `GradScaler` makes such a copy of its scale for the gradients that are offloaded, and reads it at once.
    """
    if copy.is_cpu and source.is_cuda:
        torch.cuda.current_stream(source.device).synchronize()
    return copy


class CellMover(MoveOnError):
    """The mode for the user's code outside the models."""


class MoverInModel(MoveOnError, Mover):
    def target(self, found: list[Tensor]) -> torch.device:
        """An offloaded weight comes to the GPU, as when a layer's own checkpointing runs it again."""
        device = super().target(found)
        return next(each.device for each in found if each.device != CPU) if device == CPU != self.device else device

    def move(self, tensor: Tensor, device: torch.device) -> Tensor:
        return tensor.to(device) if tensor.device == CPU else super().move(tensor, device)


@contextmanager
def without_the_cells_mover() -> Iterator[None]:
    """A model that is on one device needs none, and a function mode would slow each of its operations."""
    with BLOCK_CALLS.without_function_mode() if isinstance(BLOCK_CALLS.function_mode(), CellMover) else nullcontext():
        yield
