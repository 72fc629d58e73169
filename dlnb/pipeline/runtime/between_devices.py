"""Brings the values that a block or the model's own code uses to the device that it runs on."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from dlnb.pipeline.common.cross_device import MoveArguments
from dlnb.pipeline.common.torch_internals import version_of
from dlnb.pipeline.common.trees import detach, map_tensors, tensors
from dlnb.pipeline.runtime.device_copies import DeviceCopier


class TiedWeights:
    """Copies a weight once a step to each other device that uses it, as a head that is tied to the embedding does.

    With `as_leaves`, a copy collects the gradients of all chunks, and `add_gradients` sends their sum back.
    """

    def __init__(self, as_leaves: bool) -> None:
        self._as_leaves, self._lock = as_leaves, threading.Lock()
        self._copies: dict[tuple[Tensor, torch.device], Tensor] = {}

    @property
    def has_leaves(self) -> bool:
        return self._as_leaves and any(copy.requires_grad for copy in self._copies.values())

    def on(self, weight: Tensor, device: torch.device) -> Tensor:
        if weight.device == device:
            return weight
        with self._lock:
            if (weight, device) not in self._copies:
                with torch.enable_grad():
                    copy = weight.to(device)
                self._copies[weight, device] = detach(copy) if self._as_leaves else copy
            return self._copies[weight, device]

    def add_gradients(self) -> None:
        for (weight, _), copy in sorted(self._copies.items(), key=lambda item: str(item[0][1])):
            if self._as_leaves and copy.grad is not None:
                torch.autograd.backward(weight, copy.grad.to(weight.device))


class Mover(MoveArguments):
    """Moves the tensors of one chunk. As a function mode, it does so for every operation that mixes devices."""

    def __init__(self, copier: DeviceCopier, tied: TiedWeights, device: torch.device) -> None:
        super().__init__()
        self.device, self.in_block = device, False
        self.saw_grad = False
        self.moves = 0  # How many tensors the function mode has moved.
        self._copier, self._tied = copier, tied
        # Masks and positions go to every block of a stage. They are copied once: by id, with their version.
        self._copies: dict[int, tuple[Tensor, int, Tensor]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.saw_grad |= func is torch.autograd.grad
        return super().__torch_function__(func, types, args, kwargs)

    def target(self, found: list[Tensor]) -> torch.device:
        has_weight = not self.in_block and any(isinstance(tensor, nn.Parameter) for tensor in found)
        return super().target(found) if has_weight else self.device

    def move(self, tensor: Tensor, device: torch.device) -> Tensor:
        self.moves += 1
        return self._tied.on(tensor, device) if isinstance(tensor, nn.Parameter) else tensor.to(device)

    def bring(
        self, arguments: Any, device: torch.device, whole: bool, arrive: Callable[[], None], leave: Callable[[], None]
    ) -> tuple[Any, Callable[[], None]]:
        """Returns `arguments` on `device`, and a function that gives the originals what the block wrote to the copies.

        `arrive` is called while the copies are under way, and `leave` while their gradients are. Unless `whole`,
        tensors in lists and dicts stay: the block may add to those for its caller, who wouldn't see a copy.
        """
        if device != self.device:
            self.device, self._copies = device, {}
        found = tensors(arguments) if whole else direct_tensors(arguments)
        away = {id(tensor): tensor for tensor in found if tensor.device != device}
        known = {key: kept[2] for key in away if (kept := self._copies.get(key)) and kept[1] == version_of(kept[0])}
        missing = [tensor for key, tensor in away.items() if key not in known]
        if not missing:
            arrive()
        copies = _Transfer.apply(self._copier, device, arrive, leave, *missing) if missing else ()
        for tensor, copy in zip(missing, copies, strict=True):
            known[id(tensor)] = copy
            if not (whole or tensor.requires_grad or not torch.is_grad_enabled()):
                self._copies[id(tensor)] = tensor, version_of(tensor), copy
        versions = {key: version_of(copy) for key, copy in known.items()}

        def write_back() -> None:
            for key, copy in () if whole else known.items():
                if version_of(copy) != versions[key]:
                    away[key].copy_(copy.to(away[key].device))

        args, kwargs = arguments
        if whole:
            return map_tensors(lambda tensor: known.get(id(tensor), tensor), arguments), write_back
        return (_replaced(args, known), {name: _replaced(value, known) for name, value in kwargs.items()}), write_back


def _replaced(value: Any, copies: dict[int, Tensor]) -> Any:
    if isinstance(value, tuple) and _in_tuples(value):
        return getattr(value, "_make", type(value))(_replaced(item, copies) for item in value)
    return copies.get(id(value), value)


def direct_tensors(arguments: Any) -> list[Tensor]:
    """The tensors among a call's arguments, without those in lists, dicts and objects."""
    return _in_tuples((arguments[0], tuple(arguments[1].values())))


def _in_tuples(value: Any) -> list[Tensor]:
    if isinstance(value, tuple):
        return [tensor for item in value for tensor in _in_tuples(item)]
    return [value] if isinstance(value, Tensor) else []


class _Transfer(torch.autograd.Function):
    """Unlike `Tensor.to`, it doesn't make the sending GPU wait for the work that the receiving GPU has queued."""

    @staticmethod
    def forward(ctx: Any, copier: DeviceCopier, device: torch.device, arrive: Any, leave: Any, *given: Tensor) -> Any:
        ctx.copier, ctx.leave, ctx.sources = copier, leave, [tensor.device for tensor in given]
        ctx.set_materialize_grads(False)
        pending = [copier.send(tensor.detach(), device, source_lives_on=True) for tensor in given]
        arrive()
        copies = tuple(each.open() for each in pending)
        ctx.mark_non_differentiable(*(copy for copy, each in zip(copies, given, strict=True) if not each.requires_grad))
        return copies

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        pairs = list(zip(gradients, ctx.sources, strict=True))
        if torch.is_grad_enabled():  # The gradients will be differentiated again.
            return None, None, None, None, *(None if each is None else each.to(source) for each, source in pairs)
        pending = [ctx.copier.send(gradient, source) for gradient, source in pairs]
        ctx.leave()
        return None, None, None, None, *(each.open() for each in pending)
