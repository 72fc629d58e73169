"""Lets the user's own forward run while the model's weights are spread over devices."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dlnb.pipeline.common.devices import CPU, all_tensors
from dlnb.pipeline.common.torch_internals import DATA_SETTER_CHECK, version_of
from dlnb.pipeline.common.trees import map_tensors, tensors

_TAKES_SEVERAL_DEVICES = {"to", "copy_", "type_as", "backward", "grad", "__set__", DATA_SETTER_CHECK}
_IN_PLACE = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__iand__", "__ior__"}
_WITH_LENGTHS = ("pack", "lstm", "gru", "rnn")  # These operations need their sequence lengths on the CPU.


def across_devices(model: nn.Module, offloaded_from: torch.device | None = None) -> AbstractContextManager[Any]:
    if offloaded_from not in (None, CPU):
        return _WeightsToTheGpu()
    return MoveArguments() if any(each.device != CPU for each in all_tensors(model)) else nullcontext()


class MoveArguments(TorchFunctionMode):
    """Moves an operation's tensors to one device: that of the tensor it changes in place, or else of its weights."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        found = tensors((args, kwargs))
        if len(found) < 2 or name in _TAKES_SEVERAL_DEVICES or len({tensor.device for tensor in found}) < 2:
            return func(*args, **kwargs)
        device = next((tensor.device for tensor in tensors(_overwritten(name, args, kwargs))), None) or self.target(
            found
        )
        lengths = any(word in name for word in _WITH_LENGTHS)
        away = [each for each in found if each.device != device and (each.is_floating_point() or not lengths)]
        copies = {id(tensor): self.move(tensor, device) for tensor in away}
        versions = list(map(version_of, copies.values()))
        args, kwargs = map_tensors(lambda tensor: copies.get(id(tensor), tensor), (args, kwargs))
        result = func(*args, **kwargs)
        for tensor, copy, version in zip(away, copies.values(), versions, strict=True):
            if version_of(copy) != version:  # As an embedding with `max_norm` does to its weight.
                tensor.detach().copy_(copy.detach())
        return result

    def target(self, found: list[Tensor]) -> torch.device:
        return min(found, key=lambda tensor: (not isinstance(tensor, nn.Parameter), tensor.device == CPU)).device

    def move(self, tensor: Tensor, device: torch.device) -> Tensor:
        return tensor.to(device)


class _WeightsToTheGpu(MoveArguments):
    """An offloaded weight comes to its input, so that the operation has the GPU's kernels and autocast."""

    def target(self, found: list[Tensor]) -> torch.device:
        return super().target([each for each in found if each.device != CPU])


def _overwritten(name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    if name in _IN_PLACE or (name.endswith("_") and not name.endswith("__")):
        return args[:1]
    if name in ("batch_norm", "instance_norm"):
        return [args[1:3], kwargs.get("running_mean")]
    return kwargs.get("out")
