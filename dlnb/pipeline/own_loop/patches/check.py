"""Implements `check` under the user's own loop: compares the gradients of the first call with plain autograd's."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.utils.checkpoint import checkpoint

from dlnb.core.errors import Mismatch
from dlnb.core.patches import Patches
from dlnb.pipeline.common import pages
from dlnb.pipeline.common.autograd_graphs import uneven_gradient
from dlnb.pipeline.common.compare_tensors import negated, norm
from dlnb.pipeline.common.cross_device import across_devices
from dlnb.pipeline.common.torch_internals import BLOCK_CALLS, intercept
from dlnb.pipeline.common.trees import detach, map_tensors, tensors
from dlnb.pipeline.engines.gradient_check import worst_gradient
from dlnb.pipeline.model.deterministic import without_dropout
from dlnb.pipeline.own_loop.patches.calls import Calls
from dlnb.pipeline.rng import per_thread


def check(calls: Calls, module: nn.Module, arguments: Any) -> str:
    """Calls `module` twice more, and undoes what that changes. Returns a report, or "" if no weight gets a gradient."""
    arrangement, weights = calls.arrangement, dict(module.named_parameters())
    kind = arrangement.devices[0].type
    types = [torch.get_autocast_dtype(kind)] if torch.is_autocast_enabled(kind) else []

    def note_type(*_: Any) -> None:  # A trainer may turn autocast on inside the model's forward.
        types.extend([torch.get_autocast_dtype(kind)] * torch.is_autocast_enabled(kind))

    def gradients(device: torch.device | None = None) -> float:
        args, kwargs = map_tensors(lambda each: detach(each).to(device).clone(), arguments, copy_all=True)
        if (loss := _loss(module(*args, **kwargs))) is None:
            return math.nan
        with torch.autocast(kind, enabled=False):
            # From an edge, so that a function mode stays on for the layers that the model's checkpointing runs again.
            start = get_gradient_edge(loss) if calls.blocks.here.passes else loss
            torch.autograd.backward([start], [torch.ones_like(loss)])  # type: ignore[arg-type]
        return loss.item()

    def norms() -> dict[str, float]:
        return {name: norm(weight.grad) for name, weight in weights.items() if weight.grad is not None}

    with per_thread.apart(), without_dropout(module):
        loss = gradients()
        ours = {name: weight.grad for name, weight in weights.items() if weight.grad is not None}
        sizes = norms()
    if not sizes:
        return ""
    with per_thread.apart(), without_dropout(module), Patches() as patches:
        for name in sizes:
            weights[name].grad = negated(ours.pop(name).to_dense())
        patches.enter_context(calls.blocks.passing())
        for block in arrangement.block_of:
            intercept(patches, block, partial(_plain_block, calls, block, note_type))
        offloaded_from = arrangement.devices[0] if arrangement.offload else None
        with across_devices(module, offloaded_from):
            plain = gradients(offloaded_from)
        left = norms()
    types += [weights[name].dtype for name in sizes]
    worst, error, allowed = worst_gradient(sizes, left, types, only_torch_code=False)
    report = (
        f"the first call gives {loss:.6g} here and {plain:.6g} in plain PyTorch. The worst gradient is that of "
        f"{worst}, off by {error:.1e} of its size, where rounding allows {allowed:.0e}. Both ran with dropout off."
    )
    if not (error <= allowed and math.isclose(loss, plain, rel_tol=allowed, abs_tol=allowed / 100)):
        raise Mismatch(f'The check failed: {report} Nothing was trained. Use `stages=1` and `recompute="never"`.')
    return f"Check passed: {report}"


def _loss(output: Any) -> Tensor | None:
    """The model's own loss, or else a weighted mean of its first output. The user's loss is out of reach."""
    own = output.get("loss") if isinstance(output, Mapping) else None
    found = next((each for each in tensors((own, output)) if each.requires_grad), None)
    if found is None or found.numel() == 1:
        return found
    return (found.float() * uneven_gradient(found)).mean()


def _plain_block(calls: Calls, block: nn.Module, note: Any, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Where memory is short, torch's own checkpointing stands in for dlnb's recomputation."""
    arrangement = calls.arrangement
    note()

    def run() -> Any:
        own_args, own_kwargs = map_tensors(lambda each: each, (args, kwargs), copy_all=True)
        try:
            return call(*own_args, **own_kwargs)
        finally:
            for weight in block.parameters():
                pages.release(weight)

    is_short = arrangement.offload or calls.blocks.evictor.has_recomputed
    if not is_short or BLOCK_CALLS.saved_tensor_hooks(True) or not torch.is_grad_enabled():
        return call(*args, **kwargs)
    return checkpoint(run, use_reentrant=False)
