"""What completion offers. A package's names load on first use, since torch takes seconds to import."""

import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any


def lazily(
    package: str, homes: dict[str, str], modules: tuple[str, ...] = ()
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """Its `__getattr__` and `__dir__`. `homes` has each name's module, and `modules` are public themselves."""

    def find(name: str) -> Any:
        if name in modules:
            return import_module(f"{package}.{name}")
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        found = getattr(import_module(f"{package}.{homes[name]}"), name)
        setattr(sys.modules[package], name, found)  # This lookup takes as long as a small count.
        return found

    return find, lambda: [*sys.modules[package].__all__, *modules]


def without(*private: str) -> Callable[[object], list[str]]:
    """The `__dir__` of a result that also carries fields for dlnb's own use."""
    return lambda self: [name for name in object.__dir__(self) if name not in private]
