"""The user's hooks on weights, which must see a step's whole gradient once, and not each chunk's."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import Tensor, nn


@contextmanager
def suspended(weights: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    """Yields the weights that have hooks."""
    hooked = [weight for weight in weights if weight._backward_hooks or weight._post_accumulate_grad_hooks]
    tables = [table for w in hooked for table in (w._backward_hooks, w._post_accumulate_grad_hooks) if table]
    saved = [dict(table) for table in tables]
    try:
        for table in tables:
            table.clear()
        yield hooked
    finally:
        for table, hooks in zip(tables, saved, strict=True):
            table.update(hooks)


@contextmanager
def deferred(weights: Iterable[Tensor]) -> Iterator[None]:
    with suspended(weights) as hooked:
        yield
    for weight in reversed(hooked):
        if weight.grad is not None:
            gradient, weight.grad = weight.grad, None
            weight.backward(gradient)


def has_hooks(module: nn.Module) -> bool:
    return any((module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks))
