"""Sends what the kernel has changed in modules along with the code that reads it, and applies it on the other side."""

import argparse
import contextlib
import sys
from collections.abc import Callable, Collection, Hashable, Iterable
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any, NamedTuple

from dlnb.core.errors import BadType, BadValue, Error
from dlnb.workers.calls.module_state.attributes import ABSENT, Kind, Place, home_of, is_users_code, kind_of
from dlnb.workers.calls.module_state.fingerprints import fingerprint, glance
from dlnb.workers.calls.module_state.originals import Originals
from dlnb.workers.calls.module_state.reachable import Reach
from dlnb.workers.protocol.pickling import Pickler

_TORCHS_HOOKS = "torch.nn.modules.module"


class Change(NamedTuple):
    module: Any  # Pickled, it has the module sent and imported.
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
    """Follows the kernel's modules for one receiver: a run's ranks, a job, or a cluster's warm processes."""

    def __init__(self, training: bool) -> None:
        """Training must match the kernel in all. A call runs the files as they are on disk, with the cells' changes."""
        self._training, self._originals = training, Originals(as_on_disk=training)
        self._reached: set[Place] = set()
        self._marks: list[Hashable] = []
        self._reach = Reach((), ())

    def changes(self, pickler: Pickler, try_out: Callable[[Any], object], code: CodeType | None = None) -> list[Change]:
        """For what `pickler` has met, and a cell's `code`. `try_out` raises for a value that can't be sent."""
        cell = [FunctionType(code, {"__name__": "__main__"})] if code else []
        # An object that an earlier call left on the workers still runs its module's code.
        reach = Reach(pickler.by_name, [*pickler.by_value, *cell], self._reach)
        if self._training and (place := next(self._originals.edited(reach.local), None)):
            raise BadValue(
                f"{place} was edited in its file after this kernel imported it, so other processes would train other "
                f"code. Reload it with importlib.reload({place.module}) and build the model again, or undo the edit."
            )
        changed = self._originals.changed(reach.local)
        places = [place for place in changed if self._training or not self._originals.is_each_process_own(place)]
        places += filter(self._originals.is_patched, reach.installed)
        places += _global_hooks() if self._training else []
        found = []
        for place in sorted(set(places)):
            value = place.read()
            change = Change(sys.modules[place.module], place.path, fingerprint(value), _by_value(value))
            try:
                try_out(change.value)
            except (Error, OSError):
                raise
            except Exception as error:
                self._refuse_unless_harmless(place, reach, error)
            else:
                found.append(change)
        self._reach, self._reached = reach, {*reach.local, *places}
        self._marks = self._glance()
        return found

    def is_outdated(self) -> bool:
        """Whether something that the code reads has changed since `changes`."""
        return self._glance() != self._marks

    def _glance(self) -> list[Hashable]:
        copies = [namespace.get(name) for (_, name), namespace in self._reach.copied.items()]
        return [glance(value) for value in (*(place.read() for place in self._reached), *copies)]

    def _refuse_unless_harmless(self, place: Place, reach: Reach, error: Exception) -> None:
        """Each process makes its own pool or connection, if the module does so at its import or at the first use."""
        if place in reach.local:
            if self._originals.was_empty(place):
                is_harmless = place in reach.assigned or place.path[-1].startswith("_")
            else:
                is_harmless = _is_handle(place.read())
            if is_harmless or not self._originals.is_known(place):
                return
        instead = 'use `engine="threads"`' if self._training else "set it on the workers"
        raise BadType(
            f"{place} has been changed in this kernel, and its value can't be sent to another process: {error}. "
            f"Put the change in the module's file, undo it, or {instead}."
        ) from None


def _is_handle(value: Any) -> bool:
    """An object of a library's, unless it only holds the user's values."""
    holds_values = isinstance(value, Collection | SimpleNamespace | argparse.Namespace) or callable(value)
    return not holds_values and kind_of(home_of(value)) in (Kind.INSTALLED, Kind.OTHER)


def _global_hooks() -> list[Place]:
    """torch's tables of the hooks for every module, if the user has put one there."""
    module = sys.modules.get(_TORCHS_HOOKS)
    tables = {name: each for name, each in vars(module).items() if name.startswith("_global_")} if module else {}
    hooks = [hook for table in tables.values() if isinstance(table, dict) for hook in table.values()]
    return [Place(_TORCHS_HOOKS, (name,)) for name in tables] if any(map(is_users_code, hooks)) else []


def _by_value(value: Any) -> Any:
    """A wrapper that took the name of what it replaces would be pickled by that name, and arrive as the original."""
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
    fingerprint: str  # Of the value that replaced it.


_applied: dict[Place, _Undo] = {}


def _apply(changes: list[Change]) -> None:
    """A value is set only when the kernel's has changed, so what this process does to it lasts until then."""
    wanted = {Place(change.module.__name__, change.path): change for change in changes}
    for place in [place for place, undo in _applied.items() if place not in wanted or undo.owner is not place.owner()]:
        undo = _applied.pop(place)
        with contextlib.suppress(AttributeError):  # This process's own code has deleted it.
            name = place.path[-1]
            delattr(undo.owner, name) if undo.original is ABSENT else setattr(undo.owner, name, undo.original)
    for place, change in wanted.items():
        earlier = _applied.get(place)
        # It has no owner if an edit has removed its class from the file.
        if (not earlier or earlier.fingerprint != change.fingerprint) and (owner := place.owner()) is not None:
            _applied[place] = _Undo(owner, earlier.original if earlier else place.read(), change.fingerprint)
            setattr(owner, place.path[-1], change.value)
