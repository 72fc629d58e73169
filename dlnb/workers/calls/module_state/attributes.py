"""Names a module's attributes, and tells whether a module is the notebook, a local file or an installed package."""

import contextlib
import enum
import importlib.util
import sys
from collections.abc import Iterator
from functools import lru_cache, partial, partialmethod
from pathlib import Path
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from dlnb.workers.calls.local_modules import is_installed

ABSENT: Any = object()
DEFAULTS = ("__defaults__", "__kwdefaults__")


class Origin(enum.Enum):
    NOTEBOOK = enum.auto()  # Its functions and classes are pickled by value.
    LOCAL = enum.auto()
    INSTALLED = enum.auto()
    OTHER = enum.auto()  # The standard library, dlnb, and modules without a file.


def origin_of(name: Any) -> Origin:
    if name == "__main__":
        return Origin.NOTEBOOK
    package = name.partition(".")[0] if isinstance(name, str) else "dlnb"
    if package == "dlnb" or package in sys.stdlib_module_names:
        return Origin.OTHER
    # Read from the dict, since a lazy module imports something for any attribute that it lacks.
    about = getattr(sys.modules.get(name), "__dict__", {})
    with contextlib.suppress(KeyError, TypeError):  # A namespace package may have lost its parent.
        return _origin_at(about.get("__file__") or next(iter(about.get("__path__", ())), None))
    return Origin.OTHER


@lru_cache(maxsize=16384)
def _origin_at(location: str) -> Origin:
    path = Path(location)
    if is_installed(path):
        return Origin.INSTALLED
    return Origin.LOCAL if path.is_absolute() and (path.suffix == ".py" or path.is_dir()) else Origin.OTHER


def absolute(name: str, namespace: dict[str, Any]) -> str:
    """Resolves a relative import in `namespace` to an absolute module name, if possible."""
    with contextlib.suppress(ImportError):
        return importlib.util.resolve_name(name, namespace.get("__package__"))
    return name


def module_of(thing: Any) -> str:
    """The module in which a function or class was written, ignoring `functools.wraps`. An object has its class's."""
    if isinstance(thing, FunctionType):
        return str(thing.__globals__.get("__name__"))
    return str(getattr(thing if issubclass(type(thing), type) else type(thing), "__module__", ""))


def unwrapped(value: Any) -> Any:
    """The function inside a method, a property or a partial."""
    while True:
        if type(value) in (staticmethod, classmethod, MethodType):
            value = value.__func__
        elif type(value) in (partial, partialmethod):
            value = value.func
        elif type(value) is property:
            value = value.fget
        else:
            return value


def is_users_code(value: Any) -> bool:
    inner = unwrapped(value)
    return callable(inner) and origin_of(module_of(inner)) in (Origin.NOTEBOOK, Origin.LOCAL)


class Attribute(NamedTuple):
    """A module's global, or an attribute of one of its classes or functions."""

    module: str
    path: tuple[str, ...]

    @classmethod
    def of(cls, thing: Any) -> "Attribute | None":
        """The attribute at which another process finds this class or function, or None."""
        attr = cls(thing.__module__, tuple(thing.__qualname__.split(".")))
        return attr if unwrapped(attr.read()) is thing else None

    def __str__(self) -> str:
        return ".".join([self.module, *self.path])

    def below(self, name: str) -> "Attribute":
        return Attribute(self.module, (*self.path, name))

    def owner(self) -> Any:
        found: Any = sys.modules.get(self.module)
        for name in self.path[:-1]:
            found = unwrapped(getattr(found, "__dict__", {}).get(name))
        return found

    def read(self) -> Any:
        owner, name = self.owner(), self.path[-1]
        return getattr(owner, name, ABSENT) if name in DEFAULTS else getattr(owner, "__dict__", {}).get(name, ABSENT)


def members(owner: ModuleType | type | FunctionType) -> Iterator[str]:
    """Yields the names of the owner's attributes, without Python's own bookkeeping such as `__dict__`."""
    for name, value in list(vars(owner).items()):
        is_special = str(name)[:2] == str(name)[-2:] == "__"
        is_method = isinstance(owner, type) and isinstance(unwrapped(value), FunctionType)
        is_record = is_special or name == "_abc_impl" or isinstance(owner, enum.EnumType)
        if str(name).isidentifier() and (is_method or not is_record):
            yield name
    if isinstance(owner, FunctionType):
        yield from (name for name in DEFAULTS if getattr(owner, name))
