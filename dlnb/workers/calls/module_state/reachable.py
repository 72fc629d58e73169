"""Finds the module attributes that some code can read, by following the names in its bytecode."""

import contextlib
import dis
import sys
from collections.abc import Iterable
from functools import lru_cache
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from dlnb.workers.calls.module_state.attributes import (
    ABSENT,
    Attribute,
    Origin,
    absolute,
    is_users_code,
    members,
    module_of,
    origin_of,
    unwrapped,
)
from dlnb.workers.calls.module_state.fingerprints import fingerprint

# Code that uses one of these can read names that it doesn't spell out.
_BY_TEXT = frozenset(["getattr", "vars", "__dict__", "attrgetter", "globals", "eval", "*"])
_PLAIN = (type(None), bool, int, float, str)


class _Names(NamedTuple):
    read: frozenset[str]  # Globals.
    assigned: frozenset[str]
    attributes: frozenset[str]
    imports: frozenset[str]  # Relative ones begin with dots.


@lru_cache(maxsize=16384)
def _names(code: CodeType) -> _Names:
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]

    def named(*operations: str) -> frozenset[str]:
        return frozenset(step.argval for step in steps if step.opname in operations)

    imports = ("." * steps[n - 2].argval + step.argval for n, step in enumerate(steps) if step.opname == "IMPORT_NAME")
    own = _Names(
        named("LOAD_GLOBAL", "LOAD_NAME"),
        named("STORE_GLOBAL"),
        named("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM") | ({"*"} if ("*",) in code.co_consts else set()),
        frozenset(imports),
    )
    inner = [_names(each) for each in code.co_consts if isinstance(each, CodeType)]
    return _Names(*(frozenset().union(*sets) for sets in zip(own, *inner, strict=True)))


