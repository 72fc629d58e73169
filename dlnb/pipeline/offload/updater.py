"""Checks, clips and applies a step's gradients, when some of them or of the optimizer's state are offloaded."""

import math
from contextlib import ExitStack
from dataclasses import dataclass

from torch import Tensor

from dlnb.pipeline.common import pages
from dlnb.pipeline.offload import piecewise, transfers, whole_updates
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
                optimizer,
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
        gradients = whole_updates.gradients_for(self._tiers, self.optimizer)
        whole_updates.update(self._tiers, self.optimizer, gradients)
        during_step.enter_context(piecewise.left_out(self.optimizer, gradients))
