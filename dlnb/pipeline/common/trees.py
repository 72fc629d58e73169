"""Finds and replaces the tensors inside nested values, such as those that layers pass to each other."""

import copy
import operator
from collections.abc import Callable, Iterable, MutableMapping
from enum import Enum
from typing import Any

import torch
from torch import Tensor

_ATOMS = frozenset([type(None), bool, int, float, str, bytes, slice, torch.dtype, torch.device])


def map_tensors(function: Callable[[Tensor], Any], value: Any, copy_all: bool = False) -> Any:
    """`value` with `function` applied to each tensor, once even if the tensor appears twice.

    Containers and plain objects, such as dataclasses, are copied if they hold a tensor, or with `copy_all` always.
    """
    return _visit(function, value, {}, copy_all)


def tensors(value: Any) -> list[Tensor]:
    """The distinct tensors in `value`, in the order in which `map_tensors` meets them."""
    if isinstance(value, Tensor):
        return [value]
    if type(value) is dict and len(value) == 1 and isinstance(only := next(iter(value.values())), Tensor):
        return [only]  # A fast path for what most layers pass on, many times a step.
    found: list[Tensor] = []
    _collect((value,), {}, found)
    return found


def detach(tensor: Tensor) -> Tensor:
    """A leaf with the same data, which requires a gradient if `tensor` does."""
    return tensor.detach().requires_grad_(tensor.requires_grad)


def copied(value: Any, device: Any) -> Any:
    """`value` with detached copies of its tensors on `device`, which a trial run may change in place."""
    return map_tensors(lambda tensor: tensor.detach().to(device).clone(), value)


def to_device(value: Any, device: Any) -> Any:
    return map_tensors(lambda tensor: tensor.to(device), value)


def with_tensors(value: Any, replacements: Iterable[Any], copy_all: bool = False) -> Any:
    """The inverse of `tensors`: `value` with its tensors replaced, in order."""
    remaining = iter(replacements)
    return map_tensors(lambda _: next(remaining), value, copy_all)


def _collect(items: Iterable[Any], seen: dict[int, Any], found: list[Tensor]) -> None:
    """Goes through plain containers itself, since function modes call it for every operation."""
    for item in items:
        if (kind := type(item)) in _ATOMS or id(item) in seen:
            continue
        if isinstance(item, Tensor):
            found.append(seen.setdefault(id(item), item))
        elif kind is tuple or kind is list or kind is dict:
            seen[id(item)] = item
            _collect(item.values() if kind is dict else item, seen, found)
        else:
            _visit(lambda tensor: found.append(tensor) or tensor, item, seen, False)  # type: ignore[func-returns-value]


def _visit(function: Callable[[Tensor], Any], value: Any, seen: dict[int, Any], copy_all: bool) -> Any:
    if type(value) in _ATOMS:
        return value
    if id(value) not in seen:
        seen[id(value)] = value  # A cycle ends here.
        seen[id(value)] = function(value) if isinstance(value, Tensor) else _rebuild(function, value, seen, copy_all)
    return seen[id(value)]


def _rebuild(function: Callable[[Tensor], Any], value: Any, seen: dict[int, Any], copy_all: bool) -> Any:
    if type(value) is dict:
        fresh = {key: _visit(function, item, seen, copy_all) for key, item in value.items()}
        return value if not copy_all and all(map(operator.is_, fresh.values(), value.values())) else fresh
    if isinstance(value, (tuple, list)):
        items = [_visit(function, item, seen, copy_all) for item in value]
        if not (copy_all and isinstance(value, list)) and all(map(operator.is_, items, value)):
            return value
        kind: Any = type(value)
        return kind._make(items) if hasattr(value, "_make") else kind(items)
    mapping = isinstance(value, MutableMapping)
    if not mapping and (
        callable(value) or isinstance(value, Enum) or not hasattr(value, "__dict__") or hasattr(value, "__spec__")
    ):
        return value  # Layers, functions, classes and Python modules are not data.
    fields = value if mapping else vars(value)
    changed = {key: new for key, old in fields.items() if (new := _visit(function, old, seen, copy_all)) is not old}
    if not (changed or copy_all):
        return value
    result = copy.copy(value)
    for key, new in changed.items():
        (result if mapping else vars(result))[key] = new
    return result
