"""Hashes values, so that they can be compared across processes and over time."""

import contextlib
import hashlib
import marshal
import pickle
import sys
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from dlnb.workers.calls.module_state.attributes import Origin, members, module_of, origin_of, unwrapped
from dlnb.workers.protocol.torch_internals import write_count

_ATOMS = frozenset([type(None), bool, int, float, complex, str, bytes])
_MANY = 1000  # A collection with more items is too long to go through at every step.
_ROW = 100  # A part of a table with this many items is hashed only once, however many rows share it.


def fingerprint(value: Any, visit: Callable[[Any], None] = lambda thing: None) -> str:
    """Calls `visit` with each function, class and module inside. An unpicklable value hashes by its type."""
    return _Reader(visit).read(value)


class _Reader:
    def __init__(self, visit: Callable[[Any], None]) -> None:
        self._visit = visit
        self._seen: dict[int, tuple[Any, str]] = {}  # Keeps each object alive, so that its id is not reused.

    def read(self, value: Any) -> str:
        if type(value) in _ATOMS:
            return hashlib.sha256(marshal.dumps(value, 2)).hexdigest()
        if id(value) not in self._seen:
            self._seen[id(value)] = value, "cycle"
            digest = hashlib.sha256(type(value).__qualname__.encode())
            with contextlib.suppress(Exception):
                for part in self._parts(value):
                    digest.update(part if isinstance(part, memoryview) else self.read(part).encode())
            self._seen[id(value)] = value, digest.hexdigest()
        return self._seen[id(value)][1]

    def _parts(self, value: Any) -> Iterator[Any]:
        kind, torch, numpy = type(value), sys.modules.get("torch"), sys.modules.get("numpy")
        if issubclass(kind, FunctionType | type | ModuleType):
            self._visit(value)
            yield from _parts_of_code(value)
        elif kind in (list, tuple, dict) and len(value) > _MANY and (digest := self._of_table(value)):
            yield digest
        elif kind in (list, tuple, dict):
            items = [each for pair in value.items() for each in pair] if kind is dict else value
            yield from [marshal.dumps(items, 2)] if _ATOMS.issuperset(map(type, items)) else items
        elif kind in (set, frozenset):
            yield from sorted(map(self.read, value))
        elif kind is CodeType:
            yield from (value.co_code, value.co_names, value.co_consts)
        elif torch and issubclass(kind, torch.Tensor):
            dense = value.detach().to_dense().resolve_conj().cpu().contiguous()
            yield from (str(value.dtype), tuple(value.shape), value.requires_grad)
            yield dense.flatten().view(torch.uint8).numpy().data
        elif numpy and kind in (numpy.ndarray, numpy.memmap) and not value.dtype.hasobject:
            yield from (str(value.dtype), value.shape)
            if getattr(value, "mode", None) in ("r", "r+", "w+"):  # A memory-mapped file may not fit in memory.
                start = value.ctypes.data - numpy.frombuffer(value._mmap, "u1").ctypes.data
                yield from (str(value.filename), value.offset, start, value.strides)
            else:
                yield value.ravel().view("u1").data
        elif kind in (staticmethod, classmethod, property):
            yield unwrapped(value)
        else:
            self._visit(kind)
            recipe = value.__reduce_ex__(4)
            if isinstance(recipe, str):  # The value is pickled by name, as a cached function is.
                yield from (recipe, getattr(value, "__wrapped__", None))
            else:
                yield from (*recipe[:3], *(list(items or ()) for items in recipe[3:5]))

    def _of_table(self, table: Any) -> str:
        """Hashes many small rows with pickle, ten times as fast as `read`. Returns "" if they form a cycle."""

        read, digest = self.read, hashlib.sha256()

        class Pickler(pickle.Pickler):
            def persistent_id(self, part: Any) -> str | None:
                is_plain = type(part) in _ATOMS or (type(part) in (list, tuple, dict) and len(part) < _ROW)
                return None if is_plain or part is table else read(part)

        pickler = Pickler(SimpleNamespace(write=digest.update))
        pickler.fast = True  # Without the memo, the hash doesn't depend on which items are the same object.
        with contextlib.suppress(ValueError, RecursionError):
            pickler.dump(table)
            return digest.hexdigest()
        return ""


def _parts_of_code(thing: Any) -> Iterator[Any]:
    """Code from a file hashes by name. A cell's code hashes by content, since a cell can redefine it."""
    if isinstance(thing, ModuleType):
        yield thing.__name__
        return
    kind = origin_of(home := module_of(thing))
    if isinstance(thing, type):
        yield from (home, thing.__qualname__)
        yield from (vars(thing)[name] for name in members(thing) if kind is Origin.NOTEBOOK)
        return
    code = thing.__code__
    yield from (home, code.co_qualname, vars(thing).get("__wrapped__"))
    if kind is Origin.NOTEBOOK:
        yield from (thing.__globals__.get(name) for name in code.co_names)
    if kind is Origin.NOTEBOOK or (kind is Origin.LOCAL and "<" in code.co_qualname):
        yield from (code, thing.__defaults__, thing.__kwdefaults__)
        yield from (cell.cell_contents for cell in thing.__closure__ or ())


def quick_stamp(value: Any, depth: int = 4) -> Hashable:
    """A check cheap enough for every step. It misses only changes deep inside a large value."""
    kind: type = type(value)
    torch = sys.modules.get("torch")
    if kind in _ATOMS:
        return kind, value if value == value else "nan"
    if torch and issubclass(kind, torch.Tensor):
        return id(value), write_count(value)
    if kind.__name__ == "ndarray":
        return id(value), value.flat[:_MANY].tobytes()
    if not depth or issubclass(kind, FunctionType | type | ModuleType):
        return id(value)
    if issubclass(kind, list | tuple | set | deque | dict):
        items = () if len(value) > _MANY else list(dict.values(value) if issubclass(kind, dict) else value)
        return id(value), len(value), *(quick_stamp(each, depth - 1) for each in items)
    attributes = getattr(value, "__dict__", None)
    return id(value), quick_stamp(attributes, depth) if type(attributes) is dict else None
