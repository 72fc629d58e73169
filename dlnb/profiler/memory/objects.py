"""Walks from variables to the objects that they hold, and names each by its shortest path.

It reads objects as the garbage collector does, so it calls no property and no other method of theirs.
"""

import gc
import itertools
import re
import sys
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

_DEPTH = 10
_NAMED_KEYS = 32  # A dict with more keys is one holder, as a list is.
_LEAVES = frozenset(map(id, (int, float, bool, complex, type(None), str, bytes, bytearray)))
_OPAQUE = (types.ModuleType, types.FrameType, types.CodeType, types.BuiltinFunctionType, types.TracebackType)
# Their objects hold none of the user's data, and lead to the whole kernel.
_TOOLS = (
    "IPython",
    "ipykernel",
    "ipywidgets",
    "traitlets",
    "zmq",
    "logging",
    "threading",
    "asyncio",
    "dlnb.",
    "_pytest",
)
_HISTORY = re.compile(r"_+|_i+|_i?\d+|_[iod]h|In|Out|exit|quit|get_ipython|__\w+__|\W.*")
_MODULE_PARTS = ("_modules", "_parameters", "_buffers")


@dataclass(slots=True)
class Found:
    value: Any
    name: str  # The path of its holder: of itself, or of the list or the like that it is in.
    scope: str = ""  # The function whose variable the path starts from. Empty for a global.
    kind: str = "variable"  # Or what else the object is part of, such as "optimizer state".
    is_inside: bool = False  # Whether `name` is the path of something that contains it.
    times: float = 1  # How many objects it stands for, since only a sample of a long list is read.
    depth: int = 0
    parent: "Found | None" = None


def is_a(value: Any, library: str, name: str) -> bool:
    """Whether `value` is of that class, if it is imported. `isinstance` would read the object's `__class__`."""
    kind = getattr(sys.modules.get(library), "__dict__", {}).get(name)
    return kind is not None and type.__subclasscheck__(kind, type(value))


def globals_of(namespace: dict[str, Any]) -> list[Found]:
    """The user's variables, models first. IPython's own, such as `_3`, are left out."""
    items = [(name, value) for name, value in list(namespace.items()) if type(name) is str]
    found = [Found(value, name) for name, value in items if not _HISTORY.fullmatch(name)]
    return sorted(found, key=lambda each: not is_a(each.value, "torch.nn", "Module"))


def outputs_of(namespace: dict[str, Any]) -> list[Found]:
    """The values that earlier cells have shown."""
    shown = namespace.get("_oh")
    return [Found(value, f"Out[{key}]", is_inside=True) for key, value in list(shown.items())] if shown else []


def attributes(value: Any) -> dict[str, Any]:
    """The object's `__dict__`, through Python's own descriptor, which a class may have hidden behind a property."""
    for base in type(value).__mro__:
        if type(read := vars(base).get("__dict__")) is types.GetSetDescriptorType:
            return found if type(found := read.__get__(value)) is dict else {}
    return {}


