"""Holds a rank's share of the model's tensors and of the optimizer's state."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from dlnb.pipeline.common.digests import quick_digest
from dlnb.pipeline.common.torch_internals import OPTIMIZER_HOOKS
from dlnb.pipeline.common.trees import to_device
from dlnb.pipeline.distributed.protocol import pickling
from dlnb.pipeline.distributed.protocol.messages import TensorInfo


class Shard:
    optimizer: Optimizer

    def __init__(self, device: torch.device) -> None:
        self.tensors: dict[int, Tensor] = {}
        self.infos: dict[int, TensorInfo] = {}
        self._device = device
        self._state: defaultdict[Tensor, Any] = defaultdict(dict)
        self._frozen_digests: dict[int, str] = {}  # As the weights arrived. Unchanged ones are not sent back.
        self._optimizer_spec = b""

    def store(self, kind: str, items: dict[int, Any]) -> None:
        for number, item in items.items():
            if kind == "state":
                self._state.pop(self.tensors[number], None)
                self._state.update({self.tensors[number]: item} if item else {})
                continue
            is_weight, values = item
            if number not in self.tensors:
                empty = torch.empty(0, device=self._device)
                self.tensors[number] = nn.Parameter(empty, requires_grad=False) if is_weight else empty
            self.tensors[number].grad, self.tensors[number].data = None, values.to(self._device)
            if is_weight:
                self._frozen_digests[number] = quick_digest({0: self.tensors[number]})

    def fetch(self, kind: str, numbers: list[int]) -> dict[int, Any]:
        if kind == "state":
            return {number: self._state.get(self.tensors[number]) for number in numbers}
        if kind == "gradients":
            return {number: self.tensors[number].grad for number in numbers}
        return {number: self.tensors[number].detach() for number in numbers if not self._is_unchanged(number)}

    def _is_unchanged(self, number: int) -> bool:
        if number in self._frozen_digests and self._frozen_digests[number] != quick_digest({0: self.tensors[number]}):
            del self._frozen_digests[number]
        return number in self._frozen_digests

    def keep(self, infos: dict[int, TensorInfo], optimizer_spec: bytes) -> None:
        """Drops every tensor that is not in `infos`, and builds the optimizer if its description has changed."""
        self.infos = infos
        for number in self.tensors.keys() - infos.keys():
            self._state.pop(self.tensors.pop(number), None)
        for number, each in infos.items():
            tensor = self.tensors[number].requires_grad_(each.requires_grad)
            if each.requires_grad:
                self._frozen_digests.pop(number, None)
            vars(tensor).update(each.attributes)
            pickling.set_hooks(tensor, *each.hooks)
        if optimizer_spec != self._optimizer_spec:
            kind, attributes, groups = pickling.unpack(optimizer_spec, self.tensors)
            self.optimizer, self._optimizer_spec = object.__new__(kind), optimizer_spec
            vars(self.optimizer).update(attributes, state=self._state, param_groups=[{"params": g} for g in groups])
            OPTIMIZER_HOOKS.install(self.optimizer)

    def step(self, settings: list[dict[str, Any]]) -> None:
        for group, changed in zip(self.optimizer.param_groups, settings, strict=True):
            group.update(changed)
            counts_on_device = group.get("fused") or group.get("capturable")
            for weight in group["params"] if self._device.type != "cpu" else ():
                entry = self._state.get(weight, {})
                for key in [key for key in entry if key != "step" or counts_on_device]:
                    entry[key] = to_device(entry[key], self._device)
        self.optimizer.step()

    def named(self, numbers: list[int]) -> dict[str, dict[str, Any]]:
        """These tensors and their optimizer state, under the keys that a checkpoint uses."""
        found: dict[str, dict[str, Any]] = {"model": {}, "loss": {}, "state": {}}
        for number in numbers:
            tensor, info = self.tensors[number], self.infos[number]
            for part, key in info.keys:
                found[part][key] = tensor.detach()
            if self._state.get(tensor):
                found["state"][info.name] = self._state[tensor]
        return found
