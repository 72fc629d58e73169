"""Measures an optimizer's memory and time by stepping a copy on dummy weights. The user's optimizer never steps."""

import copy
import dataclasses
import inspect
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from dlnb.pipeline.common import autograd_graphs
from dlnb.pipeline.common.devices import synchronize
from dlnb.pipeline.common.torch_internals import HOOK_TABLES
from dlnb.pipeline.common.trees import tensors
from dlnb.pipeline.optim.train_state import TrainState
from dlnb.pipeline.optim.update import Updater
from dlnb.pipeline.rng import generators

_SAMPLED = 8  # Weights.


class OptimizerCost(NamedTuple):
    seconds: float
    state: float  # Bytes of optimizer state for each byte of trained weights.

    def workspace(self, largest: float, trained: float, kind: str) -> float:
        """The bytes that a step needs for a moment. On a CPU it takes one weight at a time, and on a GPU all."""
        return min(2.0, 1 + self.state / 2) * largest if kind == "cpu" else trained


def is_builtin(optimizer: Optimizer) -> bool:
    return type(optimizer).__module__.startswith("torch.optim.")


def state_after_step(train_state: TrainState) -> dict[str, Any]:
    """The state of a copy of the optimizer after one step on tiny weights. Empty if that step fails."""
    tiny = {
        name: _dummy(weight, [min(size, 2) for size in weight.shape]) for name, weight in train_state.weights.items()
    }
    try:
        optimizer = copy_optimizer(train_state, tiny)
        with generators.using(generators.capture()):
            optimizer.step()
        stepped = dataclasses.replace(train_state, optimizer=optimizer, weights=dict(tiny))
        return {"optimizer": stepped.state()["optimizer"]}
    except Exception:
        return {}


def copy_optimizer(train_state: TrainState, dummies: dict[str, nn.Parameter]) -> Optimizer:
    """A copy of the optimizer that has no state yet, and has `dummies` in place of the weights."""
    # The user's hooks, and the `step` that a scheduler sets, would act on the real optimizer.
    own = {key: item for key, item in vars(train_state.optimizer).items() if key != "step"}
    own |= {key: {} for key in own if key.endswith(HOOK_TABLES)}
    swaps: dict[int, Any] = {id(train_state.weights[name]): weight for name, weight in dummies.items()}
    made = object.__new__(type(train_state.optimizer))
    vars(made).update(copy.deepcopy(own, swaps | {id(train_state.optimizer.state): defaultdict(dict)}))
    return made


def measure(optimizer: Optimizer, device: torch.device, longest: int) -> OptimizerCost:
    """Times a step on a few weights, cut to `longest` entries a side. AdamW stands in for one from outside torch."""
    weights = [weight for group in optimizer.param_groups for weight in group["params"] if weight.requires_grad]
    total = sum(map(torch.numel, weights))
    sample = weights[:: max(1, len(weights) // _SAMPLED) | 1]  # An odd step, so that it meets both weights and biases.
    shapes = [[min(size, longest) for size in weight.shape] for weight in sample]
    dummies = [_dummy(weight, shape, device) for weight, shape in zip(sample, shapes, strict=True)]
    try:
        kind: Any = type(optimizer) if is_builtin(optimizer) else None
        accepted = inspect.signature(kind).parameters
        settings = {key: value for key, value in optimizer.defaults.items() if key in accepted}
        return _timed(kind(dummies, **settings), dummies, total)
    except Exception:
        return _timed(torch.optim.AdamW(dummies), dummies, total)


def _timed(optimizer: Optimizer, weights: Sequence[Tensor], total: int) -> OptimizerCost:
    updater, times = Updater(optimizer, {}, None, None), []
    for _ in range(3):
        start = time.perf_counter()
        updater.prepare(0)
        updater.apply()
        synchronize([weights[0].device])
        times.append(time.perf_counter() - start)
    state = autograd_graphs.size(tensor for tensor in tensors(list(optimizer.state.values())) if tensor.dim())
    seconds = sorted(times)[1] * total / max(1, sum(map(torch.numel, weights)))
    return OptimizerCost(seconds, state / max(1, autograd_graphs.size(weights)))


def _dummy(weight: Tensor, shape: list[int], device: torch.device | None = None) -> nn.Parameter:
    ones = torch.ones(shape, dtype=weight.dtype, device=device or weight.device)
    dummy = nn.Parameter(ones, weight.requires_grad)
    dummy.grad = ones.clone() if weight.requires_grad else None
    return dummy
