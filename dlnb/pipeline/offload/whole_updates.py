"""Updates an offloaded weight in one piece, for an optimizer that can't work on slices."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from dlnb.pipeline.common import pages
from dlnb.pipeline.common.devices import CPU, relocate, state_device
from dlnb.pipeline.common.trees import map_tensors, tensors
from dlnb.pipeline.offload import piecewise, transfers
from dlnb.pipeline.offload.tiers import Tiers


def gradients_for(tiers: Tiers, optimizer: Optimizer) -> dict[Tensor, Tensor]:
    """The gradients of the optimizer's weights whose state is offloaded."""
    weights = (weight for group in optimizer.param_groups for weight in group["params"])
    return {each: each.grad for each in weights if each in tiers.states and each.grad is not None}


def update(tiers: Tiers, optimizer: Optimizer, gradients: dict[Tensor, Tensor]) -> None:
    for weight, gradient in gradients.items():
        with _on_device(tiers, optimizer, weight, gradient):
            piecewise.step_one(optimizer, weight)


@contextmanager
def _on_device(tiers: Tiers, optimizer: Optimizer, weight: Any, gradient: Tensor) -> Iterator[None]:
    device, offloaded = tiers.states[weight], weight.data
    entry = optimizer.state.get(weight, {})
    earlier, moves = dict(entry), weight.device != device
    settings = next(group for group in optimizer.param_groups if any(weight is each for each in group["params"]))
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
        weight.grad = transfers.to_device(gradient, device) if moves and not gradient.is_sparse else gradient.to(device)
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
