"""Sends what the kernel has changed in modules along with the code that reads it, and applies it on the other side."""

import argparse
import contextlib
import sys
from collections.abc import Callable, Collection, Hashable, Iterable
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any, NamedTuple

from dlnb.core.errors import BadType, BadValue, Error
from dlnb.workers.calls.module_state.attributes import ABSENT, Attribute, Origin, is_users_code, module_of, origin_of
from dlnb.workers.calls.module_state.fingerprints import fingerprint, quick_stamp
from dlnb.workers.calls.module_state.originals import Originals
from dlnb.workers.calls.module_state.reachable import Reachable
from dlnb.workers.protocol.pickling import Pickler
from dlnb.workers.protocol.torch_internals import GLOBAL_HOOKS

_TORCHS_HOOKS, _HOOKS_PREFIX = GLOBAL_HOOKS


class Change(NamedTuple):
    module: Any  # Pickling the module object makes the receiver get the module and import it.
    path: tuple[str, ...]
    fingerprint: str
    value: Any


class WithModuleChanges:
    """Unpickles as `thing`, after the changes have been applied."""

    def __init__(self, thing: Any, changes: Iterable[Change] = ()) -> None:
        self._thing, self._changes = thing, _Applied(changes)

    def __reduce__(self) -> tuple[Any, ...]:
        return _second, (self._changes, self._thing)


class _Applied:
    def __init__(self, changes: Iterable[Change]) -> None:
        self._changes = list(changes)

    def __reduce__(self) -> tuple[Any, ...]:
        return _apply, (self._changes,)


def _second(_: None, thing: Any) -> Any:
    return thing


class Tracker:
    """Tracks the kernel's module changes for one receiver: a run's ranks, a job, or a cluster's calls."""

    def __init__(self, training: bool) -> None:
        """Training must match the kernel exactly. A call runs the files on disk, plus the cells' changes."""
        self._training, self._originals = training, Originals(as_on_disk=training)
        self._reached: set[Attribute] = set()
        self._marks: list[Hashable] = []
        self._reach = Reachable((), ())

    def changes(self, pickler: Pickler, try_out: Callable[[Any], object], code: CodeType | None = None) -> list[Change]:
        """The changes that the pickled code or a cell's `code` can read. `try_out` raises for unsendable values."""
        cell = [FunctionType(code, {"__name__": "__main__"})] if code else []
        # An object that an earlier call left on the workers still runs its module's code.
        reach = Reachable(pickler.by_name, [*pickler.by_value, *cell], self._reach)
        if self._training and (attr := next(self._originals.edited(reach.local), None)):
            raise BadValue(
                f"{attr} was edited in its file after this kernel imported it, so other processes would train other "
                f"code. Reload it with importlib.reload({attr.module}) and build the model again, or undo the edit."
            )
        changed = self._originals.changed(reach.local)
        attrs = [attr for attr in changed if self._training or not self._originals.is_per_process(attr)]
        attrs += filter(self._originals.is_patched, reach.installed)
        attrs += _global_hooks() if self._training else []
        found = []
        for attr in sorted(set(attrs)):
            value = attr.read()
            change = Change(sys.modules[attr.module], attr.path, fingerprint(value), _by_value(value))
            try:
                try_out(change.value)
            except (Error, OSError):
                raise
            except Exception as error:
                self._refuse_unless_harmless(attr, reach, error)
            else:
                found.append(change)
        self._reach, self._reached = reach, {*reach.local, *attrs}
        self._marks = self._quick_stamps()
        return found

    def is_outdated(self) -> bool:
        """Whether something that the code reads has changed since `changes`."""
        return self._quick_stamps() != self._marks

    def _quick_stamps(self) -> list[Hashable]:
        copies = [namespace.get(name) for (_, name), namespace in self._reach.copied.items()]
        return [quick_stamp(value) for value in (*(attr.read() for attr in self._reached), *copies)]

    def _refuse_unless_harmless(self, attr: Attribute, reach: Reachable, error: Exception) -> None:
        """Raises for an unsendable value, unless it is a pool or connection that each process makes for itself."""
        if attr in reach.local:
            if self._originals.was_empty(attr):
                is_harmless = attr in reach.assigned or attr.path[-1].startswith("_")
            else:
                is_harmless = _is_handle(attr.read())
            if is_harmless or not self._originals.is_known(attr):
                return
        instead = 'use `engine="threads"`' if self._training else "set it on the workers"
        raise BadType(
            f"{attr} has been changed in this kernel, and its value can't be sent to another process: {error}. "
            f"Put the change in the module's file, undo it, or {instead}."
        ) from None


def _is_handle(value: Any) -> bool:
    """Whether this is a library's object, such as a connection, rather than a container of the user's values."""
    holds_values = isinstance(value, Collection | SimpleNamespace | argparse.Namespace) or callable(value)
    return not holds_values and origin_of(module_of(value)) in (Origin.INSTALLED, Origin.OTHER)


def _global_hooks() -> list[Attribute]:
    """torch's tables of the hooks for every module, if the user has put one there."""
    module = sys.modules.get(_TORCHS_HOOKS)
    tables = {name: each for name, each in vars(module).items() if name.startswith(_HOOKS_PREFIX)} if module else {}
    hooks = [hook for table in tables.values() if isinstance(table, dict) for hook in table.values()]
    return [Attribute(_TORCHS_HOOKS, (name,)) for name in tables] if any(map(is_users_code, hooks)) else []


def _by_value(value: Any) -> Any:
    """Forces a wrapper to be pickled by value. By its borrowed name, it would arrive as the original function."""
    if type(value) in (staticmethod, classmethod):
        return type(value)(_by_value(value.__func__))
    if type(value) is not FunctionType or value.__qualname__ == value.__code__.co_qualname:
        return value
    twin = FunctionType(value.__code__, value.__globals__, value.__name__, value.__defaults__, value.__closure__)
    twin.__kwdefaults__, twin.__qualname__ = value.__kwdefaults__, value.__qualname__
    vars(twin).update(vars(value))
    return twin


class _Undo(NamedTuple):
    owner: Any
    original: Any
    fingerprint: str  # The fingerprint of the value that replaced `original`.


_applied: dict[Attribute, _Undo] = {}


def _apply(changes: list[Change]) -> None:
    """Sets a value only when the kernel's has changed, so this process's own updates last until then."""
    wanted = {Attribute(change.module.__name__, change.path): change for change in changes}
    for attr in [attr for attr, undo in _applied.items() if attr not in wanted or undo.owner is not attr.owner()]:
        undo = _applied.pop(attr)
        with contextlib.suppress(AttributeError):  # This process's own code has deleted it.
            name = attr.path[-1]
            delattr(undo.owner, name) if undo.original is ABSENT else setattr(undo.owner, name, undo.original)
    for attr, change in wanted.items():
        earlier = _applied.get(attr)
        # The owner is None if an edit has removed the attribute's class from the file.
        if (not earlier or earlier.fingerprint != change.fingerprint) and (owner := attr.owner()) is not None:
            _applied[attr] = _Undo(owner, earlier.original if earlier else attr.read(), change.fingerprint)
            setattr(owner, attr.path[-1], change.value)
