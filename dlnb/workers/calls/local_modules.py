"""Finds the local modules that some code imports. A local module is one that is not installed."""

import ast
import dis
import hashlib
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache
from importlib import machinery, util
from pathlib import Path
from types import CodeType
from typing import NamedTuple

from dlnb.workers.protocol import file_stream

_LARGEST_DATA = 1 << 20  # A package's data files are sent up to this size, to include settings but not weights.


class Module(NamedTuple):
    name: str
    digest: str
    entries: list[file_stream.Entry]


def imported_by_code(code: CodeType) -> set[str]:
    """The modules that are imported inside a function's body, where pickling doesn't see them."""
    names = {step.argval for step in dis.get_instructions(code) if step.opname == "IMPORT_NAME"}
    return names.union(*(imported_by_code(each) for each in code.co_consts if isinstance(each, CodeType)))


def imported_by_text(text: str | bytes) -> set[str]:
    try:
        nodes = list(ast.walk(ast.parse(text)))
    except (SyntaxError, ValueError):
        return set()
    names = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    return names | {node.module or "" for node in nodes if isinstance(node, ast.ImportFrom) and not node.level}


def local_modules(names: Iterable[str], beside: Path | None = None) -> list[Module]:
    """The local modules among `names`, and those that they import. The folder `beside` is searched first."""
    waiting, seen, found = list(names), {"", "__main__", "dlnb"}, []
    while waiting:
        name = waiting.pop().partition(".")[0]
        if name not in seen and name not in sys.stdlib_module_names:
            seen.add(name)
            if entries := list(_entries(name, beside)):
                stamps = [_read(entry.path, entry.size, entry.path.stat().st_mtime_ns) for entry in entries]
                waiting += [each for _, imports in stamps for each in imports]
                whole = repr([(entry.name, digest) for entry, (digest, _) in zip(entries, stamps, strict=True)])
                found.append(Module(name, hashlib.sha256(whole.encode()).hexdigest()[:20], entries))
    return found


def _entries(name: str, beside: Path | None) -> Iterator[file_stream.Entry]:
    try:
        spec = machinery.PathFinder.find_spec(name, [str(beside)]) if beside else None
        if not (spec and spec.origin):  # As in an import, a folder without __init__.py gives way to a module.
            other = util.find_spec(name)
            spec = other if other and other.origin else spec or other
    except (ImportError, ValueError):  # The module was made at run time, and has no file.
        return
    if spec and spec.submodule_search_locations is not None:
        for folder in map(Path, spec.submodule_search_locations):
            if folder.is_dir() and not is_installed(folder):
                code_only = not spec.origin  # A folder without __init__.py may be a data set.
                yield from _files(folder, name, code_only)
    elif spec and spec.origin and spec.origin.endswith(".py") and not is_installed(Path(spec.origin)):
        yield from file_stream.list_entries(Path(spec.origin), f"{name}.py")


def _files(folder: Path, name: str, code_only: bool) -> list[file_stream.Entry]:
    def skip(path: Path) -> bool:
        if path.name.startswith(".") or not path.exists():
            return True
        if path.is_dir():
            return path.name == "__pycache__" or (path / "pyvenv.cfg").exists()
        return path.suffix != ".py" and (code_only or path.stat().st_size > _LARGEST_DATA)

    return [entry for entry in file_stream.list_entries(folder, name, skip) if entry.size is not None]


@lru_cache(maxsize=8192)
def _read(path: Path, size: int, time: int) -> tuple[str, set[str]]:
    content = path.read_bytes()
    return hashlib.sha256(content).hexdigest(), imported_by_text(content) if path.suffix == ".py" else set()


def is_installed(path: Path) -> bool:
    return bool({"site-packages", "dist-packages"} & set(path.parts)) or any(map(path.is_relative_to, _libraries()))


@cache
def _libraries() -> list[str]:
    return [sysconfig.get_path("stdlib"), *site.getsitepackages()]
