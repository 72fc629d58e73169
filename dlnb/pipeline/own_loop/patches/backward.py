"""Takes control of the user's backward passes."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from dlnb.core.patches import Patches
from dlnb.pipeline.common.autograd_graphs import in_this_thread
from dlnb.pipeline.common.torch_internals import weight_hooks
from dlnb.pipeline.own_loop.passes.blocks import Call, unrepeatable
from dlnb.pipeline.own_loop.patches.calls import Calls
from dlnb.pipeline.own_loop.placement.weight_graphs import refuse_if_moved
from dlnb.pipeline.runtime.recompute import Unrepeatable


class Backward:
    def __init__(self, calls: Calls, on_loss: Callable[[Any], None]) -> None:
        self._calls, self._blocks, self._arrangement, self._on_loss = calls, calls.blocks, calls.arrangement, on_loss

    def install(self, patches: Patches) -> None:
        plain_backward, plain_grad = torch.autograd.backward, torch.autograd.grad

        def backward(
            tensors: Any, grad_tensors: Any = None, retain_graph: Any = None, create_graph: bool = False, **others: Any
        ) -> None:
            __tracebackhide__ = True
            run: Any = partial(plain_backward, retain_graph=retain_graph, create_graph=create_graph, **others)
            if not self._is_users():
                with in_this_thread():
                    run(tensors, grad_tensors)
                return
            if others.get("inputs") and self._arrangement.placement.moved:
                refuse_if_moved(tensors)
            self._on_loss(tensors)
            self._calls.retains_graph = bool(retain_graph or create_graph)
            is_plain = not (create_graph or others.get("inputs"))
            self._calls.overlap.run(partial(self._run, run, tensors, grad_tensors, is_plain), tensors)
            self._blocks.turns.next_chunk()

        def grad(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if not self._is_users():
                with in_this_thread():
                    return plain_grad(*args, **kwargs)
            self._calls.overlap.finish()
            if self._arrangement.placement.moved:
                refuse_if_moved((args[:1], kwargs.get("outputs")))
            self._calls.retains_graph = True
            with self._running(Call(None, None, is_backward=True), collects=False):
                return plain_grad(*args, **kwargs)

        patches.wrap(torch.autograd, "backward", backward)
        patches.wrap(torch.autograd, "grad", grad)

    def _is_users(self) -> bool:
        """Not for a pass inside the model's own code, or inside another backward pass."""
        here = self._blocks.here
        return bool(self._arrangement.devices) and not (here.call or here.passes) and self._calls.is_users_thread

    def _run(self, run: Callable[[Any, Any], None], roots: Any, gradients: Any, is_plain: bool) -> None:
        __tracebackhide__ = True
        mover = self._blocks.mover([])
        if isinstance(roots, list | tuple) and len(roots) == 1 and isinstance(gradients, list | tuple | None):
            (roots,), (gradients,) = roots, gradients or [None]
        if (
            mover
            and isinstance(roots, Tensor)
            and roots.requires_grad
            and (gradients is not None or roots.numel() == 1)
        ):
            # Given tensors and not edges, `backward` would be a function of the mover's mode, and so run without it.
            gradients = torch.ones_like(roots) if gradients is None else gradients
            roots, gradients = [get_gradient_edge(roots)], [gradients] if isinstance(gradients, Tensor) else gradients
        with self._running(Call(None, mover, is_backward=True), is_plain):
            run(roots, gradients)

    @contextmanager
    def _running(self, state: Call, collects: bool) -> Iterator[None]:
        __tracebackhide__ = True
        arrangement, turns = self._arrangement, self._blocks.turns
        # The user's hook on a weight has to find the whole gradient in `.grad`.
        collects = collects and not any(any(weight_hooks(weight)) for weight in arrangement.tiers.weights)
        try:
            with ExitStack() as stack:
                if arrangement.offload:
                    stack.enter_context(arrangement.stream.running(collects))
                stack.enter_context(turns.doing("backward"))
                stack.callback(turns.leave)
                turns.enter(turns.last)
                stack.enter_context(in_this_thread())
                stack.enter_context(self._blocks.inside(state))
                yield
        except Unrepeatable as error:
            raise unrepeatable(error.reason) from error.__cause__
        self._blocks.compare_runs()
