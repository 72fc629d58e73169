"""Keeps each weight, gradient and piece of optimizer state where the plan wants it: on its device, in RAM or on disk.

An offloaded tensor is an ordinary tensor on the CPU, so the user's code can always read it. Beside a GPU it takes RAM
while `host_memory` lasts, and the disk after that. Where the CPU is the device, it is on disk.
"""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dlnb.core.patches import Patches
from dlnb.machine.memory import free_memory
from dlnb.pipeline.common import disk, pages
from dlnb.pipeline.common.devices import CPU, Placement, all_tensors, state_tensors
from dlnb.pipeline.common.torch_internals import is_shared
from dlnb.pipeline.memory.budget import Budget, return_free_memory
from dlnb.pipeline.model.quantized import is_quantized
from dlnb.pipeline.offload import transfers
from dlnb.pipeline.optim.train_state import TrainState
from dlnb.pipeline.plans.options import PlanOptions
from dlnb.pipeline.plans.plan import Offload
from dlnb.pipeline.split.blocks import Block, Blocks

_SHARE_OF_FREE_RAM = 0.75  # The rest is for the loader, and for the pages that are on their way to and from the disk.
_STAGING = 8 * pages.PIECE  # Bytes of pinned buffers and mapped pieces beside a GPU.


def offloadable(block: Block, device: torch.device) -> list[Tensor]:
    """The weights of a block that can be kept off `device`."""
    if device == CPU:
        return [weight for weight in block.module.parameters() if pages.is_plain(weight) and is_large(weight)]
    # A GPU gets copies. A quantized weight means nothing without its scales, and an RNN would hold on to its copies.
    rnns = (part for part in block.module.modules() if isinstance(part, nn.RNNBase))
    kept = {weight for part in rnns for weight in part.parameters()}
    return [each for each in block.module.parameters() if not (each in kept or is_quantized(each)) and is_large(each)]


