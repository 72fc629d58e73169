"""Puts the models' tensors on their devices or off them, and does so again when more is known.

No trial runs, since that would run the user's code. So the first pass works from estimates. The plan is made again
when the optimizer, the real activations, a larger batch or another model shows up.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from dlnb.core.units import format_size
from dlnb.machine.memory import free_on
from dlnb.pipeline.common import disk, pages
from dlnb.pipeline.common.devices import CPU, Placement, all_tensors, state_tensors
from dlnb.pipeline.memory.budget import Budget, without_headroom
from dlnb.pipeline.model import compiled, quantized
from dlnb.pipeline.offload.streaming import Stream, Streaming
from dlnb.pipeline.offload.tiers import Tiers
from dlnb.pipeline.optim.train_state import TrainState
from dlnb.pipeline.own_loop.placement.demand import Demand, Need
from dlnb.pipeline.own_loop.placement.models import Models
from dlnb.pipeline.own_loop.placement.optimizers import Optimizers
from dlnb.pipeline.planning import device_maps
from dlnb.pipeline.planning.device_maps import DeviceMap
from dlnb.pipeline.planning.explain import TooLarge
from dlnb.pipeline.planning.offload_model import Offloadable
from dlnb.pipeline.plans.options import PlanOptions
from dlnb.pipeline.plans.plan import Offload
from dlnb.pipeline.split.blocks import Block, Blocks
from dlnb.pipeline.split.called_blocks import CalledBlocks

_FIRST_GUESS = 0.25  # The share of a device that is left for activations, until a pass has measured them.


def size_in_training(module: nn.Module) -> int:
    """With gradients and AdamW's state."""
    return sum(each.nbytes * (4 if each.requires_grad else 1) for each in all_tensors(module))


