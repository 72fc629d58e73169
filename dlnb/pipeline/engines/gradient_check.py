"""Implements `check`: compares the loss and the gradients of one pipeline step with those of the plain loop."""

import math
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from dlnb.core.errors import Mismatch
from dlnb.core.events import Noted
from dlnb.core.patches import Patches
from dlnb.machine.memory import is_out_of_memory
from dlnb.pipeline.common import pages
from dlnb.pipeline.common.autograd_graphs import in_this_thread
from dlnb.pipeline.common.compare_tensors import negated, norm, tolerance
from dlnb.pipeline.common.cross_device import across_devices
from dlnb.pipeline.common.devices import autocast
from dlnb.pipeline.common.digests import quick_digest
from dlnb.pipeline.common.error_notes import located
from dlnb.pipeline.common.torch_internals import BLOCK_CALLS, intercept
from dlnb.pipeline.common.trees import copied, map_tensors, tensors
from dlnb.pipeline.data.batch import Batch
from dlnb.pipeline.engines.base import Engine
from dlnb.pipeline.model.deterministic import without_dropout
from dlnb.pipeline.optim.train_state import TrainState
from dlnb.pipeline.planning.planner import ChosenPlan
from dlnb.pipeline.rng import per_thread
from dlnb.pipeline.rng.per_chunk import ConstantRandom
from dlnb.pipeline.split.blocks import call_model

_CONDITIONS = "Both ran with dropout off and BatchNorm on its running statistics."


def digests(train_state: TrainState) -> dict[str, str]:
    """A digest of each of the model's tensors. Taken before planning, they show if a trial has changed one."""
    state = train_state.model.state_dict()
    return {name: quick_digest({0: value}) for name, value in state.items() if isinstance(value, Tensor)}


def check(
    engine: Engine, train_state: TrainState, choice: ChosenPlan, batch: Batch, untouched: dict[str, str]
) -> Noted:
    """`untouched` has the `digests` of the model as the user gave it."""
    precision = choice.planner.fixed.precision
    *smaller, (part, is_short) = _samples(choice, batch)
    while True:
        try:
            loss, plain, sizes, left = _both_steps(engine, train_state, choice, part)
            break
        except Exception as failure:  # The plain step has all logits at once, and the plan may have no room for them.
            if not (smaller and is_out_of_memory(failure)):
                raise
            traceback.clear_frames(failure.__traceback__)
        train_state.drop_gradients()
        part, is_short = smaller.pop()
    recomputes = choice.plain_rows < part.rows
    if changed := [name for name, digest in digests(train_state).items() if untouched.get(name, digest) != digest]:
        raise Mismatch(
            f"The check failed: running the model has changed {changed[0]}, and dlnb could not undo that. "
            "Nothing was trained. Load the model again, and leave `stages`, `chunks` and `check` out."
        )
    types = [precision or train_state.dtype, plain.dtype]
    worst, error, allowed = worst_gradient(sizes, left, types, choice.behaviour.only_torch_code)
    rows = "" if part.rows == batch.rows else f" on {part.rows} of the batch's {batch.rows} rows"
    rows += ", with shorter sequences" * is_short
    report = (
        f"the loss is {loss:.6g} here and {plain.item():.6g} in the plain loop{rows}. The worst gradient is that of "
        f"{worst}, off by {error:.1e} of its size, where rounding allows {allowed:.0e}. {_CONDITIONS}"
        + " To fit in memory, the plain loop used torch's gradient checkpointing."
        * recomputes
    )
    if not (error <= allowed and math.isclose(loss, plain.item(), rel_tol=allowed, abs_tol=allowed / 100)):
        fix = "Use `chunks=1`" if choice.plan.chunks > 1 else 'Use `stages=1` and `recompute="never"`'
        # BatchNorm can't be the cause, since the check freezes it.
        cause = "" if choice.behaviour.batch_norm else choice.behaviour.changed_by_chunks
        raise Mismatch(f"The check failed: {report} Nothing was trained. {fix}{cause and f', since {cause}'}.")
    return Noted(f"Check passed: {report}")


def _samples(choice: ChosenPlan, batch: Batch) -> list[tuple[Batch, bool]]:
    """The parts of `batch` to try, the largest last. Each says whether its sequences are shortened."""
    least = min(batch.rows, choice.behaviour.min_rows * min(2, choice.plan.chunks))
    counts = [] if choice.behaviour.unchunkable else sorted({least, max(least, choice.plain_rows)})
    parts = list(map(batch.sample_rows, counts)) or [batch]
    short = [(each, True) for each in choice.objective.shortened(parts[:1])]
    return short if short and choice.plain_rows < parts[-1].rows else [*short, *((each, False) for each in parts)]


