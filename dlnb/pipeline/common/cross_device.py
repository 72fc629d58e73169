"""Lets the user's own forward run while the model's weights are spread over devices."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dlnb.pipeline.common.trees import map_tensors, tensors

_CROSSING = {"to", "copy_", "type_as", "backward", "grad", "_has_compatible_shallow_copy_type", "__set__"}
_WRITING = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__iand__", "__ior__"}
_WITH_LENGTHS = ("pack", "lstm", "gru", "rnn")  # These want their lengths on the CPU.
_CPU = torch.device("cpu")


def across_devices(model: nn.Module) -> AbstractContextManager[Any]:
    return _Follow() if any(weight.device != _CPU for weight in model.parameters()) else nullcontext()


class _Follow(TorchFunctionMode):
    """An operation on several devices runs where it writes, or else where its weights are."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        found = tensors((args, kwargs))
        if len({tensor.device for tensor in found}) > 1 and name not in _CROSSING:
            if name not in _WRITING and not (name.endswith("_") and not name.endswith("__")):
                found.sort(key=lambda tensor: (not isinstance(tensor, nn.Parameter), tensor.device == _CPU))
            lengths = any(word in name for word in _WITH_LENGTHS)

            def move(tensor: Tensor) -> Tensor:
                return tensor if lengths and not tensor.is_floating_point() else tensor.to(found[0].device)

            args, kwargs = map_tensors(move, (args, kwargs))
        return func(*args, **kwargs)
