"""Makes a package's public names load on first use, since torch takes seconds to import, and lists them for Tab."""

import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any


def lazy_names(
    package: str, locations: dict[str, str], modules: tuple[str, ...] = ()
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """The package's `__getattr__` and `__dir__`. `locations` maps names to modules; `modules` are public modules."""

    def find(name: str) -> Any:
        if name in modules:
            return import_module(f"{package}.{name}")
        if name not in locations:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        found = getattr(import_module(f"{package}.{locations[name]}"), name)
        setattr(sys.modules[package], name, found)  # Cached, since this lookup takes as long as a small bincount.
        return found

    return find, lambda: [*sys.modules[package].__all__, *modules]


def dir_without(*private: str) -> Callable[[object], list[str]]:
    """A `__dir__` method that hides the fields that a result carries only for dlnb's own use."""
    return lambda self: [name for name in object.__dir__(self) if name not in private]
