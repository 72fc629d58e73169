"""Lets the user's own forward run while the model's weights are spread over devices."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dlnb.pipeline.common.devices import CPU
from dlnb.pipeline.common.torch_internals import DATA_SETTER_CHECK
from dlnb.pipeline.common.trees import map_tensors, tensors

_TAKES_SEVERAL_DEVICES = {"to", "copy_", "type_as", "backward", "grad", "__set__", DATA_SETTER_CHECK}
_IN_PLACE = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__iand__", "__ior__"}
_WITH_LENGTHS = ("pack", "lstm", "gru", "rnn")  # These operations need their sequence lengths on the CPU.


def across_devices(model: nn.Module) -> AbstractContextManager[Any]:
    return MoveArguments() if any(weight.device != CPU for weight in model.parameters()) else nullcontext()


class MoveArguments(TorchFunctionMode):
    """Moves an operation's tensors to one device: that of the tensor it changes in place, or else of its weights."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        found = tensors((args, kwargs))
        if len({tensor.device for tensor in found}) > 1 and name not in _TAKES_SEVERAL_DEVICES:
            in_place = name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))
            device = found[0].device if in_place else self.target(found)
            lengths = any(word in name for word in _WITH_LENGTHS)

            def move(tensor: Tensor) -> Tensor:
                is_length = lengths and not tensor.is_floating_point()
                return tensor if is_length or tensor.device == device else self.move(tensor, device)

            args, kwargs = map_tensors(move, (args, kwargs))
        return func(*args, **kwargs)

    def target(self, found: list[Tensor]) -> torch.device:
        return min(found, key=lambda tensor: (not isinstance(tensor, nn.Parameter), tensor.device == CPU)).device

    def move(self, tensor: Tensor, device: torch.device) -> Tensor:
        return tensor.to(device)
