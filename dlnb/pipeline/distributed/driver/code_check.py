"""Checks that the ranks compute the same loss as the kernel. This finds differences that `module_state` can't see."""

import math
from collections.abc import Callable
from contextlib import nullcontext

import torch

from dlnb.core.errors import Mismatch
from dlnb.core.events import Noted
from dlnb.pipeline.common.compare_tensors import tolerance
from dlnb.pipeline.data.batch import Batch
from dlnb.pipeline.engines import gradient_check
from dlnb.pipeline.model.deterministic import without_dropout
from dlnb.pipeline.model.sandbox import sandboxed
from dlnb.pipeline.optim.train_state import TrainState
from dlnb.pipeline.planning.planner import ChosenPlan
from dlnb.pipeline.rng import generators
from dlnb.pipeline.rng.per_chunk import ConstantRandom, RngMode

_ROWS = 4


def confirm(
    on_ranks: Callable[[Batch], float],
    train_state: TrainState,
    choice: ChosenPlan,
    batch: Batch,
    precision: torch.dtype | None,
) -> list[Noted]:
    """Compares the loss on a few rows. Where rounding might explain a difference, it only warns."""
    if RngMode.EXCLUSIVE in choice.behaviour.rng_modes:  # A layer uses an RNG that can't be made constant.
        return []
    behaviour, on_cpu = choice.behaviour, set(choice.plan.devices) == {"cpu"}
    if not behaviour.unchunkable:
        batch = batch.chunks(choice.plan.chunks, behaviour.min_rows)[0].sample_rows(_ROWS)

    def here() -> float:
        with sandboxed(*train_state.modules), torch.no_grad(), ConstantRandom():
            return float(gradient_check.plain_loss(train_state, choice, batch, precision))

    # A GPU's fused dropout can't be made constant, so it is turned off there, at the cost of another trace.
    with generators.using(generators.capture()), nullcontext() if on_cpu else without_dropout(*train_state.modules):
        try:
            ours = here()
        except Exception:  # The loss may need the whole batch, or this machine may lack the memory.
            return []
        with sandboxed(*train_state.modules):
            theirs = on_ranks(batch)
        allowed = 10 * max(1e-6, tolerance(precision or train_state.dtype, not on_cpu))
        if not math.isfinite(ours) or math.isclose(ours, theirs, rel_tol=allowed, abs_tol=1e-6) or ours != here():
            return []
    text = (
        f"The ranks compute another loss than this kernel: {theirs:.6g} against {ours:.6g}, on the same rows. They "
        "import modules afresh, and get your changes to your own modules. So look for code that reads a file or an "
        "environment variable, and for state inside an installed package."
    )
    if on_cpu and not precision:
        raise Mismatch(f'{text} Or use `engine="threads"`.')
    return [Noted(text, warning=True)]
