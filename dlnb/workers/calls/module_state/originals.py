"""Decides whether a module's attribute still has the value that importing the module gives it.

The source usually settles that. Otherwise the module is imported in a new process on this machine. A worker's own
import would not serve, since a device or a path may rightly differ there.
"""

import contextlib
import importlib.util
import marshal
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property, lru_cache
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any
from uuid import UUID

import psutil

from dlnb.workers.calls.module_state import definitions, fresh_import
from dlnb.workers.calls.module_state.attributes import (
    Attribute,
    Origin,
    absolute,
    is_users_code,
    module_of,
    origin_of,
    unwrapped,
)
from dlnb.workers.calls.module_state.definitions import Defined, Imported, Literal
from dlnb.workers.calls.module_state.fingerprints import fingerprint

_SCALARS = (bool, int, float, str)
_GENERATORS = ("numpy.random.", "torch._C.Generator", "random.Random")  # Prefixes of their class names.
_NAMESPACE = r"(\bvars\([\w.]+\)|\b(?<!self\.)__dict__|\bglobals\(\))"
# An assignment whose name is computed, as in a loop over a dict of settings.
_SETS_ANY_NAME = re.compile(rf"(?<!\.)\bsetattr\((?!self\b)[^,]+,\s*\w|{_NAMESPACE}(\[\w+\]\s*=|\.update\(\**\w+\))")
_EMPTY = frozenset(map(fingerprint, (None, {}, [], set())))


@dataclass
class _Version:
    """One version of a module's file."""

    file: str
    source: bytes = b""
    bytecode: CodeType | None = None  # Set only if the source of this version is gone.
    imported: fresh_import.Fingerprints | None = None  # Empty if the import failed.
    imported_again: fresh_import.Fingerprints | None = None

    @cached_property
    def definitions(self) -> definitions.Definitions:
        return definitions.read(self.source)

    @cached_property
    def code(self) -> CodeType | None:
        with contextlib.suppress(SyntaxError, ValueError):
            return self.bytecode or compile(self.source, self.file, "exec", dont_inherit=True)
        return None

    @cached_property
    def functions(self) -> set[tuple[str, str]]:
        return set(map(_signature, _nested(self.code))) if self.code else set()


_first_seen: dict[str, tuple[Any, _Version]] = {}  # With the module's spec, which a reload replaces.


class Originals:
    def __init__(self, as_on_disk: bool) -> None:
        """Compares with the files now on disk if `as_on_disk`, and otherwise with the versions first imported."""
        self._as_on_disk = as_on_disk
        self._versions: dict[str, _Version] = {}
        self._local_files: tuple[Any, ...] | None = None

    def changed(self, found: dict[Attribute, str]) -> list[Attribute]:
        """Returns the changed attributes among `found`, which maps local modules' attributes to fingerprints."""
        verdicts = {attr: self._by_source(attr) for attr in found}
        doubtful = {attr.module for attr, verdict in verdicts.items() if verdict is None}
        if unknown := sorted(name for name in doubtful if self._version(name).imported is None):
            versions = {attr.module: self._version(attr.module) for attr in found}
            codes = {name: each.code for name, each in versions.items() if each.code}
            answer = fresh_import.fingerprints(unknown, codes)
            for name in unknown:
                versions[name].imported = answer.get(name, {})
        return [
            attr
            for attr, verdict in verdicts.items()
            if (self._imported(attr) != found[attr] if verdict is None else verdict)
        ]

    def is_per_process(self, attr: Attribute) -> bool:
        """Whether the value differs at every import without being set, as a random generator, seed or id does.

        If the kernel's value were sent, all ranks and jobs would draw the same numbers, or use the same name.
        """
        value, version = attr.read(), self._version(attr.module)
        is_generator = f"{type(value).__module__}.{type(value).__name__}".startswith(_GENERATORS)
        may_be_drawn = is_generator or isinstance(value, (*_SCALARS, Path, UUID, datetime))
        if not may_be_drawn or not self._imported(attr) or self._by_source(attr) or _may_be_set(attr.path[-1]):
            return False
        if not is_generator and version.imported_again is None:
            codes = {attr.module: version.code} if version.code else {}
            version.imported_again = fresh_import.fingerprints([attr.module], codes).get(attr.module, version.imported)
        return is_generator or (version.imported_again or {}).get(attr.path) != self._imported(attr)

    def is_patched(self, attr: Attribute) -> bool:
        """Whether the user put in code or a new constant. An installed package's other changes are its caches."""
        value = attr.read()
        if type(value) not in _SCALARS:
            return is_users_code(value)
        if attr.path[-1].startswith("_") or attr.module.partition(".")[0] in ("torch", "numpy"):
            return False
        definition = self._version(attr.module).definitions.get(attr.path)
        return isinstance(definition, Literal) and fingerprint(definition.value) != fingerprint(value)

    def was_empty(self, attr: Attribute) -> bool:
        """Whether the import leaves this attribute empty, as it does a cache. An unknown name counts as empty."""
        definition = self._version(attr.module).definitions.get(attr.path)
        original = fingerprint(definition.value) if isinstance(definition, Literal) else self._imported(attr)
        return original is None or original in _EMPTY

    def is_known(self, attr: Attribute) -> bool:
        return self._version(attr.module).imported != {}

    def edited(self, attrs: Iterable[Attribute]) -> Iterator[Attribute]:
        """Yields the attributes that hold a function whose source has been edited since the import."""
        for attr in attrs:
            value = unwrapped(attr.read())
            while issubclass(type(value), FunctionType):
                module = sys.modules.get(home := module_of(value))
                # Another loader, such as pytest's, may have rewritten the code. What a decorator made has no file.
                loader = getattr(module, "__loader__", None)
                is_plain = type(loader) is SourceFileLoader and origin_of(home) is Origin.LOCAL
                is_from_file = is_plain and value.__code__.co_filename == (version := self._version(home)).file
                if is_from_file and _signature(value.__code__) not in version.functions:
                    yield attr
                value = vars(value).get("__wrapped__")

    def _imported(self, attr: Attribute) -> str | None:
        return (self._version(attr.module).imported or {}).get(attr.path)

    def _by_source(self, attr: Attribute) -> bool | None:
        """Whether the attribute has changed, or None if only a fresh import can tell."""
        value, definition = attr.read(), self._version(attr.module).definitions.get(attr.path)
        if value is sys.modules.get(str(attr), ...):  # A package's submodule.
            return False
        if isinstance(definition, Literal):
            differs = fingerprint(definition.value) != fingerprint(value)
            # The import itself may have filled a collection, and a class may have made something else of its fields.
            return None if differs and not {type(value), type(definition.value)} <= set(_SCALARS) else differs
        if isinstance(definition, Defined):
            inner = unwrapped(value)
            name = inner.__code__.co_qualname if type(inner) is FunctionType else getattr(inner, "__qualname__", "")
            if (module_of(inner), name) == (attr.module, ".".join(attr.path)) and not hasattr(value, "keywords"):
                return False
        if isinstance(definition, Imported):
            name = absolute(definition.module, vars(sys.modules[attr.module]))
            if definition.name is None:
                return False if value is sys.modules.get(name) else None
            source = Attribute(name, (definition.name,))
            is_the_same = value is source.read() or (callable(value) and (value == source.read()) is True)
            if is_the_same and origin_of(name) is not Origin.LOCAL:
                return is_users_code(value)
            if is_the_same and source != attr:
                return self._by_source(source)
        return True if is_users_code(value) and module_of(unwrapped(value)) == "__main__" else None

    def _version(self, name: str) -> _Version:
        module = sys.modules[name]
        if not self._as_on_disk:
            if name not in _first_seen or _first_seen[name][0] is not module.__spec__:
                _first_seen[name] = module.__spec__, _before_an_edit(module) or _read(_file(module))
            return _first_seen[name][1]
        if name not in self._versions:
            self._local_files = self._local_files or _local_files()
            stamps = self._local_files if origin_of(name) is Origin.LOCAL else ()
            self._versions[name] = _on_disk(_file(module), name, stamps)
        return self._versions[name]


