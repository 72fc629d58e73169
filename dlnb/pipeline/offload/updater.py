"""Checks, clips and applies a step's gradients, when some of them or of the optimizer's state are offloaded."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dlnb.pipeline.common import pages
from dlnb.pipeline.common.devices import CPU, relocate, state_device
from dlnb.pipeline.common.trees import map_tensors, tensors
from dlnb.pipeline.offload import piecewise, transfers
from dlnb.pipeline.offload.gradients import exact_norm
from dlnb.pipeline.offload.late_updates import Update
from dlnb.pipeline.offload.streaming import Streaming
from dlnb.pipeline.optim import update
from dlnb.pipeline.optim.update import GradientNorm, Updater


@dataclass
class OffloadedUpdater(Updater):
    streaming: Streaming

    def __post_init__(self) -> None:
        super().__post_init__()
        self._tiers = self.streaming.tiers
        self._offloaded: dict[Tensor, Tensor] = {}  # The step's offloaded gradients, by weight.
        self._factor = 1.0  # What they are yet to be multiplied by.
        self._taken: dict[Tensor, Tensor] = {}  # All gradients that are not in their weights' `.grad`.

    def prepare(self, step: int) -> bool:
        self.streaming.updates.finish()
        weights = [weight for group in self.optimizer.param_groups for weight in group["params"]]
        self._offloaded = {w: w.grad for w in weights if w.grad is not None and self._tiers.holds(w.grad)}
        unscale, norms = 1 / self.scale.value if self.scale else 1, {}
        for weight, gradient in self._offloaded.items():
            size = self.streaming.gradients.norm_of(weight)
            norms[weight] = math.hypot(*map(exact_norm, pages.pieces(gradient))) if size is None else size
            weight.grad = None
        self._taken = dict(self._offloaded)
        named = update.gradients_of(self.optimizer, self.names)
        update.multiply(named.values(), unscale)
        size, bad = update.measure(named)
        bad = bad or next((self.names[weight] for weight, each in norms.items() if not math.isfinite(each)), None)
        factor = self.clip_factor(GradientNorm(math.hypot(size, unscale * math.hypot(*norms.values())), bad), step)
        update.multiply(named.values(), factor or 1)
        self._factor = unscale * (factor or 1)
        return factor is not None

    def apply(self) -> None:
        """The optimizer's own `step` runs once, for what is on the devices, so its hooks and counts are right."""
        optimizer, states = self.optimizer, self._tiers.states
        gradients = {weight: weight.grad for weight in states if weight.grad is not None} | self._offloaded
        if not piecewise.works_in_slices(optimizer) or any(each.is_sparse for each in gradients.values()):
            self.show_gradients()
            with ExitStack() as hooks, ExitStack() as during_step:
                # Between the user's hooks, which must see every weight, the optimizer has only those on the devices.
                hooks.enter_context(
                    optimizer.register_step_pre_hook(lambda *_: self._update_whole_weights(during_step))
                )
                after = hooks.enter_context(optimizer.register_step_post_hook(lambda *_: during_step.close()))
                after.hooks_dict_ref().move_to_end(after.id, last=False)  # type: ignore[union-attr]
                hooks.enter_context(self._tiers.taking_back())
                super().apply()
            return
        settings = piecewise.settings_by_weight(optimizer)
        events = {device: transfers.ready(device) for device in set(states.values())}
        late = [
            Update(
                weight,
                gradient,
                self._factor if weight in self._offloaded else 1,
                settings[weight],
                events[states[weight]],
            )
            for weight, gradient in gradients.items()
            if weight in settings
        ]
        for each in late:
            self._taken[each.weight], each.weight.grad = each.gradient, None
        super().apply()
        self.streaming.updates.add(late)

    def show_gradients(self) -> None:
        """Gives the weights their gradients back, as they were used, so that the user's code can read them."""
        self.streaming.updates.finish()
        for gradient in self._offloaded.values() if self._factor != 1 else ():
            for piece in pages.pieces(transfers.flat(gradient)):
                pages.load(piece, to_write=True)
                self._tiers.count(piece.mul_(self._factor))
        for weight, gradient in self._taken.items():
            weight.grad = gradient
        self.forget_gradients()

    def forget_gradients(self) -> None:
        self._offloaded, self._taken, self._factor = {}, {}, 1.0

    def _update_whole_weights(self, during_step: ExitStack) -> None:
        weights = (weight for group in self.optimizer.param_groups for weight in group["params"])
        gradients = {each: each.grad for each in weights if each in self._tiers.states and each.grad is not None}
        for weight, gradient in gradients.items():
            with self._on_device(weight, gradient):
                piecewise.step_one(self.optimizer, weight)
        during_step.enter_context(piecewise.left_out(self.optimizer, gradients))

    @contextmanager
    def _on_device(self, weight: Any, gradient: Tensor) -> Iterator[None]:
        tiers, device, offloaded = self._tiers, self._tiers.states[weight], weight.data
        entry = self.optimizer.state.get(weight, {})
        earlier, moves = dict(entry), weight.device != device
        settings = next(
            group for group in self.optimizer.param_groups if any(weight is each for each in group["params"])
        )
        touched = [offloaded, *tensors(earlier)]
        try:
            if device == CPU:
                for tensor in touched:
                    pages.load(tensor, to_write=True)
                    tiers.count(tensor)
            for key, value in earlier.items() if device != CPU else ():
                entry[key] = map_tensors(lambda each: each.to(state_device(key, settings, device)), value)  # noqa: B023
            weight.grad = None
            if moves:
                relocate(weight, transfers.to_device(offloaded, device))
            weight.grad = (
                transfers.to_device(gradient, device) if moves and not gradient.is_sparse else gradient.to(device)
            )
            yield
            if moves:
                tiers.write(transfers.flat(offloaded), transfers.flat(weight, offloaded))
        finally:
            weight.grad = None
            if moves:
                relocate(weight, offloaded)
            weight.grad = gradient
        with torch.no_grad():
            tiers.offload_state(weight, earlier)
        tiers.budget.make_room(4 * weight.nbytes)
        for tensor in (*touched, gradient):
            pages.release(tensor)
