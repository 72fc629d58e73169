"""Steps the user's optimizer on one weight, or on a slice of one, and finds out whether that gives the same result."""

import copy
import inspect
from collections import defaultdict
from collections.abc import Container, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn, optim
from torch.optim import Optimizer

from dlnb.core.errors import one_line
from dlnb.pipeline.common.torch_internals import HOOK_TABLES, has_step_hooks, step_without_hooks
from dlnb.pipeline.optim.optimizer_cost import copy_optimizer
from dlnb.pipeline.optim.train_state import TrainState, settings_of
from dlnb.pipeline.rng import generators, per_thread

_BY_ENTRY = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adagrad, optim.RMSprop, optim.Adadelta),
    *(optim.Adamax, optim.NAdam, optim.RAdam, optim.Rprop, optim.ASGD),
)
_TRIED_STEPS = 13  # Some optimizers do more at every fifth or tenth step.


def is_by_entry(optimizer: Optimizer) -> bool:
    """Whether it treats each entry of a weight by itself."""
    return type(optimizer) in _BY_ENTRY


def works_in_slices(optimizer: Optimizer) -> bool:
    """Whether it can update late and in slices, since nothing of the user's has to see the step."""
    return is_by_entry(optimizer) and not has_step_hooks(optimizer)


def step_slice(
    optimizer: Optimizer, settings: dict[str, Any], entries: Tensor, state: dict[str, Any]
) -> dict[str, Any]:
    """Updates `entries`, which has its `.grad`, and returns its new state."""
    twin = _twin(optimizer, [settings | {"params": [entries]}])
    twin.state = defaultdict(dict, {entries: state} if state else {})
    step_without_hooks(twin)
    return twin.state[entries]  # type: ignore[no-any-return]


def step_one(optimizer: Optimizer, weight: Tensor) -> None:
    """Updates `weight` alone. A count that the optimizer keeps for all weights doesn't advance."""
    blank = _blank()
    groups = [
        group | {"params": [w if w is weight else blank for w in group["params"]]} for group in optimizer.param_groups
    ]
    step_without_hooks(_twin(optimizer, groups))
    optimizer.state.pop(blank, None)


@contextmanager
def left_out(optimizer: Optimizer, weights: Container[Tensor]) -> Iterator[None]:
    """Inside, the optimizer doesn't have `weights`."""
    blank, before = _blank(), [(group, group["params"]) for group in optimizer.param_groups]
    try:
        for group, own in before:
            group["params"] = [blank if weight in weights else weight for weight in own]
        yield
    finally:
        optimizer.state.pop(blank, None)
        for group, own in before:
            group["params"] = own


def _blank() -> Tensor:
    """Takes a weight's place in a group, since bitsandbytes looks a weight's settings up by its place."""
    return torch.empty(0, device="cpu")


def problem(train_state: TrainState) -> str:
    """Why the optimizer can't update one weight at a time. Two copies of it take a few steps on tiny weights."""
    name = type(train_state.optimizer).__name__
    if is_by_entry(train_state.optimizer):
        return ""
    if any(isinstance(each, Optimizer) for each in vars(train_state.optimizer).values()):
        return f"{name} wraps another optimizer"
    if (closure := inspect.signature(type(train_state.optimizer).step).parameters.get("closure")) and (
        closure.default is closure.empty
    ):
        return f"{name} computes the loss again within its step"
    try:
        together, apart = _tried(train_state, apart=False), _tried(train_state, apart=True)
    except Exception as error:
        return f"{name} fails when it is tried on one weight at a time ({one_line(error)})"
    same = all(
        torch.equal(first, second) or torch.allclose(first, second, 1e-6, 0)
        for first, second in zip(together, apart, strict=True)
    )
    return "" if same else f"{name} doesn't update each weight by itself"


def _tried(train_state: TrainState, apart: bool) -> list[Tensor]:
    """How far each weight has moved. The gradients are large, so that an optimizer's own clipping shows."""
    noise = torch.Generator().manual_seed(0)

    def random(like: Tensor) -> Tensor:
        shape = [min(size, 4) for size in like.shape]
        return torch.randn(shape, generator=noise, device="cpu").to(like.device).to(torch.float32)

    weights = train_state.weights
    tiny = {name: nn.Parameter(random(weight) / 1000, weight.requires_grad) for name, weight in weights.items()}
    starts, optimizer = [weight.detach().clone() for weight in tiny.values()], copy_optimizer(train_state, tiny)
    for group in optimizer.param_groups:
        group["lr"] = group.get("lr") or group.get("initial_lr", group.get("lr"))  # A warm-up begins at 0.
    getattr(optimizer, "train", lambda: None)()
    directions = {weight: random(weight) for weight in tiny.values() if weight.requires_grad}
    with per_thread.apart(), generators.using(generators.seeded(0)):
        for step in range(_TRIED_STEPS):
            for weight, direction in directions.items():
                weight.grad = (direction + random(weight) / 2) * 10.0 ** (step % 4)
            for weight in directions if apart else ():
                step_one(optimizer, weight)
            with left_out(optimizer, directions if apart else set()):
                step_without_hooks(optimizer)
    return [weight.detach() - start for weight, start in zip(tiny.values(), starts, strict=True)]


def _twin(optimizer: Optimizer, groups: list[dict[str, Any]]) -> Any:
    """An optimizer with the same state, no hooks, and attributes of its own."""
    twin = object.__new__(type(optimizer))
    vars(twin).update({key: {} if key.endswith(HOOK_TABLES) else item for key, item in vars(optimizer).items()})
    vars(twin).pop("step", None)  # A scheduler's, which would step the real optimizer.
    twin.param_groups = groups
    return twin


def settings_by_weight(optimizer: Optimizer) -> dict[Tensor, dict[str, Any]]:
    """The settings as they are now. A scheduler may change them before a late update runs, even in place."""
    groups = [(copy.deepcopy(settings_of(group)), group["params"]) for group in optimizer.param_groups]
    return {weight: settings for settings, weights in groups for weight in weights}
