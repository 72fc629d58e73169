"""Finds the user's hooks, and delays those on weights, which must see a step's whole gradient and not each chunk's."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from dlnb.pipeline.common.torch_internals import MODULE_HOOKS, module_hooks, weight_hooks


@contextmanager
def suspended(weights: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    """Turns the hooks on `weights` off inside. Yields the weights that have hooks."""
    hooked = [weight for weight in weights if any(weight_hooks(weight))]
    tables = [table for weight in hooked for table in weight_hooks(weight)]
    saved = [dict(table) for table in tables]
    try:
        for table in tables:
            table.clear()
        yield hooked
    finally:
        for table, hooks in zip(tables, saved, strict=True):
            table.update(hooks)


@contextmanager
def deferred(weights: Iterable[Tensor], then: Callable[[Tensor], None] | None = None) -> Iterator[None]:
    """Turns the hooks on `weights` off inside, and calls them at the end with the accumulated gradients.

    `then(weight)` follows each of those calls.
    """
    with suspended(weights) as hooked:
        yield
    for weight in reversed(hooked):
        if weight.grad is not None:
            gradient, weight.grad = weight.grad, None
            weight.backward(gradient)
            if then:
                then(weight)


def has_hooks(module: nn.Module) -> bool:
    return bool(MODULE_HOOKS.problem) or any(module_hooks(module))


def runs_only_torch_code(module: nn.Module) -> bool:
    """Whether `module` consists of torch's own layers, with no hooks."""
    return all(type(part).__module__.startswith("torch.nn.") and not has_hooks(part) for part in module.modules())
