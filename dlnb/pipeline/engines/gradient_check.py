"""Implements `check`: compares the loss and the gradients of one pipeline step with those of the plain loop."""

import math

import torch
from torch import Tensor

from dlnb.core.errors import Mismatch
from dlnb.core.events import Noted
from dlnb.pipeline.common.autograd_graphs import in_this_thread
from dlnb.pipeline.common.compare_tensors import norm, tolerance
from dlnb.pipeline.common.cross_device import across_devices
from dlnb.pipeline.common.devices import autocast
from dlnb.pipeline.common.error_notes import located
from dlnb.pipeline.common.trees import copied
from dlnb.pipeline.data.batch import Batch
from dlnb.pipeline.engines.base import Engine
from dlnb.pipeline.model.deterministic import without_dropout
from dlnb.pipeline.optim.train_state import TrainState
from dlnb.pipeline.planning.planner import ChosenPlan
from dlnb.pipeline.rng import generators
from dlnb.pipeline.rng.per_chunk import ConstantRandom
from dlnb.pipeline.split.blocks import call_model

_CONDITIONS = "Both ran with dropout off and BatchNorm on its running statistics."


def check(
    engine: Engine, train_state: TrainState, choice: ChosenPlan, batch: Batch, precision: torch.dtype | None
) -> Noted:
    part = batch if choice.behaviour.unchunkable else batch.sample_rows(choice.plain_rows)
    scale = 256.0 if precision is torch.float16 else 1.0
    with generators.using(generators.capture()), torch.enable_grad():
        with without_dropout(*train_state.modules):
            loss = engine.dry_run(part, scale)
            ours = {name: weight.grad.cpu() for name, weight in train_state.weights.items() if weight.grad is not None}
        with without_dropout(*train_state.modules), located("in the plain step of `check`"):
            with ConstantRandom(), in_this_thread():
                plain = plain_loss(train_state, choice, part, precision)
                (plain * scale).backward()
            theirs = {name: weight.grad for name, weight in train_state.weights.items() if weight.grad is not None}
    # A gradient that is zero up to rounding is compared on the scale of the other gradients.
    floor = max(map(norm, theirs.values()), default=0) / 1000
    errors = {name: _difference(ours.get(name), theirs.get(name), floor) for name in theirs | ours}
    worst = max(errors, key=errors.__getitem__)
    types = [precision or train_state.dtype, plain.dtype]
    allowed = 2 * max(tolerance(dtype, torch.cuda.is_initialized()) for dtype in types)
    if allowed < 1e-6 and errors[worst] > allowed and choice.blocks.traced:
        allowed = 1e-5  # Many float64 models compute their norms or their softmax in float32.
    rows = "" if part.rows == batch.rows else f" on {part.rows} of the batch's {batch.rows} rows"
    report = (
        f"the loss is {loss:.6g} here and {plain.item():.6g} in the plain loop{rows}. The worst gradient is that of "
        f"{worst}, off by {errors[worst]:.1e} of its size, where rounding allows {allowed:.0e}. {_CONDITIONS}"
    )
    if not (errors[worst] <= allowed and math.isclose(loss, plain.item(), rel_tol=allowed, abs_tol=allowed / 100)):
        fix = "Use `chunks=1`" if choice.plan.chunks > 1 else "Use `stages=1`"
        # BatchNorm can't be the cause, since the check freezes it.
        cause = "" if choice.behaviour.batch_norm else choice.behaviour.changed_by_chunks
        raise Mismatch(f"The check failed: {report} Nothing was trained. {fix}{cause and f', since {cause}'}.")
    return Noted(f"Check passed: {report}")


def plain_loss(train_state: TrainState, choice: ChosenPlan, batch: Batch, precision: torch.dtype | None) -> Tensor:
    device = next(train_state.model.parameters()).device
    values, target = copied((batch.arguments, batch.target), device)
    with across_devices(train_state.model), autocast(device, precision):
        return choice.objective(call_model(train_state.model, values)["output"], target)


def _difference(ours: Tensor | None, theirs: Tensor | None, floor: float) -> float:
    if ours is None or theirs is None:
        return math.inf
    error = norm(ours.to_dense() - theirs.to_dense().cpu()) / (max(norm(theirs), floor) or 1)
    return error if math.isfinite(error) else math.inf
