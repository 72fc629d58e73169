"""Lets the user's own forward run while the model's weights are spread over devices."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dlnb.pipeline.common.devices import CPU
from dlnb.pipeline.common.torch_internals import DATA_SETTER_CHECK
from dlnb.pipeline.common.trees import map_tensors, tensors

_TAKES_SEVERAL_DEVICES = {"to", "copy_", "type_as", "backward", "grad", "__set__", DATA_SETTER_CHECK}
_IN_PLACE = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__iand__", "__ior__"}
_WITH_LENGTHS = ("pack", "lstm", "gru", "rnn")  # These operations need their sequence lengths on the CPU.


def across_devices(model: nn.Module) -> AbstractContextManager[Any]:
    return _MoveArguments() if any(weight.device != CPU for weight in model.parameters()) else nullcontext()


class _MoveArguments(TorchFunctionMode):
    """Moves an operation's tensors to one device: that of the tensor it changes in place, or else of its weights."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        found = tensors((args, kwargs))
        if len({tensor.device for tensor in found}) > 1 and name not in _TAKES_SEVERAL_DEVICES:
            if name not in _IN_PLACE and not (name.endswith("_") and not name.endswith("__")):
                found.sort(key=lambda tensor: (not isinstance(tensor, nn.Parameter), tensor.device == CPU))
            lengths = any(word in name for word in _WITH_LENGTHS)

            def move(tensor: Tensor) -> Tensor:
                return tensor if lengths and not tensor.is_floating_point() else tensor.to(found[0].device)

            args, kwargs = map_tensors(move, (args, kwargs))
        return func(*args, **kwargs)
