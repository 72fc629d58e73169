"""Takes part in the user's `optimizer.step()`: places a new optimizer's state, and updates the offloaded weights."""

import sys
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from types import FrameType
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from dlnb.core.errors import BadValue
from dlnb.core.patches import Patches
from dlnb.pipeline.offload import piecewise, transfers, whole_updates
from dlnb.pipeline.offload.late_updates import Update
from dlnb.pipeline.own_loop.patches.calls import Calls
from dlnb.pipeline.own_loop.placement.optimizers import weights_of


class Steps:
    def __init__(self, calls: Calls, on_step: Callable[[Optimizer], None]) -> None:
        self._calls, self._arrangement, self._on_step = calls, calls.arrangement, on_step
        self._frame: FrameType | None = None  # That of the running step. A subclass's `super().step()` has another.
        self._hooks, self._left_out = ExitStack(), ExitStack()
        self._tried: set[Optimizer] = set()
        self._is_ours = False

    def install(self, patches: Patches) -> None:
        patches.enter_context(register_optimizer_step_pre_hook(self._before))
        patches.enter_context(register_optimizer_step_post_hook(self._after))
        patches.callback(self._close)

    def _before(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        if not self._calls.is_users_thread or any(each is self._frame for each, _ in traceback.walk_stack(None)):
            return None
        self._close()  # The last step may have failed.
        frame = self._frame = sys._getframe(1)
        # GradScaler adds up a flag for each device that has gradients, and a fused optimizer skips a step only for a 1.
        if isinstance(overflows := vars(optimizer).get("found_inf"), Tensor):
            vars(optimizer)["found_inf"] = overflows.clamp(max=1)

        def at_this_step(action: Callable[[], None]) -> Any:
            return lambda *_: action() if sys._getframe(1) is frame else None

        # Between the user's own hooks, which must see every weight, the optimizer has only those that are on a device.
        after = self._hooks.enter_context(optimizer.register_step_post_hook(at_this_step(self._left_out.close)))
        after.hooks_dict_ref().move_to_end(after.id, last=False)  # type: ignore[union-attr]
        if not callable(closure := args[1] if len(args) > 1 else kwargs.get("closure")):
            self._hooks.enter_context(optimizer.register_step_pre_hook(at_this_step(lambda: self._update(optimizer))))
            return None

        def closure_then_update() -> Any:  # Lightning runs the forward and backward pass in the closure.
            loss = closure()
            self._update(optimizer)
            return loss

        if len(args) > 1:
            return (args[0], closure_then_update, *args[2:]), kwargs
        return args, kwargs | {"closure": closure_then_update}

    def _after(self, optimizer: Optimizer, *_: Any) -> None:
        if sys._getframe(1) is self._frame:
            is_ours = self._is_ours
            self._close()
            if is_ours:
                self._calls.blocks.evictor.has_stepped = True
                self._on_step(optimizer)

    def _close(self) -> None:
        self._frame, self._is_ours = None, False
        self._left_out.close()
        self._hooks.close()

    def _update(self, optimizer: Optimizer) -> None:
        arrangement, calls = self._arrangement, self._calls
        calls.overlap.finish()
        if not arrangement.devices or set(arrangement.train_state.weights.values()).isdisjoint(weights_of(optimizer)):
            return
        self._is_ours, tiers = True, arrangement.tiers
        calls.blocks.compare_runs()
        if arrangement.meet(optimizer):
            calls.update()
            arrangement.is_stale = True  # This step will show how large the state really is.
        arrangement.budget.before_update()
        if gradients := whole_updates.gradients_for(tiers, optimizer):
            arrangement.stream.finish()
            self._update_offloaded(optimizer, gradients)
            self._left_out.enter_context(piecewise.left_out(optimizer, gradients))

    def _update_offloaded(self, optimizer: Optimizer, gradients: dict[Tensor, Tensor]) -> None:
        tiers, updates = self._arrangement.tiers, self._arrangement.stream.streaming.updates
        for weight in gradients:
            tiers.take_back(weight)
        if piecewise.is_by_entry(optimizer) and not any(each.is_sparse for each in gradients.values()):
            settings = piecewise.settings_by_weight(optimizer)
            events = {device: transfers.ready(device) for device in self._arrangement.devices}
            updates.add(
                [Update(optimizer, w, g, 1, settings[w], events[tiers.states[w]]) for w, g in gradients.items()]
            )
            updates.finish()
            return
        if optimizer not in self._tried:
            weights = {str(number): weight for number, weight in enumerate(weights_of(optimizer))}
            if reason := piecewise.problem(replace(tiers.train_state, optimizer=optimizer, weights=weights)):
                raise BadValue(
                    f"The optimizer's state doesn't fit, and dlnb can't offload it, because {reason}. No weight has "
                    "been changed. Use another optimizer, such as AdamW, or a larger `memory`."
                )
            self._tried.add(optimizer)
        whole_updates.update(tiers, optimizer, gradients)
