"""Keeps track of the optimizers that the cell steps, and estimates their state."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, optim
from torch.optim import Optimizer

from dlnb.pipeline.common.devices import state_tensors
from dlnb.pipeline.offload import piecewise


def weights_of(optimizer: Optimizer) -> Iterator[Tensor]:
    return (weight for group in optimizer.param_groups for weight in group["params"])


class Optimizers:
    """To the code that places tensors, they look like one optimizer."""

    def __init__(self) -> None:
        self._placed: dict[Optimizer, tuple[object, int]] = {}

    def __iter__(self) -> Iterator[Optimizer]:
        return iter(self._placed)

    @property
    def state(self) -> dict[Tensor, Any]:
        if len(self._placed) == 1:
            return next(iter(self)).state
        return {weight: entry for each in self for weight, entry in each.state.items()}

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for each in self for group in each.param_groups]

    def add(self, optimizer: Optimizer) -> bool:
        """Returns whether it is new, or has loaded a state or got more weights since the last call."""
        state, count = self._placed.get(optimizer, (None, 0))
        weights = set(weights_of(optimizer))
        if state is optimizer.state and count == len(weights):
            return False
        # An optimizer of the same weights has been replaced, and must not be kept alive.
        for earlier in [each for each in self if weights.issuperset(weights_of(each))]:
            del self._placed[earlier]
        self._placed[optimizer] = optimizer.state, len(weights)
        return True

    def forget_places(self) -> None:
        self._placed = dict.fromkeys(self._placed, (None, 0))

    def state_ratio(self) -> float:
        """The bytes of state for a byte of trained weights. Before an optimizer's first step, that is a guess."""
        return max(map(_state_ratio, self), default=0.0)

    @property
    def are_by_entry(self) -> bool:
        return all(map(piecewise.is_by_entry, self))

    @property
    def are_fused(self) -> bool:
        return all(each.defaults.get("fused") for each in self)


def _state_ratio(optimizer: Optimizer) -> float:
    if stepped := sum(weight.nbytes for weight, entry in optimizer.state.items() if entry):
        return sum(each.nbytes for each in state_tensors(optimizer) if each.dim()) / stepped
    if type(optimizer) is optim.SGD:
        return float(any(group["momentum"] for group in optimizer.param_groups))
    return 2.0 + any(group.get("amsgrad") for group in optimizer.param_groups)
