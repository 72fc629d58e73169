"""Checks that a trace computes what the model does. Tracing drops some things silently, so this watches the model."""

import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dlnb.core.home import PACKAGE
from dlnb.pipeline.common import autograd_graphs
from dlnb.pipeline.common.compare_tensors import close
from dlnb.pipeline.common.torch_internals import MODULE_HOOKS, RANDOM_OPS, TRACING, has_global_hooks
from dlnb.pipeline.common.trees import tensors
from dlnb.pipeline.model import attributes
from dlnb.pipeline.model.batchnorm import batch_norms
from dlnb.pipeline.model.buffers import Buffers
from dlnb.pipeline.model.hooks import has_hooks
from dlnb.pipeline.model.sandbox import WriteGuard
from dlnb.pipeline.rng import generators
from dlnb.pipeline.rng.per_chunk import PrivateGenerators
from dlnb.pipeline.split.export.trace import Untraceable

_LIBRARY_PATHS = (*torch.__path__, str(PACKAGE))


def check_hooks(model: nn.Module) -> None:
    if problem := TRACING.problem or MODULE_HOOKS.problem or RANDOM_OPS.problem:
        raise Untraceable(problem)
    if has_global_hooks():
        raise Untraceable("there are global module hooks, which a split would skip")
    settings = (item for module in model.modules() for item in vars(module).items())
    if any(on is True and name.endswith("_checkpointing") for name, on in settings):
        raise Untraceable('its gradient checkpointing is on; turn that off, and give `recompute="always"`')
    for name, module in model.named_modules():
        if has_hooks(module):
            raise Untraceable(f"{name or 'the model'} has hooks, which a split would skip")


def watch(model: nn.Module, forward: Callable[[], Any], write_guard: WriteGuard) -> dict[str, Any]:
    """Run the real forward and backward, refuse what a trace would freeze or drop, and return the results."""
    state, hooks = attributes.fingerprint(model), _HookDetector()

    def watched() -> Any:
        before, writes = generators.fingerprint(), write_guard.writes
        with write_guard, hooks:
            output = forward()
        write_guard.restore()
        if generators.fingerprint() != before:
            raise Untraceable("the model draws from Python's or NumPy's generator, or sets torch's, which would freeze")
        if name := attributes.first_change(state, attributes.fingerprint(model)):
            raise Untraceable(f"{name} changes as the model runs, and would freeze")
        if write_guard.writes != writes:
            raise Untraceable("the model changes its own weights or tensor attributes as it runs")
        if hooks.where:
            raise Untraceable(f"a tensor gets a hook in {hooks.where}, which a split would skip")
        for node in autograd_graphs.nodes(tensor.grad_fn for tensor in tensors(output)):
            if autograd_graphs.is_custom(node):
                name = node.name().removesuffix("Backward")
                raise Untraceable(f"the model uses {name}, whose own backward a split would skip")
        return output

    return results(model, watched)


def results(model: nn.Module, forward: Callable[[], Any]) -> dict[str, Any]:
    """The output, the buffers, and a digest of each weight's gradient. Two sets of whole gradients might not fit."""
    norms = set(batch_norms(model))
    before = Buffers(model.modules())
    try:
        with PrivateGenerators(0):
            output = tensors(forward())
        found: dict[str, Any] = {"output": [tensor.detach() for tensor in output]}
        for path, module in model.named_modules():
            for name, buffer in () if module in norms else module.named_buffers(path, recurse=False):
                found[name] = buffer.clone()
        roots = [tensor for tensor in output if tensor.requires_grad]
        if roots:
            torch.autograd.backward(roots, [autograd_graphs.uneven_gradient(root) for root in roots])
        digests = {name: _digest(weight.grad) for name, weight in model.named_parameters() if weight.grad is not None}
        # A gradient that is zero up to rounding is compared on the scale of the other gradients.
        floor = max((digest[0] for digest in digests.values()), default=0) / 100
        found |= {f"gradient of {name}": torch.tensor([*digest, floor]) for name, digest in digests.items()}
    finally:
        before.restore()
        model.zero_grad()
    return found


def compare(real: dict[str, Any], traced: dict[str, Any], dtype: torch.dtype) -> None:
    for name in real | traced:
        if name not in real or name not in traced or not close(real[name], traced[name], dtype, slack=10):
            raise Untraceable(f"the split model's {name} differs from the model's own")


def explain(error: Exception) -> str:
    """Why export failed, in a line, with the place in the user's code."""
    if isinstance(error, Untraceable):
        return str(error)
    frames = [
        frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(_LIBRARY_PATHS)
    ]
    frames = [frame for frame in frames if Path(frame.filename).name != "contextlib.py"]
    where = f" at `{frames[-1].line}` in {frames[-1].name}" if frames and frames[-1].line else ""
    if any("is_causal" in frame.name for frame in traceback.extract_tb(error.__traceback__)):
        return f"torch looks into the mask{where}, which passing is_causal or tgt_is_causal would spare"
    if "DataDependent" in type(error).__name__:
        return f"what the model does depends on the values in a tensor{where}"
    reason = str(error).strip().partition("\n")[0]
    return f"torch.export fails{where} ({type(error).__name__}: {reason:.160})"


class _HookDetector(TorchFunctionMode):
    where = ""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in ("register_hook", "retain_grad"):
            frames = [frame for frame in traceback.extract_stack() if not frame.filename.startswith(_LIBRARY_PATHS)]
            self.where = f"`{frames[-1].line}`"
        return func(*args, **(kwargs or {}))


def _digest(gradient: Tensor) -> list[float]:
    dense = gradient.to_dense().flatten()
    dense = (torch.view_as_real(dense).flatten() if dense.is_complex() else dense).nan_to_num(0, 0, 0)
    wide = torch.promote_types(dense.dtype, torch.float32)
    return [float(part.norm(dtype=wide)) for part in (dense, dense[::2], dense.clamp(min=0))]