class Walk:
    def __init__(self, sample: int) -> None:
        """Of a longer list or dict, `sample` items are read."""
        self._sample = sample
        self._seen: dict[int, Found] = {}
        self._skipped: dict[int, bool] = {}  # By the id of a class.
        self.again: dict[int, list[Found]] = defaultdict(list)  # By an object's id, the other ways to reach it.

    def path_of(self, value: Any) -> str:
        """An expression for `value` in the global namespace, or an empty string."""
        found = self._seen.get(id(value))
        return found.name if found and not found.is_inside and not found.scope else ""

    def roots_of(self, found: Found) -> Iterator[Found]:
        """All the roots from which the walk has reached this object."""
        waiting, done = [found], {id(found)}
        while waiting:
            if (each := waiting.pop()).parent is None:
                yield each
            new = [x for x in (each.parent, *self.again.get(id(each.value), ())) if x and id(x) not in done]
            done.update(map(id, new))
            waiting += new

    def through(self, roots: Iterable[Found], most: int) -> Iterator[Found]:
        """Yields each object once, the nearest first, and at most `most` of them."""
        waiting = deque(each for each in roots if self._is_new(each))
        while waiting and (most := most - 1) >= 0:
            yield (found := waiting.popleft())
            if found.depth < _DEPTH and id(type(found.value)) not in _LEAVES:
                try:
                    waiting.extend(each for each in list(self._children(found)) if self._is_new(each))
                except RuntimeError:  # Another thread has changed the container meanwhile.
                    continue

    def modules(self, model: Found) -> Iterator[Found]:
        """A model's modules, each followed by its own weights and buffers, which have the module's name."""
        waiting = deque([model])
        while waiting:
            if self._seen.setdefault(id((found := waiting.popleft()).value), found) is found:
                yield found
                waiting.extend(_parts_of(found))

    def _is_new(self, found: Found) -> bool:
        if (is_skipped := self._skipped.get(id(type(found.value)))) is None:
            is_skipped = self._skipped[id(type(found.value))] = _is_skipped(type(found.value))
        if is_skipped:
            return False
        first = self._seen.setdefault(id(found.value), found)
        if first is not found and id(type(found.value)) not in _LEAVES:
            self.again[id(found.value)].append(found)
        if first is not found:
            first.times = 1  # The items that were not read share it too.
        return first is found

    def _children(self, found: Found) -> Iterator[Found]:
        value, kind = found.value, type(found.value)

        def child(item: Any, step: str = "", times: float = 1, part: str = found.kind) -> Found:
            is_inside = found.is_inside or not step
            name = found.name if is_inside else found.name + step
            return Found(item, name, found.scope, part, is_inside, found.times * times, found.depth + 1, found)

        if is_a(value, "torch", "Tensor") or is_a(value, "numpy", "ndarray"):
            return
        if issubclass(kind, type):
            own = type.__dict__["__dict__"].__get__(value)
            names = [name for name in own if name[:1] != "_"] if own.get("__module__") == "__main__" else []
            yield from (child(own[name], f".{name}") for name in names)
        elif kind is types.FunctionType:
            yield from (child(each) for each in (*(value.__closure__ or ()), value.__defaults__))
        elif issubclass(kind, dict):
            keys = list(itertools.islice(dict.keys(value), _NAMED_KEYS + 1))
            if len(keys) <= _NAMED_KEYS and all(type(key) is str for key in keys):
                yield from (child(item, f"[{key!r}]") for key, item in list(dict.items(value)))
            else:
                items, times = self._sampled(dict.values(value), dict.__len__(value))
                yield from (child(item, times=times) for item in items)
        elif base := next((each for each in (list, tuple, deque, set, frozenset) if issubclass(kind, each)), None):
            container: Any = base
            whole = container.__getitem__ if base in (list, tuple) else None
            items, times = self._sampled(container.__iter__(value), container.__len__(value), whole, value)
            yield from (child(item, times=times) for item in items)
        else:
            own = attributes(value)
            is_module, is_optimizer = is_a(value, "torch.nn", "Module"), is_a(value, "torch.optim", "Optimizer")
            for name, item in list(own.items()):
                if is_module and name in _MODULE_PARTS:
                    yield from _parts_of(found) if name == "_modules" else ()
                elif is_optimizer and name == "state":
                    yield child(item, part="optimizer state")
                elif not _is_slight(item):
                    yield child(item, "" if str(name).startswith("_") and not is_module else f".{name}")
            # Slots, and what a class that is written in C holds.
            named = {id(own), *map(id, own.values())}
            held = [] if is_module else [each for each in gc.get_referents(value) if id(each) not in named]
            items, times = self._sampled(held, len(held))
            yield from (child(item, times=times) for item in items if not issubclass(type(item), type))

    def _sampled(self, items: Iterable[Any], count: int, get: Any = None, whole: Any = None) -> tuple[list[Any], float]:
        """Evenly spaced items, and how many each stands for. The odd stride spans lists whose items alternate."""
        stride = count // self._sample | 1
        if get:
            found = list(get(whole, slice(None, None, stride)))
        else:
            found = list(itertools.islice(items, 0, min(count, 200_000), min(stride, 199_999 // self._sample | 1)))
        return found, count / (len(found) or 1)


def _parts_of(module: Found) -> Iterator[Found]:
    own = attributes(module.value) if is_a(module.value, "torch.nn", "Module") else {}
    for group in _MODULE_PARTS:
        for key, part in list(dict.items(own[group])) if issubclass(type(own.get(group)), dict) else ():
            step = f".{key}" if key.isidentifier() else f"[{key}]" if key.isdigit() else f"[{key!r}]"
            is_inside = module.is_inside or group != "_modules"
            if part is not None:
                name = module.name if is_inside else module.name + step
                yield Found(part, name, module.scope, module.kind, is_inside, module.times, module.depth, module)


def _is_slight(value: Any) -> bool:
    """Most attributes of a model are numbers, or empty dicts for hooks."""
    kind = type(value)
    if id(kind) in _LEAVES:
        return sys.getsizeof(value) < 10_000
    return (kind is OrderedDict or kind is dict or kind is set) and not value


def _is_skipped(kind: type) -> bool:
    module = type.__dict__["__module__"].__get__(kind)
    return issubclass(kind, _OPAQUE) or (type(module) is str and module.startswith(_TOOLS))
