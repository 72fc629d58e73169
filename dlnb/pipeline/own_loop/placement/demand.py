"""Adds up the bytes that a device needs beside its activations, and chooses what to offload so that they fit."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch

from dlnb.pipeline.common import pages
from dlnb.pipeline.common.devices import CPU
from dlnb.pipeline.own_loop.placement.optimizers import Optimizers
from dlnb.pipeline.planning.offload_model import IN_A_SLICE, Offloadable
from dlnb.pipeline.plans.plan import Offload


class Need(NamedTuple):
    always: float  # Weights, gradients and state that stay on the device.
    in_passes: float  # Beside those and the activations.
    in_update: float

    def with_activations(self, size: float) -> float:
        return self.always + max(self.in_passes + size, self.in_update)


@dataclass(frozen=True)
class Demand:
    able: Offloadable
    devices: list[torch.device]  # For each block.
    trained: frozenset[int]  # The ids of the weights that get gradients.
    optimizers: Optimizers

    def on(self, device: torch.device, offload: Offload | None = None) -> Need:
        able, on_gpu, ratio = self.able, device != CPU, self._state_ratio
        away, stateless = (able.chosen(offload.weights), able.chosen(offload.state)) if offload else (set(), set())
        blocks = [sizes for sizes, own in zip(able.sizes, self.devices, strict=True) if own == device]
        sizes = {key: size for block in blocks for key, size in block.items()}
        trained = {key: size for key, size in sizes.items() if key in self.trained}
        always: float = sum(size for key, size in sizes.items() if key not in away)
        always += sum(size * ((key not in away) + ratio * (key not in stateless)) for key, size in trained.items())
        # A GPU has the next block on its way, and holds a gradient while it leaves.
        window = max((sum(size for key, size in block.items() if key in away) for block in blocks), default=0)
        largest, tied = max(trained.values(), default=0), sum(trained[key] for key in self._tied & trained.keys())
        in_passes = (1 + on_gpu) * window + (1 + (on_gpu and window > 0)) * largest + tied
        read_ahead = 0 if on_gpu or not (away or stateless) else 2 * min(pages.PIECE, max(sizes.values(), default=0))
        staying = [size for key, size in trained.items() if key not in stateless]
        in_update: float = sum(staying) if on_gpu else 2 * max(staying, default=0)
        in_update *= not self.optimizers.are_fused
        if gone := max((size for key, size in trained.items() if key in stateless), default=0):
            in_slices = IN_A_SLICE * min(able.slice_bytes, gone)
            in_update = max(in_update, in_slices if self.optimizers.are_by_entry else (5 + ratio) * gone)
        return Need(always, in_passes + read_ahead, in_update + read_ahead)

    def offload(
        self, rooms: dict[torch.device, float], activations: dict[torch.device, float], pinned: dict[int, bool]
    ) -> Offload:
        """Offloads the optimizer's state first, and then the weights, until each device has room or nothing is left.

        `pinned` says for some blocks whether their weights are offloaded, which must not change.
        """
        able, away = self.able, frozenset(index for index, is_away in pinned.items() if is_away)
        found = Offload(away, away, frozenset(range(len(self.devices))), 0, able.slice_bytes)
        for device, room in rooms.items():
            # The smallest go first, since the largest offloaded block has to fit beside those that stay.
            own = sorted((i for i, each in enumerate(self.devices) if each == device), key=self._size)
            for with_weights, index in [(kind, index) for kind in (False, True) for index in own]:
                if self.on(device, found).with_activations(activations[device]) <= room:
                    break
                group = self._sharing(index)
                if with_weights and pinned.keys().isdisjoint(group):
                    found = replace(found, weights=found.weights | group, state=found.state | group)
                elif not with_weights and self._state_ratio and self.trained.intersection(able.keys[index]):
                    found = replace(found, state=found.state | group)
        return replace(found, window=able.window([slice(None)], found.weights))

    def offloaded_bytes(self, offload: Offload) -> int:
        sizes = {key: size for block in self.able.sizes for key, size in block.items()}
        away, stateless = self.able.chosen(offload.weights), self.able.chosen(offload.state) & self.trained
        state = self._state_ratio * sum(sizes[key] for key in stateless)
        return int(sum(sizes[key] * (1 + (key in self.trained)) for key in away) + state)

    @cached_property
    def _state_ratio(self) -> float:
        return self.optimizers.state_ratio()

    @cached_property
    def _tied(self) -> set[int]:
        seen, tied = set[int](), set[int]()
        for sizes in self.able.sizes:
            tied |= seen & sizes.keys()
            seen.update(sizes)
        return tied

    def _size(self, index: int) -> int:
        return sum(self.able.sizes[index].values())

    def _sharing(self, index: int) -> frozenset[int]:
        """The block, and those that share a weight with it."""
        shared = self._tied & self.able.keys[index]
        return frozenset([index, *(other for other, keys in enumerate(self.able.keys) if shared & keys)])
