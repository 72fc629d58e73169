"""Keeps the gradient of what the user's code computes from weights, such as a penalty, if the weights move afterwards.

A move to another device gives a weight a new node in which its gradient accumulates. A graph that was built before
the move still ends in the old node.
"""

from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks

from dlnb.core.errors import BadValue
from dlnb.pipeline.common.autograd_graphs import nodes
from dlnb.pipeline.common.torch_internals import BLOCK_CALLS
from dlnb.pipeline.common.trees import tensors
from dlnb.pipeline.own_loop.placement.movers import CellMover

_KEY = "dlnb"  # In the metadata of a weight's node: a list that holds the weight.


class WeightGraphs(CellMover):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        found = tensors((args, kwargs)) if torch.is_grad_enabled() else ()
        weights = [each for each in found if isinstance(each, nn.Parameter) and each.requires_grad]
        if not weights or getattr(func, "__name__", "") in ("backward", "grad") or BLOCK_CALLS.in_transform():
            return super().__torch_function__(func, types, args, kwargs)
        # A detached weight stays on its device, where the operation's backward pass needs it.
        has_hooks = BLOCK_CALLS.saved_tensor_hooks(True)
        with nullcontext() if has_hooks else saved_tensors_hooks(Tensor.detach, lambda saved: saved):
            result = super().__torch_function__(func, types, args, kwargs)
        for weight in weights if any(each.grad_fn for each in tensors(result)) else ():
            if _KEY not in (node := _node(weight)).metadata:
                node.metadata[_KEY] = mark = list[Tensor]([weight])
                node.register_prehook(partial(_pass_on, mark))
        return result


def refuse_if_moved(outputs: Any) -> None:
    """For a backward pass toward given inputs, which would leave out the old nodes without a word."""
    for node in nodes(each.grad_fn for each in tensors(outputs)):
        if hasattr(node, "variable") and _KEY in node.metadata and _has_moved(node.metadata[_KEY]):
            raise BadValue(
                "This value was computed from a weight before the model's call moved that weight to another device. "
                "Compute it after the call, or use loss.backward() without `inputs`."
            )


def _pass_on(mark: list[Tensor], gradients: tuple[Tensor | None, ...]) -> tuple[None] | None:
    if gradients[0] is None or not _has_moved(mark):
        return None
    torch.autograd.backward(mark[0], gradients[0].to(mark[0].device), create_graph=torch.is_grad_enabled())
    return (None,)


def _has_moved(mark: list[Tensor]) -> bool:
    return mark[0].requires_grad and _node(mark[0]).metadata.get(_KEY) is not mark


def _node(weight: Tensor) -> Any:
    return get_gradient_edge(weight).node
