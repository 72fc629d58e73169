"""Skip connections between the layers of a Sequential, with the interface of torchgpipe."""

import threading
import uuid
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from torch import Tensor, nn

from dlnb.core.errors import BadType, BrokenRule

__all__ = ["Namespace", "pop", "skippable", "stash", "verify_skippables"]
__dir__ = __all__.copy


class Namespace:
    """Keeps skips of the same name apart: `Layer().isolate(Namespace())`."""

    def __init__(self) -> None:
        self._key = uuid.uuid4()  # Not id(self), so that a copy in another process is equal.

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Namespace) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


Skips = dict[tuple[Namespace | None, str], Tensor | None]


class _InFlight(threading.local):
    def __init__(self) -> None:
        self.skips: Skips = {}


_HERE = _InFlight()


@dataclass(frozen=True, eq=False)
class stash:
    """`yield stash(name, tensor)` sends a tensor to a later layer."""

    name: str
    tensor: Tensor | None


@dataclass(frozen=True)
class pop:
    """`tensor = yield pop(name)` receives what an earlier layer stashed."""

    name: str


class Skippable(nn.Module):
    """The base of the classes that `skippable` returns. The user's own layer is the attribute `module`."""

    module_cls: ClassVar[type[nn.Module]]
    stashable_names: ClassVar[frozenset[str]]
    poppable_names: ClassVar[frozenset[str]]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        self.module = self.module_cls(*args, **kwargs)
        self.namespaces: dict[str, Namespace] = {}

    def isolate(self, ns: Namespace, *, only: Iterable[str] | None = None) -> Self:
        """Put this layer's skips, or `only` those named, into `ns`."""
        self.namespaces |= dict.fromkeys(self.stashable_names | self.poppable_names if only is None else only, ns)
        return self

    def forward(self, value: Any) -> Any:
        if missing := sorted(name for name in self.poppable_names if self._key(name) not in _HERE.skips):
            raise BrokenRule(f"'{missing[0]}' has not been stashed. Put a layer that stashes it before this one.")
        to_pop = {name: _HERE.skips.pop(self._key(name)) for name in self.poppable_names}
        to_pass_on: dict[str, Tensor | None] = {}
        output = self.module(value)
        if isinstance(output, Generator):
            output = self._run_generator(output, to_pop, to_pass_on)
        for verb, names in [("stashed", self.stashable_names - to_pass_on.keys()), ("popped", to_pop.keys())]:
            if names:
                raise BrokenRule(f"'{min(names)}' is declared by {type(self).__name__}, so it must be {verb}.")
        _HERE.skips.update({self._key(name): tensor for name, tensor in to_pass_on.items()})
        return output

    def _run_generator(
        self, steps: Generator[Any, Any, Any], to_pop: dict[str, Any], to_pass_on: dict[str, Any]
    ) -> Any:
        answer = None
        while True:
            try:
                command = steps.send(answer)
            except StopIteration as end:
                return end.value
            if not isinstance(command, stash | pop):
                raise BadType(f"A skippable layer may yield only stash(...) and pop(...); got {command!r:.60}.")
            if command.name not in (self.stashable_names if isinstance(command, stash) else to_pop):
                verb = type(command).__name__
                raise BrokenRule(f"'{command.name}' has not been declared: add it to @skippable({verb}=[...]).")
            if isinstance(command, stash):
                to_pass_on[command.name], answer = command.tensor, None
            else:
                answer = to_pop.pop(command.name)

    def _key(self, name: str) -> tuple[Namespace | None, str]:
        return self.namespaces.get(name), name


def skippable(stash: Iterable[str] = (), pop: Iterable[str] = ()) -> Callable[[type[nn.Module]], type[Skippable]]:
    """A class decorator for a layer whose forward yields `stash` and `pop` with these names."""
    names = {"stashable_names": frozenset(stash), "poppable_names": frozenset(pop)}

    def decorate(layer: type[nn.Module]) -> type[Skippable]:
        return type(layer.__name__, (Skippable,), {"module_cls": layer, "__module__": layer.__module__, **names})

    return decorate


def verify_skippables(module: nn.Sequential) -> None:
    """Raise TypeError unless each skip is stashed once, and popped once by a later layer."""
    stashed, popped, problems = Counter[Any](), Counter[Any](), []
    for place, layer in module._modules.items():
        if isinstance(layer, Skippable):
            for key in map(layer._key, sorted(layer.poppable_names)):
                popped[key] += 1
                if popped[key] > 1 or not stashed[key]:
                    problems.append(f"layer {place} pops '{key[1]}' {'again' if stashed[key] else 'before any stash'}")
            for key in map(layer._key, sorted(layer.stashable_names)):
                stashed[key] += 1
                if stashed[key] > 1:
                    problems.append(f"layer {place} stashes '{key[1]}' again")
    problems += [f"no layer pops '{key[1]}'" for key in stashed if not popped[key]]
    if problems:
        raise BadType(f"The skips don't pair up: {'; '.join(problems)}. To use a name twice, isolate() each pair.")


@contextmanager
def carrying(skips: Skips) -> Iterator[Skips]:
    """Inside, this thread's layers stash into `skips` and pop from it."""
    outer, _HERE.skips = _HERE.skips, skips
    try:
        yield skips
    finally:
        _HERE.skips = outer
