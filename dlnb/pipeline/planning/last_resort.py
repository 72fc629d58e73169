"""Decides whether a plan offloads, which it does only if nothing else fits."""

from collections.abc import Callable
from typing import TypeVar

from dlnb.pipeline.common import pages
from dlnb.pipeline.common.devices import CPU
from dlnb.pipeline.common.torch_internals import BLOCK_CALLS
from dlnb.pipeline.memory.budget import Budget
from dlnb.pipeline.offload import piecewise
from dlnb.pipeline.offload.tiers import is_large
from dlnb.pipeline.optim import optimizer_cost
from dlnb.pipeline.optim.train_state import TrainState
from dlnb.pipeline.planning import device_maps, explain
from dlnb.pipeline.planning.explain import TooLarge
from dlnb.pipeline.planning.memory_model import Weights
from dlnb.pipeline.plans.options import PlanOptions
from dlnb.pipeline.split.blocks import unsplit

T = TypeVar("T")


def offloading(train_state: TrainState, fixed: PlanOptions, budget: Budget, choose: Callable[[bool], T]) -> T:
    """Returns `choose(False)`, or `choose(True)` if no plan fits without offloading."""
    weights, devices = list(train_state.weights.values()), device_maps.given_devices(fixed)
    if fixed.topology or not any(map(is_large, weights)):
        return choose(False)
    pools = {device if device.type == "cuda" else CPU for device in devices}
    room = fixed.memory * len(devices) if fixed.memory else sum(map(budget.free, pools))
    update = optimizer_cost.measure(train_state.optimizer, devices[0], longest=64)
    need = Weights.of(unsplit(train_state.model), weights, update).of_block(0)
    too_large = explain.weights_too_large(fixed, need, room)
    if need < room:  # Otherwise even the trials would not fit.
        try:
            return choose(False)
        except TooLarge as error:
            too_large = str(error)
    if obstacle := _obstacle(fixed, train_state):
        raise TooLarge(f"{too_large} {obstacle}")
    return choose(True)


def _obstacle(fixed: PlanOptions, train_state: TrainState) -> str:
    if not fixed.offload:
        return "Leave `offload` out, and dlnb keeps what doesn't fit in RAM or on disk."
    if reason := BLOCK_CALLS.problem or ("" if pages.SUPPORTED else "that needs Linux"):
        return f"dlnb can't offload, because {reason}."
    reason = piecewise.problem(train_state)
    return reason and f"dlnb can't offload, because {reason}. Use another `optimizer`, such as AdamW."
