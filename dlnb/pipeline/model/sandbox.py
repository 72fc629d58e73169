"""Undoes whatever a trial changes in a model. A trial is a run of the model that must not count as training."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import tee
from typing import Any, Self

import torch
from torch import Tensor, nn

from dlnb.pipeline.common import pages
from dlnb.pipeline.common.torch_internals import DISPATCH_MODE, written
from dlnb.pipeline.common.trees import tensors
from dlnb.pipeline.model import outside_state
from dlnb.pipeline.model.attributes import Snapshot, plain
from dlnb.pipeline.model.buffers import Buffers
from dlnb.pipeline.model.hooks import suspended

_Mode: Any = object if DISPATCH_MODE.problem else DISPATCH_MODE.base


class ModeInOneThread(_Mode):  # type: ignore[misc]
    """torch's own dispatch mode saves and restores process-wide flags, which two threads would leave set."""

    def __enter__(self) -> Self:
        DISPATCH_MODE.push(self)
        return self

    def __exit__(self, *_: object) -> None:
        DISPATCH_MODE.pop()


class WriteGuard(ModeInOneThread):
    """Copies a weight or tensor attribute just before it is overwritten. Copying all would double the model's size."""

    def __init__(self, modules: Iterable[nn.Module], others: Iterable[Any] = ()) -> None:
        super().__init__()
        held = [value for module in modules for _, value in (*module._parameters.items(), *plain(module))]
        self._data = {value: value.data for value in (*held, *others) if isinstance(value, Tensor) and _address(value)}
        self._by_address = {_address(data): data for data in self._data.values()}
        self._copies: dict[int, Any] = {}
        self._replaced: set[Tensor] = set()
        self.writes = 0

    def __enter__(self) -> Self:
        if DISPATCH_MODE.problem:
            self._copies = self._copy(self._by_address) | self._copies
        else:
            super().__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        if DISPATCH_MODE.problem:
            self.writes += any(not _is_same(self._by_address[at], saved) for at, saved in self._copies.items())
        else:
            super().__exit__()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for address in map(_address, tensors(written(func, args, kwargs))):
            if address in self._by_address:
                self.writes += 1
                self._copies |= self._copy({address} - self._copies.keys())
        return func(*args, **(kwargs or {}))

    def restore(self) -> None:
        for address, saved in self._copies.items():
            self._by_address[address].untyped_storage().copy_(saved)
        self.notice_replaced()
        for tensor in self._replaced:
            tensor.data = self._data[tensor]
        self._replaced = set()

    def notice_replaced(self) -> None:
        """Counts an assignment to a tensor's `.data` as a write. No operator shows that."""
        found = {tensor for tensor, data in self._data.items() if _address(tensor) != _address(data)}
        self.writes += len(found - self._replaced)
        self._replaced = found

    def keep_current_values(self) -> None:
        """Makes `restore` return to the values that the tensors have now."""
        self._copies = self._copy(self._copies)

    def _copy(self, addresses: Iterable[int]) -> dict[int, Any]:
        return {address: self._by_address[address].untyped_storage().clone() for address in addresses}


@contextmanager
def sandboxed(*roots: nn.Module) -> Iterator[WriteGuard]:
    """Restores buffers, gradients, attributes, state outside the modules, and what the WriteGuard sees overwritten."""
    modules = list(dict.fromkeys(module for root in roots for module in root.modules()))
    outside = outside_state.slots(modules)
    attributes, buffers = Snapshot(modules, outside=outside), Buffers(modules)
    own_buffers = {id(buffer) for module in modules for buffer in module._buffers.values()}
    write_guard = WriteGuard(modules, (slot.value for slot in outside if id(slot.value) not in own_buffers))
    gradients = {weight: weight.grad for root in roots for weight in root.parameters()}
    # An iterator can't be turned back. So the trial gets one copy, and the model is left with another.
    copies = {id(slot.value): tee(slot.value) for slot in outside if isinstance(slot.value, Iterator)}
    try:
        for slot in (each for each in outside if id(each.value) in copies):
            slot.set(copies[id(slot.value)][0])
        for weight in gradients:
            weight.grad = None
        with suspended(gradients):
            yield write_guard
    finally:
        attributes.restore()
        for slot in (each for each in outside if id(each.value) in copies):
            slot.set(copies[id(slot.value)][1])
        buffers.restore()
        write_guard.restore()
        for weight, gradient in gradients.items():
            weight.grad = gradient


@contextmanager
def zeros_randomised(model: nn.Module, write_guard: WriteGuard | None = None) -> Iterator[None]:
    """Fills all-zero weights with noise, since a gate or LoRA matrix at zero would hide earlier layers from a trial.

    Inside `sandboxed`, pass its `write_guard`, which would otherwise put the noise back at its end.
    """
    trained = (weight.detach() for weight in model.parameters() if weight.requires_grad)
    zeros = [weight for weight in trained if not any(part.any() for part in pages.in_parts(weight))]
    noise = torch.Generator().manual_seed(0)
    try:
        for weight in zeros:
            size = 0.3 * weight[0].numel() ** -0.5 if weight.dim() > 1 and weight.numel() else 0.3
            weight.copy_(size * torch.randn(weight.shape, generator=noise, device="cpu"))
        yield
    finally:
        if write_guard:
            write_guard.restore()
        for weight in zeros:
            weight.zero_()
        if write_guard:
            write_guard.keep_current_values()


def _address(tensor: Tensor) -> int:
    try:
        return tensor.untyped_storage().data_ptr()
    except (RuntimeError, NotImplementedError):  # Sparse, or a wrapper.
        return 0


def _is_same(tensor: Tensor, saved: Any) -> bool:
    now, before = (tensor.new_empty(0, dtype=torch.uint8).set_(each) for each in (tensor.untyped_storage(), saved))
    return torch.equal(now, before)
