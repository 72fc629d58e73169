"""Reads autograd graphs: their nodes and the memory that they hold. Also splits a backward pass in two."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge

from dlnb.pipeline.common.torch_internals import NODE_INPUTS, SAVED_TENSORS, inputs_of, number_of, saved_by
from dlnb.pipeline.common.trees import tensors

Gradients = Sequence[Tensor | None]


def nodes(starts: Iterable[Any], stops: Iterable[Any] = ()) -> list[Any]:
    """Every node reachable from `starts`, short of `stops`. A node comes after those that it passes gradients to."""
    order, seen = [], set(stops)
    waiting = [(node, False) for node in starts]
    while waiting:
        node, finished = waiting.pop()
        if finished:
            order.append(node)
        elif node is not None and node not in seen:
            seen.add(node)
            waiting += [(node, True), *((child, False) for child in _children(node))]
    return order


def made_elsewhere(outputs: Any, inputs: Any, numbers: range) -> bool:
    """Whether `outputs` depend on a graph beside `inputs`. `numbers` are those of the nodes made between the two."""
    found = nodes(*([tensor.grad_fn for tensor in tensors(value)] for value in (outputs, inputs)))
    return any(number_of(node) not in numbers for node in found if not hasattr(node, "variable"))


def is_custom(node: Any) -> bool:
    """Whether `node` is a torch.autograd.Function written in Python."""
    return isinstance(node, BackwardCFunction)


def saved(roots: Iterable[Tensor], inputs: Iterable[Tensor] = ()) -> Iterator[Tensor]:
    """The tensors that the graph between `inputs` and `roots` keeps for the backward pass."""
    starts, stops = ([tensor.grad_fn for tensor in each] for each in (roots, inputs))
    for node in () if SAVED_TENSORS.problem else nodes(starts, stops):
        yield from saved_by(node)


def storage(tensor: Tensor) -> int:
    """A key that is equal for tensors that share memory."""
    return id(tensor.untyped_storage() if tensor.layout is torch.strided else tensor)


def size(found: Iterable[Tensor], without: Iterable[Tensor] = ()) -> int:
    """The bytes of `found`, less memory shared with `without`. A view counts only its own elements."""
    excluded = set(map(storage, without))
    views: dict[int, dict[object, int]] = defaultdict(dict)
    whole: dict[int, int] = {}
    for tensor in found:
        if tensor.layout is torch.strided and (key := storage(tensor)) not in excluded:
            views[key][tensor.storage_offset(), tensor.numel()] = tensor.numel() * tensor.element_size()
            whole[key] = tensor.untyped_storage().nbytes()
    return sum(min(whole[key], sum(parts.values())) for key, parts in views.items())


def backward_inputs(
    roots: list[Tensor], gradients: list[Tensor], inputs: list[Tensor]
) -> tuple[Gradients, Callable[[], None]] | None:
    """Computes the gradients of `inputs` only, and returns them with a function that adds the weights' gradients.

    A *fork* is a node that passes gradients both towards the inputs and towards weights. The gradients that reach
    each fork are kept, and the function runs the fork again. Returns None if the split could change the result.
    """
    wanted = {id(tensor) for tensor in inputs}
    towards_inputs: set[Any] = set()
    forks = []
    for node in nodes(root.grad_fn for root in roots):
        children = list(_children(node))
        if id(getattr(node, "variable", None)) in wanted or not towards_inputs.isdisjoint(children):
            towards_inputs.add(node)
            if weight_nodes := [child for child in children if child not in towards_inputs]:
                forks.append((node, nodes(weight_nodes)))
    # A weight behind two forks would get the first one's gradient twice. A custom function may do anything.
    behind_forks = [node for _, weight_nodes in forks for node in weight_nodes]
    if (
        NODE_INPUTS.problem
        or len(set(behind_forks)) < len(behind_forks)
        or any(is_custom(fork) for fork, _ in forks)
        or any("Checkpoint" in node.name() for node in towards_inputs)
        or any(root.grad_fn not in towards_inputs for root in roots)
    ):
        return None
    edges = [[GradientEdge(fork, slot) for slot in range(inputs_of(fork))] for fork, _ in forks]
    targets: list[Any] = [*inputs, *(edge for group in edges for edge in group)]
    found = torch.autograd.grad(roots, targets, gradients, retain_graph=True, allow_unused=True)
    arrived = iter(found[len(inputs) :])

    def weights() -> None:
        for group, (_, weight_nodes) in zip(edges, forks, strict=True):
            pairs: list[Any] = [(edge, gradient) for edge in group if (gradient := next(arrived)) is not None]
            leaves = [node.variable for node in weight_nodes if hasattr(node, "variable")]
            if pairs and leaves:
                torch.autograd.backward([edge for edge, _ in pairs], [g for _, g in pairs], inputs=leaves)

    return found[: len(inputs)], weights


def _children(node: Any) -> Iterator[Any]:
    return (child for child, _ in node.next_functions if child is not None)


def in_this_thread() -> AbstractContextManager[None]:
    """Inside, backward passes run in the calling thread, where its random generators are, and not in a GPU's thread."""
    return torch.autograd.set_multithreading_enabled(False)


def uneven_gradient(like: Tensor) -> Tensor:
    """A gradient to start a trial's backward pass with. It is uneven, since the sum of a softmax has no gradient."""
    pattern = (1 + torch.arange(1009, device="cpu").sin()).to(like.dtype).to(like.device)
    return pattern.repeat(like.numel() // 1009 + 1)[: like.numel()].view(like.shape)
