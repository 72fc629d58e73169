"""Changes to other libraries that can be undone, and that wait for a library which is not imported yet."""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


@contextmanager
def replaced(owner: Any, name: str, new: Any) -> Iterator[None]:
    """What someone else puts there meanwhile stays. If that calls `new`, `new` must by then do nothing more."""
    old = vars(owner)[name]
    setattr(owner, name, functools.wraps(old)(new) if callable(old) else new)
    try:
        yield
    finally:
        if vars(owner).get(name) is new:
            setattr(owner, name, old)


@contextmanager
def once_imported(name: str, then: Callable[[], None]) -> Iterator[None]:
    if name in sys.modules:
        then()
        yield
        return
    finder = _Finder(name, then)
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        finder.waiting = False
        sys.meta_path[:] = [each for each in sys.meta_path if each is not finder]


class _Finder:
    def __init__(self, name: str, then: Callable[[], None]) -> None:
        self.name, self.then, self.waiting = name, then, True

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self.name or not self.waiting:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec: Any = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _Loader(spec.loader, self)
                return spec  # type: ignore[no-any-return]
        return None


class _Loader:
    def __init__(self, loader: Any, finder: _Finder) -> None:
        self._loader, self._finder = loader, finder

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        if self._finder.waiting:
            self._finder.waiting = False
            self._finder.then()