class Tiers:
    def __init__(
        self, train_state: TrainState, placement: Placement, budget: Budget, fixed: PlanOptions, cleanup: ExitStack
    ) -> None:
        self.weights: dict[Tensor, torch.device] = {}  # Those that are off their device, as their gradients are.
        self.states: dict[Tensor, torch.device] = {}  # The weights whose optimizer state is off their device.
        self.offload: Offload | None = None
        self.written = 0.0  # Bytes that have gone to the disk.
        self.waited = 0.0  # Seconds in which a stage has stood still for tensors to arrive or leave.
        self.train_state, self.budget = train_state, budget
        self._placement, self._fixed, self._cleanup = placement, fixed, cleanup
        self._kept: dict[object, Tensor] = {}
        self._in_ram = weakref.WeakSet[Any]()  # The storages that count against `host_memory`.
        self._has_gpu = False
        if isinstance(fixed.offload, Path):
            self.disk.require(0)  # A folder that won't do is refused at once.

    @cached_property
    def disk(self) -> disk.Disk:
        earlier = filter(None, map(disk.folder_of, self.train_state.weights.values()))
        folder = self._fixed.offload if isinstance(self._fixed.offload, Path) else next(earlier, disk.default_folder())
        made = disk.Disk(folder, "Give `offload` a folder on another disk.")
        self._cleanup.callback(made.trim)
        return made

    @cached_property
    def host_room(self) -> int:
        """The bytes of RAM for offloaded tensors beside a GPU."""
        held = sum(each.nbytes for each in self.train_state.held() if each.device == CPU and not pages.mapping_of(each))
        return max(0, (self._fixed.host_memory or int(_SHARE_OF_FREE_RAM * (free_memory() + held))) - _STAGING)

    def arrange(self, blocks: Blocks, devices: list[torch.device], offload: Offload | None) -> None:
        """Puts everything in its place. `devices` has one for each block. The loss goes with the last."""
        with self.budget.counting(watch=False):  # Otherwise weights that come into RAM would look like the user's data.
            self._arrange(blocks, devices, offload)

    def _arrange(self, blocks: Blocks, devices: list[torch.device], offload: Offload | None) -> None:
        optimizer, placed = self.train_state.optimizer, list(zip(blocks.items, devices, strict=True))
        self.offload, self._has_gpu = offload, set(devices) != {CPU}
        self.weights = _chosen(placed, offload.weights) if offload else {}
        self.states = _chosen(placed, offload.state) if offload else {}
        if offload:
            self._send_away(offload)
        held = [(block.tensors, device) for block, device in placed]
        held += [(all_tensors(module), devices[-1]) for module in self.train_state.modules[1:]]
        for tensors, device in held:
            staying = [tensor for tensor in tensors if tensor not in self.weights]
            state = state_tensors(optimizer, (tensor for tensor in staying if tensor not in self.states))
            for tensor in (*staying, *state) if device == CPU and not self._fixed.topology else ():
                if pages.own_file(tensor) or offload:
                    disk.to_ram(tensor)
        self._placement.place([(self.weights, CPU), *held])
        self.budget.recount(self.holds if offload else lambda _: False)

    def reserve(self, size: int) -> None:
        """Makes sure that `size` bytes of offloaded tensors fit in all, with those that exist."""
        existing = {id(each): each.nbytes for each in self._offloaded()}
        missing = size - sum(existing.values()) - max(0, self._ram_left())
        if missing > 0:
            self.disk.reserve(missing + 4096 * (4 * len(self.states) + len(self._kept)))

    def holds(self, tensor: Tensor) -> bool:
        """Whether this tensor is an offloaded one, which takes none of a device's budget."""
        if not (self.offload and pages.is_plain(tensor)):
            return False
        return bool(pages.mapping_of(tensor)) or tensor.untyped_storage() in self._in_ram

    def use(self) -> tuple[int, int]:
        """The bytes that are offloaded to RAM, and to the disk."""
        found = {id(each): each for each in self._offloaded()}.values()
        on_disk = sum(each.nbytes for each in found if pages.mapping_of(each))
        return sum(each.nbytes for each in found) - on_disk, on_disk

    def empty_like(self, like: Tensor, dtype: torch.dtype | None = None, key: object = None) -> Tensor:
        """An offloaded tensor. It has the memory of the last one with that `key`, if nothing uses that any more."""
        size = like.numel() * (dtype := dtype or like.dtype).itemsize
        memory = self._kept.pop(key, None)
        if memory is None or len(memory) < size or is_shared(memory):
            del memory
            if size <= self._ram_left():
                self._in_ram.add((memory := torch.empty(size, dtype=torch.uint8, device="cpu")).untyped_storage())
            else:
                memory = self.disk.empty(size)
        if key is not None:
            self._kept[key] = memory
        return transfers.shaped(memory[:size].view(dtype), like)

    def copy_of(self, tensor: Tensor, key: object = None) -> Tensor:
        """An offloaded copy. A small or unusual tensor is copied to RAM."""
        if tensor.nbytes < pages.SMALL or not transfers.is_dense(tensor):
            return tensor.detach().to("cpu").clone()
        self.write(transfers.flat(copy := self.empty_like(tensor, key=key)), transfers.flat(tensor))
        return copy

    def write(self, target: Tensor, entries: Tensor) -> None:
        transfers.write(target, entries)
        self.count(target)

    def count(self, changed: Tensor) -> None:
        self.written += changed.nbytes if pages.own_file(changed) else 0

    def take_back(self, weight: Tensor) -> None:
        """Offloads a weight again, if the user's code has given it other memory, as `weight.data = ...` does."""
        if weight in self.weights and not self.holds(weight) and is_large(weight):
            self._move_away(weight)
            self.count(weight)
            self.budget.make_room(2 * weight.nbytes)

    @contextmanager
    def taking_back(self) -> Iterator[None]:
        """Inside, that happens at once, since the user's code may be going through all weights."""
        data: Any = Tensor.data

        def assign(weight: Tensor, value: Tensor) -> None:
            data.__set__(weight, value)
            if weight.device == CPU:
                self.take_back(weight)

        with Patches() as patches:
            patches.put(nn.Parameter, "data", property(data.__get__, assign))
            yield
        for weight in self.states:
            self.take_back(weight)
            self.offload_state(weight)

    def offload_state(self, weight: Tensor, earlier: dict[str, Any] | None = None) -> None:
        """Offloads what the optimizer has for `weight`, into the tensors that it had `earlier` if they are alike."""
        entry = self.train_state.optimizer.state.get(weight, {})
        for key, value in entry.items():
            if is_large(value) and not self.holds(value):
                old: Any = (earlier or {}).get(key)
                if is_large(old) and self.holds(old) and (old.shape, old.dtype) == (value.shape, value.dtype):
                    self.write(transfers.flat(old), transfers.flat(value, old))
                    entry[key] = old
                else:
                    entry[key] = self.copy_of(value)

    def _send_away(self, offload: Offload) -> None:
        if not self.budget.pager:
            self.budget.pager = pages.Pager(_STAGING)
            self._cleanup.enter_context(self.budget.pager.running())
            self._cleanup.callback(self._kept.clear)
        self.budget.window = 0 if self._has_gpu else offload.window
        self.budget.pager.allowance = offload.window + _STAGING // 2
        self.train_state.drop_gradients()
        for key in [key for key in self._kept if isinstance(key, Tensor) and key not in self.weights]:
            del self._kept[key]
        moving = [weight for weight in self.weights if self._has_to_move(weight)]
        if (needed := sum(weight.nbytes for weight in moving) - max(0, self._ram_left())) > 0 or not self._has_gpu:
            self.disk.require(needed)
        for weight in self.states:
            self.offload_state(weight)
        self._placement.offloaded_state = set(self.states)
        for weight in moving:
            self._move_away(weight)
        return_free_memory()

    def _move_away(self, weight: Tensor) -> None:
        if weight.device != CPU:
            self._placement.place([([weight], CPU)])
        if weight.nbytes <= self._ram_left():
            disk.to_ram(weight)
            self._in_ram.add(weight.untyped_storage())
        else:
            self.disk.take_in(weight)

    def _has_to_move(self, weight: Tensor) -> bool:
        """A frozen weight stays in the file that it was loaded from, unless RAM beside a GPU has room for it."""
        if not self.holds(weight):
            return True
        if not pages.mapping_of(weight):
            return False
        is_settled = pages.own_file(weight) or (not weight.requires_grad and pages.is_in_a_file(weight))
        return not is_settled or weight.nbytes <= self._ram_left()

    def _ram_left(self) -> int:
        return self.host_room - sum(each.nbytes() for each in list(self._in_ram)) if self._has_gpu else 0

    def _offloaded(self) -> Iterable[Tensor]:
        state = state_tensors(self.train_state.optimizer, self.states)
        return filter(self.holds, [*self.weights, *state, *list(self._kept.values())])


def is_large(value: Any) -> bool:
    return isinstance(value, Tensor) and transfers.is_dense(value) and value.nbytes >= pages.SMALL


def _chosen(placed: list[tuple[Block, torch.device]], indices: frozenset[int]) -> dict[Tensor, torch.device]:
    """The offloadable weights of those blocks, with their devices. A tied weight needs all its blocks to agree."""
    found, refused = dict[Tensor, torch.device](), set[Tensor]()
    for block, device in placed:
        own = offloadable(block, device) if block.index in indices else []
        found |= {weight: device for weight in own if weight not in found}
        refused |= set(block.tensors) - set(own)
    return {weight: device for weight, device in found.items() if weight not in refused}