def _file(module: ModuleType) -> str:
    return vars(module).get("__file__") or ""


def _read(file: str) -> _Version:
    with contextlib.suppress(OSError):
        return _Version(file, Path(file).read_bytes() if file.endswith(".py") else b"")
    return _Version(file)


@lru_cache(maxsize=512)
def _on_disk(file: str, _module: str, _stamps: tuple[Any, ...]) -> _Version:
    """Cached by all local files' stamps, since an edit of one file may change what importing another gives."""
    return _read(file)


def _local_files() -> tuple[Any, ...]:
    found = []
    for name, module in list(sys.modules.items()):
        with contextlib.suppress(OSError):
            if origin_of(name) is Origin.LOCAL and (file := _file(module)):
                found.append((file, Path(file).stat().st_mtime_ns))
    return tuple(found)


def _may_be_set(name: str) -> bool:
    """Whether any cell or local file assigns to a module's `name`, or seeds it."""
    main = sys.modules["__main__"]
    files = [_file(main), *(file for file, _ in _local_files())]
    texts = [*vars(main).get("_ih", ()), *(_read(file).source.decode(errors="replace") for file in files)]
    quoted = rf"['\"]{name}['\"]"
    forms = [
        rf"(^|[;:])[\w., ]*(?<!\bself)\.{name}\b[\w., ]*[-+*/]?=(?!=)",
        rf"\bglobal [\w, ]*\b{name}\b",
        rf"\b(setattr|patch\.object)\([^,]+,\s*{quoted}",
        rf"{_NAMESPACE}(\[{quoted}\]\s*[-+*/]?=(?!=)|\.update\([^)]*({quoted}\s*:|\b{name}\s*=))",
        rf"\b{name}\.(\w*seed|set_?state)\(",
    ]
    # The name in quotes proves nothing by itself: it is more often a key, as in a checkpoint's {"rng": ...}.
    return any(
        re.search("|".join(forms), text, re.MULTILINE) or (re.search(quoted, text) and _SETS_ANY_NAME.search(text))
        for text in texts
        if name in text
    )


def _before_an_edit(module: ModuleType) -> _Version | None:
    """Recovers the imported version from Python's cached bytecode, if the file has been edited since."""
    if sys.dont_write_bytecode or type(vars(module).get("__loader__")) is not SourceFileLoader:
        return None
    with contextlib.suppress(OSError, KeyError, TypeError, ValueError, EOFError):
        status, cached = Path(_file(module)).stat(), Path(vars(module)["__cached__"]).read_bytes()
        current = b"".join((int(each) % 2**32).to_bytes(4, "little") for each in (status.st_mtime, status.st_size))
        is_newer = status.st_mtime > psutil.Process().create_time() - 1
        if is_newer and cached[:8] == importlib.util.MAGIC_NUMBER + bytes(4) and cached[8:16] != current:
            return _Version(_file(module), bytecode=marshal.loads(cached[16:]))
    return None


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _nested(each)


def _signature(code: CodeType) -> tuple[str, str]:
    """Identifies a function's code. An edit that only moves its lines doesn't change this."""
    return code.co_qualname, fingerprint(code)
