"""Finds the state that the user's own layers and hooks keep outside the modules: in globals, closures and objects."""

import dis
import inspect
import sys
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from io import IOBase
from itertools import islice
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from torch import nn

from dlnb.pipeline.common.torch_internals import module_hooks

_NOT_FOLLOWED = (nn.Module, ModuleType)
_AN_ITEM = "[]"
_CHANGING = {"append", "appendleft", "extend", "insert", "add", "update", "pop", "popleft", "clear", "__setitem__"}
_DEPTH, _MOST_ITEMS = 5, 32


class Slot(NamedTuple):
    """A place that holds a value: a variable, an attribute or an item."""

    holder: Any
    key: Any
    value: Any  # What it held when it was found.
    stored_as: str = ""  # How `_assigned` lists an assignment to it.
    only_read: bool = False  # The model doesn't assign to it, so a change is another cell's or another thread's.

    def now(self) -> Any:
        with suppress(LookupError, ValueError):
            if isinstance(self.holder, CellType):
                return self.holder.cell_contents
            return (vars(self.holder) if isinstance(self.holder, type) else self.holder)[self.key]
        return None

    def restore(self) -> None:
        if not self.only_read and self.now() is not self.value:
            self.set(self.value)

    def set(self, value: Any) -> None:
        if isinstance(self.holder, CellType | type):
            setattr(self.holder, self.key if isinstance(self.holder, type) else "cell_contents", value)
        else:
            with suppress(IndexError):
                self.holder[self.key] = value


def slots(modules: Iterable[nn.Module]) -> list[Slot]:
    """Libraries are left out: their globals hold caches and registries, which must not be turned back."""
    found: list[Slot] = []
    seen: set[int] = set()
    stored: set[str] = set()  # What the code that was met assigns to, or calls.

    def follow(value: Any, depth: int) -> None:
        if depth and id(value) not in seen and not isinstance(value, _NOT_FOLLOWED):
            seen.add(id(value))
            if isinstance(value, FunctionType) and _is_users(value.__module__):
                stored.update(_assigned(value.__code__))
            found.extend(own := list(_slots_of(value)))
            for each in (*(slot.value for slot in own), *_code_of(value)):
                follow(each, depth - 1)

    for module in modules:
        hooks = [hook for table in module_hooks(module) for hook in table.values()]
        for value in (*hooks, type(module), *(vars(module).values() if _is_users(type(module).__module__) else ())):
            follow(value, _DEPTH)
        if _is_users(type(module).__module__):
            found += (Slot(vars(module), *each) for each in list(vars(module).items()) if isinstance(each[1], Iterator))

    def may_change(slot: Slot) -> bool:
        if isinstance(slot.value, Iterator):
            return "next" in stored and not isinstance(slot.value, IOBase)
        return type(slot.value) not in (list, dict, OrderedDict, set, deque) or _AN_ITEM in stored

    def is_assigned(slot: Slot) -> bool:
        return slot.stored_as in stored or (slot.stored_as.startswith(".") and "setattr" in stored)

    return [slot._replace(only_read=not is_assigned(slot)) for slot in found if may_change(slot)]


def iterators(modules: Iterable[nn.Module]) -> list[Slot]:
    return [slot for slot in slots(modules) if isinstance(slot.value, Iterator)]


def numbers(modules: Iterable[nn.Module]) -> list[Slot]:
    return [slot for slot in slots(modules) if type(slot.value) in (int, float) and not slot.only_read]


def _slots_of(value: Any) -> Iterator[Slot]:
    if isinstance(value, FunctionType):
        yield from _variables(value) if _is_users(value.__module__) else ()
    elif isinstance(value, type):
        own = vars(value).items() if _is_users(value.__module__) else ()
        yield from (
            Slot(value, name, item, f".{name}") for name, item in own if not name.startswith("__") or name == "__call__"
        )
    elif type(value) in (list, dict, OrderedDict):
        pairs = value.items() if isinstance(value, dict) else enumerate(value)
        yield from (Slot(value, key, item, _AN_ITEM) for key, item in list(islice(pairs, _MOST_ITEMS)))
    elif type(value) is SimpleNamespace or _is_users(type(value).__module__):
        fields = getattr(value, "__dict__", {})
        yield from (Slot(fields, name, item, f".{name}") for name, item in list(fields.items()))


def _code_of(value: Any) -> tuple[Any, ...]:
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, FunctionType):
        return (inspect.unwrap(value),)
    return value.__bases__ if isinstance(value, type) else (type(value),)


def _variables(function: FunctionType) -> Iterator[Slot]:
    code, scope = function.__code__, function.__globals__
    yield from (Slot(scope, name, scope[name], name) for name in code.co_names if name in scope)
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # Not assigned yet.
            yield Slot(cell, name, cell.cell_contents, name)


@cache
def _assigned(code: CodeType) -> set[str]:
    """The variables that `code` assigns to, its attributes with a dot before them, and `_AN_ITEM` for any item."""
    found = {"next", "setattr"}.intersection(code.co_names) | (
        {_AN_ITEM} if _CHANGING.intersection(code.co_names) else set()
    )
    for each in dis.get_instructions(code):
        if each.opname in ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR"):
            found.add("." * (each.opname == "STORE_ATTR") + each.argval)
        elif each.opname == "STORE_SUBSCR":
            found.add(_AN_ITEM)
    return found


@cache
def _is_users(module: str | None) -> bool:
    """Whether the Python module of this name is the notebook or one of the user's files."""
    if (module or "").partition(".")[0] in {*sys.stdlib_module_names, "dlnb"} - {"__main__"}:
        return False
    file = getattr(sys.modules.get(module or ""), "__file__", None) or ""
    return "site-packages" not in file and "dist-packages" not in file