class Arrangement:
    def __init__(self, models: Models, fixed: PlanOptions, cleanup: ExitStack, warn: Callable[[str], None]) -> None:
        self.models, self.fixed, self.optimizers, self._cleanup = models, fixed, Optimizers(), cleanup
        self.given = device_maps.given_devices(fixed)
        self.devices: tuple[torch.device, ...] = ()  # For each stage. Empty until the first call of a model.
        self.blocks: Blocks = CalledBlocks(nn.ModuleList(), ())
        self.block_of: dict[nn.Module, Block] = {}
        self.stage_of: list[int] = []
        self.needs: dict[torch.device, Need] = {}
        self.activations: dict[torch.device, float] = {}  # The bytes that a pass needs, with every block recomputed.
        self.trains = self.offloads_inputs = self.is_stale = self.is_compiled = False
        self.accumulates = False  # A trainer has said that a step has several micro-batches.
        self.on_change: list[Callable[[], None]] = []
        self.placement = Placement([], cast(Optimizer, self.optimizers))
        self.train_state = TrainState(nn.ModuleList(), cast(Any, None), cast(Optimizer, self.optimizers), {})
        self._warn, self._is_watching = warn, False
        self._counted: set[int] = set()  # The ids of the tensors that the budget knows.
        self._trainable: list[bool] = []

    def limit(self, device: torch.device) -> int:
        if self.devices:
            return self._limits[device]
        return self.fixed.memory * self.given.count(device) if self.fixed.memory else free_on(device)

    def room(self, device: torch.device) -> float:
        """The bytes that are left for activations."""
        need = self.needs[device]
        return self._usable(device) - need.always - need.in_passes

    def room_without_offloading(self, device: torch.device) -> float:
        """Like `room`, if everything stayed on the device. Until an optimizer is known, it is taken for AdamW."""
        if self.offload:
            return 0
        trained = (each for each in self.train_state.weights.values() if each.requires_grad and each.device == device)
        is_known = next(iter(self.optimizers), None) or not self.trains
        return self.room(device) - (0 if is_known else 2 * sum(each.nbytes for each in trained))

    @property
    def offload(self) -> Offload | None:
        return self.tiers.offload if self.devices else None

    @property
    def may_offload(self) -> bool:
        return bool(self.fixed.offload) and pages.SUPPORTED

    def is_outdated(self, trains: bool) -> bool:
        if self.is_stale or self.models.changed or (trains and not self.trains):
            return True
        return trains and self._trainable != [weight.requires_grad for weight in self.train_state.weights.values()]

    def expect_accumulation(self, micro_batches: int) -> None:
        if micro_batches > 1 and not self.accumulates:
            self.accumulates = self.is_stale = True

    def meet(self, optimizer: Optimizer) -> bool:
        """Returns whether its state has to be placed."""
        is_first = optimizer not in list(self.optimizers)
        if (is_new := self.optimizers.add(optimizer)) and is_first:
            self.budget.include(state_tensors(optimizer))
        return is_new

    def update(self, has_graphs: bool) -> None:
        """With `has_graphs`, a backward pass is still to come, so a weight that was used keeps its device."""
        with torch.inference_mode(False), torch.no_grad():
            self._update(has_graphs and bool(self.devices) and set(self.devices) != {CPU})
        for listener in self.on_change:
            listener()

    def watch_memory(self) -> None:
        """Near the limit, freed memory has to be handed back. Far from it, the thread for that would only cost time."""
        if not self._is_watching:
            self._is_watching = True
            self._cleanup.enter_context(self.budget.watching())

    def too_large(self, device: torch.device, needed: float, what: str, fix: str) -> TooLarge:
        limit = self.fixed.memory
        room = f"`memory` is {format_size(limit)}" if limit else f"{format_size(self.limit(device))} is free"
        needed *= self.limit(device) / self._usable(device) / self.given.count(device)
        fix += "" if self.fixed.offload else " Or leave `offload` out, and dlnb keeps what doesn't fit on disk."
        return TooLarge(f"No plan fits: {room}, and {what} at least {format_size(needed, up=True)}. {fix}")

    def _update(self, is_pinned: bool) -> None:
        fixed, earlier = self.fixed, (self.block_of, self.stage_of, self.offload)
        self._include_models()
        wanted = len(self.devices) if is_pinned else self._stages()
        blocks, stage_of = self.models.cut(fixed, wanted, min(map(self._limits.__getitem__, self.given)) / 6)
        pinned: dict[int, bool] = {}
        for block in blocks.items if is_pinned else ():
            if old := earlier[0].get(block.module):
                stage_of[block.index] = earlier[1][old.index]
                pinned[block.index] = bool(earlier[2] and old.index in earlier[2].weights)
        self.devices = self.devices if is_pinned else DeviceMap.of(self.given, max(stage_of) + 1, False).devices
        devices = [self.devices[stage] for stage in stage_of]
        weights = self.train_state.weights.values()
        trained = frozenset(id(weight) for weight in weights if weight.requires_grad and self.trains)
        demand = Demand(Offloadable.of(blocks, self.tiers, devices[0], False), devices, trained, self.optimizers)
        offload = self._offload(demand, self._heads(blocks, demand) | pinned)
        self.stream.finish()
        with self._gradients_following():
            self.tiers.arrange(blocks, devices, offload)
        if offload:
            self.watch_memory()
            self.tiers.reserve(demand.offloaded_bytes(offload))
        self.stream.use(blocks.items, stage_of, devices)
        self.blocks, self.stage_of, self.block_of = blocks, stage_of, {each.module: each for each in blocks.items}
        self.is_stale, self._trainable = is_pinned, [weight.requires_grad for weight in weights]

    def _offload(self, demand: Demand, pinned: dict[int, bool]) -> Offload | None:
        rooms = {device: self._usable(device) for device in self.devices}
        activations = {device: self.activations.get(device, _FIRST_GUESS * room) for device, room in rooms.items()}
        offload = demand.offload(rooms, activations, pinned) if self.may_offload else None
        if offload and not (offload.state or self.offloads_inputs):
            offload = None
        self.needs = {device: demand.on(device, offload) for device in rooms}
        for device, room in rooms.items():
            if (needed := self.needs[device].with_activations(0)) > room and (self.fixed.memory or device == CPU):
                what = "the largest layer needs" if offload else "the weights, their gradients and their state need"
                raise self.too_large(device, needed, what, "Give it a larger `memory`, or more `devices`.")
        return offload

    def _heads(self, blocks: Blocks, demand: Demand) -> dict[int, bool]:
        """A loss may read a head's weight without calling it. That would run on the CPU if the head were offloaded."""
        ends = {[*root.modules()][-1] for root in self.models.roots}
        heads = (block for block in blocks.items if block.module in ends and demand.devices[block.index] != CPU)
        sizes = {block.index: sum(demand.able.sizes[block.index].values()) for block in heads}
        return {index: False for index, size in sizes.items() if 6 * size < self._usable(demand.devices[index])}

    def _stages(self) -> int:
        fixed = self.fixed
        if fixed.stages or fixed.starts or fixed.devices or self.accumulates:
            return device_maps.wanted_stages(fixed)
        # Stages that take turns are no quicker than one.
        fits = sum(map(size_in_training, self.models.roots)) < self._limits[self.given[0]] / 2
        return 1 if fits and len(self.devices) < 2 else len(self.given)

    def _usable(self, device: torch.device) -> float:
        return without_headroom(self._limits[device], device)

    def _include_models(self) -> None:
        holder, is_first = cast(nn.ModuleList, self.train_state.model), not self.devices
        for root in self.models.roots:
            quantized.keep_trainable(root, self._cleanup)
            self.is_compiled |= compiled.run_eagerly(root, self._cleanup)
        holder.extend(root for root in self.models.roots if root not in list(holder))
        self.train_state.weights.clear()
        self.train_state.weights.update(holder.named_parameters())
        self.placement.include(self.models.roots)
        new = [each for each in all_tensors(holder) if id(each) not in self._counted]
        self._counted.update(map(id, new))
        if is_first:
            self._open()
        elif new:
            self.budget.include(new)
            if not self.fixed.memory:
                for device in self._limits:
                    self._limits[device] += sum(each.nbytes for each in new if each.device == device)

    def _open(self) -> None:
        cleanup, memory = self._cleanup, self.fixed.memory
        self.budget = Budget(memory, self.given, self.train_state.held)
        entries = Counter(self.given)
        self._limits = {each: memory * count if memory else self.budget.free(each) for each, count in entries.items()}
        self.budget.limit_gpus(cleanup)
        cleanup.enter_context(self.budget.counting(watch=False))
        self.tiers = Tiers(self.train_state, self.placement, self.budget, self.fixed, cleanup)
        self.stream = Stream(Streaming(self.tiers, cleanup), (), [], [], holds_gradients=False)
        cleanup.callback(self._close_stream)

    def _close_stream(self) -> None:
        self.block_of = {}
        self.stream.finish()
        self.stream.use((), [], [])

    def restore(self) -> None:
        """Moves the models back. The gradients that the user's code has left go along."""
        gradients = self._take_gradients()
        if warning := self.placement.restore():
            self._warn(warning)
        for weight, gradient in gradients.items():
            weight.grad = gradient.to(weight.device)

    def _take_gradients(self) -> dict[Tensor, Tensor]:
        found = {weight: weight.grad for weight in self.train_state.weights.values() if weight.grad is not None}
        self.train_state.drop_gradients()
        return found

    @contextmanager
    def _gradients_following(self) -> Iterator[None]:
        gradients, tiers = self._take_gradients(), self.tiers
        try:
            yield
        finally:
            for weight in list(gradients):
                gradient = gradients.pop(weight)
                if weight not in tiers.weights or gradient.is_sparse:
                    disk.to_ram(gradient := gradient.to(weight.device))
                elif not tiers.holds(gradient):
                    gradient = tiers.copy_of(gradient, key=weight)
                weight.grad = gradient
