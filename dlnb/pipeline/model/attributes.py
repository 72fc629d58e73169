"""Reads the state that a model keeps outside its weights and buffers, to compare it or to put it back."""

import inspect
import operator
import pickle
from collections import OrderedDict, deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from types import FunctionType
from typing import Any, TypeVar

import numpy as np
from torch import Tensor, nn

from dlnb.pipeline.common.torch_internals import MODULE_CALL, module_hooks
from dlnb.pipeline.model import outside_state
from dlnb.pipeline.rng.generators import GENERATORS, get_state, set_state

_MODULE_INTERNALS = frozenset([*vars(nn.Module()), MODULE_CALL]) - {"training"}
_ATOMS = frozenset([type(None), bool, int, str, bytes])
_CONTAINERS = frozenset([list, dict, OrderedDict, set, deque])
_MOST_ITEMS = 32
Key = TypeVar("Key")


def plain(module: nn.Module) -> Iterator[tuple[str, Any]]:
    return ((name, value) for name, value in vars(module).items() if name not in _MODULE_INTERNALS)


def counters(model: nn.Module) -> dict[tuple[int, str], float]:
    """The plain numbers that the layers keep, by the id of what holds each and by a name for the user."""
    own = {(id(m), f"its attribute {name}"): value for m in model.modules() for name, value in plain(m)}
    outside = {
        (id(slot.holder), slot.key if isinstance(slot.key, str) else f"item {slot.key!r} of a list or dict"): slot.value
        for slot in outside_state.numbers(model.modules())
    }
    return {key: value for key, value in own.items() if type(value) in (int, float)} | outside


class Snapshot:
    """The attributes of `modules`. With `contents`, also what their lists and dicts hold, and their generators' states.

    That includes their hooks. A model may add some at its first call, and set a flag so as not to add them again.
    It also includes the numbers that they keep elsewhere, such as a global counter, and all that is in `outside`.
    """

    def __init__(
        self, modules: Iterable[nn.Module], contents: bool = True, outside: Sequence[outside_state.Slot] = ()
    ) -> None:
        self._attributes = {module: dict(vars(module)) for module in modules}
        self._outside = outside or (outside_state.numbers(self._attributes) if contents else [])
        values = [value for each in self._attributes.values() for value in each.values()] if contents else []
        values += [slot.value for slot in outside]
        self._contents = [(value, value.copy() if value else ()) for value in values if type(value) in _CONTAINERS]
        self._states = [(value, get_state(value)) for value in values if type(value) in GENERATORS]

    def changed_modules(self) -> list[nn.Module]:
        return [module for module, saved in self._attributes.items() if not _same_items(vars(module), saved)]

    def changed_containers(self) -> list[Any]:
        return [container for container, saved in self._contents if not _same_items(container, saved)]

    def has_drawn(self) -> bool:
        return any(_digest(get_state(generator)) != _digest(state) for generator, state in self._states)

    def changed(self) -> bool:
        counted = any(slot.now() is not slot.value for slot in self._outside)
        return bool(counted or self.changed_modules() or self.changed_containers() or self.has_drawn())

    def restore(self) -> None:
        for module in self.changed_modules():
            for name in vars(module).keys() - self._attributes[module].keys():
                del vars(module)[name]
            vars(module).update(self._attributes[module])
        for container, saved in self._contents:
            if not _same_items(container, saved):
                container.clear()
                (container.extend if isinstance(container, list | deque) else container.update)(saved)
        for slot in self._outside:
            slot.restore()
        for generator, state in self._states:
            set_state(generator, state)


def _same_items(first: Any, second: Any) -> bool:
    if not (first and second):
        return not (first or second)
    if isinstance(first, dict):
        return list(first) == list(second) and all(map(operator.is_, first.values(), second.values()))
    return (
        first == second
        if isinstance(first, set)
        else len(first) == len(second) and all(map(operator.is_, first, second))
    )


def _digest(state: Any) -> int:
    return hash(state.numpy().tobytes() if isinstance(state, Tensor) else pickle.dumps(state))


def fingerprint(model: nn.Module) -> dict[str, Hashable]:
    """Every module's attributes by their path, and the global and enclosing variables that its forward uses."""
    found: dict[str, Hashable] = {}
    seen: dict[int, Hashable] = {}
    for path, module in model.named_modules():
        prefix = f"{path}." if path else ""
        for name, value in plain(module):
            found[prefix + name] = value if type(value) in _ATOMS else _value(value, seen, 3)
        found[prefix + "hooks"] = tuple(key for table in module_hooks(module) for key in table)
        forward = inspect.getattr_static(type(module), "forward")
        if id(forward) not in seen:
            seen[id(forward)] = None
            found[f"the class {type(module).__name__}"] = _value(type(module), seen, 1)
            found |= {f"the variable {name}": _value(value, seen, 1) for name, value in variables(forward)}
    return found


def of_callable(thing: Any) -> dict[str, Hashable]:
    if isinstance(thing, nn.Module):
        return fingerprint(thing)
    named = variables(thing) if isinstance(thing, FunctionType) else getattr(thing, "__dict__", {}).items()
    return {name: _value(value, {}, 2) for name, value in named}


def changed_counter(before: dict[tuple[int, str], float], model: nn.Module) -> str:
    """The name of one of the `counters` that has changed since `before`. A list that grows is a log, and no counter."""
    after = {key: value for key, value in counters(model).items() if key in before or key[1].startswith("its ")}
    return (first_change(before, after) or (0, ""))[1]


def first_change(before: dict[Key, Any], after: dict[Key, Any]) -> Key | None:
    return next((name for name in before | after if before.get(name, ...) != after.get(name, ...)), None)


def _value(value: Any, seen: dict[int, Hashable], depth: int) -> Hashable:
    if type(value) in _ATOMS:
        return value  # type: ignore[no-any-return]
    if isinstance(value, float | np.generic):
        return repr(value)  # NaN equals itself this way.
    if id(value) not in seen:
        seen[id(value)] = id(value)
        if depth and not isinstance(value, Tensor | nn.Module):
            seen[id(value)] = _content(value, seen, depth - 1)
    return seen[id(value)]


def _content(value: Any, seen: dict[int, Hashable], depth: int) -> Hashable:
    if type(value) in GENERATORS:
        return _digest(get_state(value))
    if isinstance(value, type):
        return tuple(repr(item) for item in vars(value).values() if type(item) in (bool, int, float))
    if isinstance(value, np.ndarray):
        return id(value), value.flat[:_MOST_ITEMS].tobytes()
    if isinstance(value, FunctionType):
        return id(value), *(_value(item, seen, min(depth, 1)) for _, item in variables(value))
    if isinstance(value, list | tuple | set | deque | dict):
        items = islice(value.values() if isinstance(value, dict) else value, _MOST_ITEMS)
        return len(value), *(_value(item, seen, depth) for item in items)
    if hasattr(value, "__dict__") and not hasattr(value, "__spec__"):
        return id(value), *(_value(item, seen, depth) for item in vars(value).values())
    return id(value)


def variables(function: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(function, FunctionType) and not (function.__module__ or "").startswith("torch."):
        code, scope = function.__code__, function.__globals__
        yield from ((name, scope[name]) for name in code.co_names if name in scope)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # Not assigned yet.
                yield name, cell.cell_contents