def _both_steps(
    engine: Engine, train_state: TrainState, choice: ChosenPlan, part: Batch
) -> tuple[float, Tensor, dict[str, float], dict[str, float]]:
    """The plan's loss, the plain loop's, the norms of the plan's gradients, and the norms of their differences."""
    precision, weights = choice.planner.fixed.precision, train_state.weights
    recomputes, scale = choice.plain_rows < part.rows, 256.0 if precision is torch.float16 else 1.0
    with per_thread.apart(), torch.enable_grad(), choice.planner.budget.counting(watch=True):
        with without_dropout(*train_state.modules):
            loss = engine.dry_run(part, scale)
            ours = {name: weight.grad for name, weight in weights.items() if weight.grad is not None}
        sizes = {name: norm(gradient) for name, gradient in ours.items()}
        with without_dropout(*train_state.modules), located("in the plain step of `check`"):
            for name in sizes:
                weights[name].grad = negated(ours.pop(name).to_dense())
            with ConstantRandom(), in_this_thread(), _checkpointing(choice) if recomputes else nullcontext():
                plain = plain_loss(train_state, choice, part, precision)
                (plain * scale).backward()
            left = {name: norm(weight.grad) for name, weight in weights.items() if weight.grad is not None}
    return loss, plain, sizes, left


def worst_gradient(
    sizes: dict[str, float], differences: dict[str, float], types: list[torch.dtype], only_torch_code: bool
) -> tuple[str, float, float]:
    """Its name, its relative error, and the error that rounding in `types` allows. The dicts hold norms."""
    # A gradient that is zero up to rounding is compared on the scale of the other gradients.
    floor = max(sizes.values(), default=0) / 1000
    errors = {name: error / (max(sizes.get(name, 0), floor) or 1) for name, error in differences.items()}
    errors = {name: error if math.isfinite(error) else math.inf for name, error in errors.items()}
    worst = max(errors, key=errors.__getitem__)
    allowed = 2 * max(tolerance(dtype, torch.cuda.is_initialized()) for dtype in types)
    if errors[worst] > allowed and not only_torch_code:
        # Many float64 models compute their norms or their softmax in float32. And in float32, a sum over a vocabulary
        # is off by 1e-4 for some numbers of rows, which a deep model's norms make ten times larger.
        allowed = 1e-5 if allowed < 1e-6 else max(allowed, 2e-3)
    return worst, errors[worst], allowed


def plain_loss(train_state: TrainState, choice: ChosenPlan, batch: Batch, precision: torch.dtype | None) -> Tensor:
    device = _offloaded_from(choice) or next(train_state.model.parameters()).device
    values, target = copied((batch.arguments, batch.target), device)
    with across_devices(train_state.model, _offloaded_from(choice)), autocast(device, precision):
        return choice.objective(call_model(train_state.model, values)["output"], target)


def _offloaded_from(choice: ChosenPlan) -> torch.device | None:
    return torch.device(choice.plan.devices[0]) if choice.plan.offload else None


@contextmanager
def _checkpointing(choice: ChosenPlan) -> Iterator[None]:
    """torch's own checkpointing of the blocks, so that the plain step owes nothing to dlnb's recomputation."""
    blocks = choice.chunk_check.trials.blocks

    def release(weight: Tensor) -> None:
        for tensor in tensors((weight, weight.grad)):
            pages.release(tensor)
        choice.planner.budget.make_room(3 * weight.nbytes)

    def checkpointed(module: nn.Module, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        def run() -> Any:
            try:
                with ConstantRandom(), across_devices(blocks.model, _offloaded_from(choice)):
                    return call(*map_tensors(torch.clone, args) if blocks.chained else args, **kwargs)
            finally:
                for weight in module.parameters() if choice.plan.offload else ():
                    release(weight)

        return call(*args, **kwargs) if BLOCK_CALLS.saved_tensor_hooks(True) else checkpoint(run, use_reentrant=False)

    with Patches() as patches:
        for weight in choice.planner.streaming.tiers.weights:
            if weight.requires_grad:
                patches.enter_context(weight.register_post_accumulate_grad_hook(release))
        for module in {block.module for block in blocks.items if block.index not in choice.needs.kept} - {blocks.model}:
            intercept(patches, module, partial(checkpointed, module))
        yield
