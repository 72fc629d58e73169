"""Handles weights that several stages use.

The first of those stages owns the weight. Each later stage gets a stand-in: a leaf with the same values, on its own
device. The gradients are added in stage order at the end of the step, so that their sum is the same in every run.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from dlnb.pipeline.common.devices import own_tensors
from dlnb.pipeline.split.blocks import Block


class TiedWeights:
    def __init__(self, groups: Sequence[Sequence[Block]], devices: Sequence[torch.device]) -> None:
        self._groups, self._devices = groups, devices
        self._borrowed: list[set[Tensor]] = []
        self._stand_ins: list[dict[Tensor, Tensor]] = []
        earlier: set[Tensor] = set()
        for blocks, device in zip(groups, devices, strict=True):
            weights = {weight for block in blocks for weight in block.module.parameters()}
            remote = {buffer for block in blocks for buffer in block.module.buffers() if buffer.device != device}
            self._borrowed.append((weights & earlier) | remote)
            earlier |= weights

    def __bool__(self) -> bool:
        return any(self._borrowed)

    def blocks_by_stage(self) -> list[Sequence[Block]]:
        """Each stage's blocks, with stand-ins of the weights as they are now."""
        self._stand_ins = [
            {tensor: tensor.detach().to(device).requires_grad_(tensor.requires_grad) for tensor in borrowed}
            for borrowed, device in zip(self._borrowed, self._devices, strict=True)
        ]
        return [
            [replace(block, module=with_stand_ins(block.module, own)) for block in blocks] if own else blocks
            for blocks, own in zip(self._groups, self._stand_ins, strict=True)
        ]

    def add_gradients(self) -> None:
        for stand_ins in self._stand_ins:
            for weight, stand_in in stand_ins.items():
                if stand_in.grad is not None:
                    gradient = stand_in.grad.to(weight.device)
                    if weight.grad is not None:
                        dense, other = (gradient, weight.grad) if weight.grad.is_sparse else (weight.grad, gradient)
                        gradient = dense + other
                    weight.grad, stand_in.grad = gradient, None


def with_stand_ins(module: nn.Module, stand_ins: dict[Tensor, Tensor]) -> nn.Module:
    """A shallow copy of `module` that uses `stand_ins`. Another thread may be running the original."""
    children = {name: m if m is None else with_stand_ins(m, stand_ins) for name, m in module._modules.items()}
    swapped = {name: stand_ins[tensor] for name, tensor in own_tensors(module) if tensor in stand_ins}
    if not swapped and all(child is module._modules[name] for name, child in children.items()):
        return module
    copy = object.__new__(type(module))
    vars(copy).update(vars(module), _modules=children)
    for kind in ("_parameters", "_buffers"):
        held = vars(module)[kind]
        if swapped.keys() & held.keys():
            vars(copy)[kind] = {name: swapped.get(name, tensor) for name, tensor in held.items()}
    return copy