class Reachable:
    """Follows all of the user's code. In installed packages it follows calls only within one file."""

    def __init__(self, by_name: Iterable[Any], by_value: Iterable[Any], earlier: "Reachable | None" = None) -> None:
        """Starts from a pickle's functions, classes and modules, and from those of the `earlier` pickles."""
        self.local: dict[Attribute, str] = {}  # With the fingerprint of each value.
        self.installed: set[Attribute] = set()
        self.assigned: set[Attribute] = set()  # The globals that the code itself assigns.
        # The namespace of each value that the pickle copies, by id and name.
        self.copied: dict[tuple[int, str], Any] = {}
        self._by_value = {id(each): each for each in by_value}
        self._by_name: dict[int, Any] = (earlier._by_name if earlier else {}) | {id(each): each for each in by_name}
        self._waiting: list[Any] = [*self._by_name.values(), *self._by_value.values()]
        self._seen: dict[int, Any] = {}
        self._libraries: set[str] = set()  # Installed modules whose globals have all been added.
        # The user's code may pass a module around, so any attribute that it reads may be that of any module it holds.
        self._modules: set[str] = set(earlier._modules if earlier else ())
        self._attributes: set[str] = set(earlier._attributes if earlier else ())
        self._whole: set[str] = set(earlier._whole if earlier else ())  # Modules of which any name may be read.
        while True:
            while self._waiting:
                self._visit(self._waiting.pop())
            for name in self._modules & sys.modules.keys():
                self._read_attributes(name, vars(sys.modules[name]))
            if not self._waiting:
                break

    def _visit(self, thing: Any) -> None:
        if id(thing) not in self._seen:
            self._seen[id(thing)] = thing
            if isinstance(thing, ModuleType):
                self._modules.add(thing.__name__)
            elif isinstance(thing, type):
                self._visit_class(thing)
            elif isinstance(thing, FunctionType):
                self._visit_function(thing)

    def _read_attributes(self, module: str, values: dict[str, Any]) -> None:
        names = self._attributes & values.keys()
        if origin_of(module) is Origin.LOCAL and not _BY_TEXT.isdisjoint(self._attributes):
            plain = (name for name, value in list(values.items()) if type(value) in _PLAIN)
            names.update(values if module in self._whole else plain)
        for name in names:
            if name.isidentifier() and not name.startswith("__"):
                self._add(Attribute(module, (name,)))

    def _visit_class(self, cls: type) -> None:
        self._waiting += cls.__bases__
        if origin_of(cls.__module__) is Origin.OTHER:
            return
        attr = None if id(cls) in self._by_value or cls.__module__ == "__main__" else Attribute.of(cls)
        if origin_of(home := cls.__module__) is Origin.INSTALLED and home not in self._libraries:
            self._libraries.add(home)  # Its layers may call their helpers through wrappers that can't be followed.
            for name in members(sys.modules[home]):
                self._add_installed(Attribute(home, (name,)), follow=False)
        for name in members(cls):
            if attr:
                self._add(attr.below(name))
            elif is_users_code(cls):
                self._add_copy(cls, name)

    def _visit_function(self, function: FunctionType) -> None:
        kind, home, names = origin_of(module_of(function)), module_of(function), _names(function.__code__)
        self._waiting += [vars(function).get("__wrapped__")]
        if kind is Origin.INSTALLED:
            self._visit_installed(function, names)
        if kind not in (Origin.LOCAL, Origin.NOTEBOOK):
            return
        is_copied = id(function) in self._by_value or kind is Origin.NOTEBOOK  # Then its globals are pickled with it.
        self._attributes |= names.attributes | (names.read & _BY_TEXT)
        self.assigned |= {Attribute(home, (name,)) for name in names.assigned}
        for name in names.read & function.__globals__.keys():
            if is_copied:
                self._add_copy(function, name)
            elif not name.startswith("__"):
                self._add(Attribute(home, (name,)))
        imported = [absolute(name, function.__globals__) for name in names.imports]
        held = [sys.modules.get(each) for name in imported for each in (name, name.partition(".")[0])]
        if not is_copied and (names.read & {"globals", "eval"} or {"sys", "__name__"} <= names.read):
            held.append(sys.modules[home])
        self._waiting += held
        if not _BY_TEXT.isdisjoint(names.attributes | names.read):
            held += map(function.__globals__.get, names.read)
            self._whole |= {each.__name__ for each in held if isinstance(each, ModuleType)}
        if not is_copied and function.__module__ == home and (attr := Attribute.of(function)):
            for name in members(function):
                self._add(attr.below(name))
        if not is_copied:  # The functions that a decorator has wrapped are in its closure.
            fingerprint(function, self._waiting.append)

    def _visit_installed(self, function: FunctionType, names: _Names) -> None:
        home = module_of(function)
        attrs = [Attribute(home, (name,)) for name in names.read & function.__globals__.keys()]
        opened = set[str]()
        for cell in function.__closure__ or ():  # A decorator keeps the function that it wraps there.
            with contextlib.suppress(ValueError):
                self._waiting += [cell.cell_contents] * (type(cell.cell_contents) is FunctionType)
        while attrs:
            self._add_installed(attr := attrs.pop(), follow=False)
            value = attr.read()
            if isinstance(value, ModuleType) and origin_of(value.__name__) is Origin.INSTALLED:
                if value.__name__ not in opened:
                    opened.add(value.__name__)
                    attrs += [Attribute(value.__name__, (name,)) for name in names.attributes & vars(value).keys()]
            elif type(value) in (FunctionType, type) and value.__module__ == home:
                self._waiting.append(value)

    def _add(self, attr: Attribute) -> None:
        kind = origin_of(attr.module)
        if kind is Origin.INSTALLED:
            self._add_installed(attr, follow=True)
        elif kind is Origin.LOCAL and attr not in self.local and (value := attr.read()) is not ABSENT:
            self.local[attr] = fingerprint(value, self._waiting.append)

    def _add_installed(self, attr: Attribute, follow: bool) -> None:
        value = attr.read()
        if attr not in self.installed and is_users_code(value):
            fingerprint(value, self._waiting.append)
        self.installed.add(attr)
        inner = unwrapped(value)
        if follow and issubclass(type(inner), FunctionType | type | ModuleType) and id(inner) not in self._seen:
            self._waiting.append(inner)

    def _add_copy(self, owner: Any, name: str) -> None:
        namespace = owner.__globals__ if isinstance(owner, FunctionType) else vars(owner)
        self.copied[id(namespace), name] = namespace
        inner = unwrapped(namespace[name])
        if issubclass(type(inner), FunctionType | type | ModuleType):  # The pickler has listed any nested ones.
            self._waiting.append(inner)
