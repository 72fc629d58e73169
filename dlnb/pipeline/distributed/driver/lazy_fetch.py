"""Lets a callback use the model while its weights are with the ranks. Only one that touches them pays for them."""

import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from dlnb.pipeline.common.digests import digest_of
from dlnb.pipeline.common.torch_internals import module_hooks
from dlnb.pipeline.common.trees import tensors
from dlnb.pipeline.distributed.driver.weight_sync import Mirror

_WITHOUT_VALUES = {"requires_grad", "requires_grad_", "shape", "dtype", "device", "numel", "size", "dim", "ndim"}


@contextmanager
def lent(mirror: Mirror, optimizer: Optimizer, pull: Callable[[str], None]) -> Iterator[None]:
    before: dict[str, list[str]] = {}
    state = optimizer.state

    def digests(kind: str) -> list[str]:
        return [digest_of({0: each} if kind == "values" else state.get(each, {})) for each in mirror.tensors]

    def fetch(kind: str) -> None:
        if kind not in before:
            before[kind] = []
            if kind == "state" and isinstance(optimizer.state, _Asked):
                optimizer.state = state
            with watch.paused():
                pull(kind)
                before[kind] = digests(kind) if kind != "gradients" else []

    watch, optimizer.state = _Watch(mirror, fetch), _Asked(state, fetch)
    try:
        with watch:
            yield
    finally:
        if isinstance(optimizer.state, _Asked):
            optimizer.state = state
        if optimizer.state is not state:  # As by load_state_dict.
            before.pop("state", None)
            mirror.behind.discard("state")
            mirror.push("state", range(len(mirror.tensors)))
        for kind, earlier in before.items():
            changed = [n for n, (old, new) in enumerate(zip(earlier, digests(kind), strict=False)) if old != new]
            mirror.push(kind, changed)


@contextmanager
def on_call(modules: Iterable[nn.Module], fetch: Callable[[], None]) -> Iterator[None]:
    """Sees only calls of layers, since watching every operation would slow a loader down."""
    tables, hook = [module_hooks(layer)[0] for module in modules for layer in module.modules()], _Called(fetch)
    for table in tables:
        table[id(hook)] = hook
    try:
        yield
    finally:
        for table in tables:
            table.pop(id(hook), None)


class _Called:
    """Only the thread that made it may talk to the ranks, and so no copy and no loader's process."""

    def __init__(self, fetch: Callable[[], None] | None = None) -> None:
        self._fetch, self._owner = fetch, (os.getpid(), threading.get_ident())

    def __call__(self, *_: Any) -> None:
        if self._fetch and self._owner == (os.getpid(), threading.get_ident()):
            self._fetch()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()


class _Watch(TorchFunctionMode):
    def __init__(self, mirror: Mirror, fetch: Callable[[str], None]) -> None:
        super().__init__()
        # By memory, since the callback may have kept a view or a state_dict.
        self._addresses, self._fetch, self._paused = set(map(_address, mirror.tensors)), fetch, False

    @contextmanager
    def paused(self) -> Iterator[None]:
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        name = func.__self__.__name__ if name in ("__get__", "__set__") else name
        reads_values = not self._paused and name not in _WITHOUT_VALUES
        if reads_values and not self._addresses.isdisjoint(map(_address, tensors((args, kwargs)))):
            self._fetch("gradients" if name in ("grad", "_grad") else "values")
        return func(*args, **(kwargs or {}))


def _address(tensor: Tensor) -> int:
    with suppress(RuntimeError, NotImplementedError):
        return tensor.untyped_storage().data_ptr() or id(tensor)
    return id(tensor)


class _Asked(defaultdict[Any, Any]):
    """Stands for the optimizer's state until something looks into it."""

    def __init__(self, state: dict[Any, Any], fetch: Callable[[str], None]) -> None:
        super().__init__(dict)
        self._state, self._fetch = state, fetch


def _passing_on(name: str) -> Callable[..., Any]:
    def method(self: _Asked, *args: Any) -> Any:
        self._fetch("state")
        return getattr(self._state, name)(*args)

    return method


for _name in "getitem setitem delitem iter len contains repr reduce_ex".split():  # noqa: SIM905
    setattr(_Asked, f"__{_name}__", _passing_on(f"__{_name}__"))
for _name in ("get", "items", "keys", "values", "pop", "clear", "setdefault", "update", "copy"):
    setattr(_Asked, _name, _passing_on(_name))
