"""Lets a callback use the model while the ranks hold its weights. They are fetched only if it touches them."""

import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from dlnb.pipeline.common.digests import quick_digest
from dlnb.pipeline.common.torch_internals import GRADIENT, module_hooks
from dlnb.pipeline.common.trees import tensors
from dlnb.pipeline.distributed.driver.weight_sync import WeightSync

_WITHOUT_VALUES = {"requires_grad", "requires_grad_", "shape", "dtype", "device", "numel", "size", "dim", "ndim"}


@contextmanager
def fetch_on_access(sync: WeightSync, optimizer: Optimizer, pull: Callable[[str], None]) -> Iterator[None]:
    """Fetches weights, gradients or optimizer state at their first use, and sends any changes back at the end."""
    before: dict[str, list[str]] = {}
    state = optimizer.state

    def digests(kind: str) -> list[str]:
        return [quick_digest({0: each} if kind == "values" else state.get(each, {})) for each in sync.tensors]

    def fetch(kind: str) -> None:
        if kind not in before:
            before[kind] = []
            if kind == "state" and isinstance(optimizer.state, _LazyState):
                optimizer.state = state
            with watch.paused():
                pull(kind)
                before[kind] = digests(kind) if kind != "gradients" else []

    watch, optimizer.state = _AccessWatcher(sync, fetch), _LazyState(state, fetch)
    try:
        with watch:
            yield
    finally:
        if isinstance(optimizer.state, _LazyState):
            optimizer.state = state
        if optimizer.state is not state:  # The state was replaced, as load_state_dict does.
            before.pop("state", None)
            sync.stale.discard("state")
            sync.push("state", range(len(sync.tensors)))
        for kind, earlier in before.items():
            changed = [n for n, (old, new) in enumerate(zip(earlier, digests(kind), strict=False)) if old != new]
            sync.push(kind, changed)


@contextmanager
def fetch_on_call(modules: Iterable[nn.Module], fetch: Callable[[], None]) -> Iterator[None]:
    """Fetches when a layer is called. Watching every tensor operation would slow a loader down."""
    tables, hook = [module_hooks(layer)[0] for module in modules for layer in module.modules()], _FetchHook(fetch)
    for table in tables:
        table[id(hook)] = hook
    try:
        yield
    finally:
        for table in tables:
            table.pop(id(hook), None)


class _FetchHook:
    """A forward pre-hook. Only the thread that made it may talk to the ranks, so a copy or a fork does nothing."""

    def __init__(self, fetch: Callable[[], None] | None = None) -> None:
        self._fetch, self._owner = fetch, (os.getpid(), threading.get_ident())

    def __call__(self, *_: Any) -> None:
        if self._fetch and self._owner == (os.getpid(), threading.get_ident()):
            self._fetch()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()


class _AccessWatcher(TorchFunctionMode):
    def __init__(self, sync: WeightSync, fetch: Callable[[str], None]) -> None:
        super().__init__()
        # Tensors are recognised by their storage, since the callback may have kept a view or a state_dict.
        self._addresses, self._fetch, self._paused = set(map(_address, sync.tensors)), fetch, False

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
            self._fetch("gradients" if name in GRADIENT else "values")
        return func(*args, **(kwargs or {}))


def _address(tensor: Tensor) -> int:
    with suppress(RuntimeError):
        return tensor.untyped_storage().data_ptr() or id(tensor)
    return id(tensor)


class _LazyState(defaultdict[Any, Any]):
    """Takes the place of the optimizer's state, and fetches that state at the first access."""

    def __init__(self, state: dict[Any, Any], fetch: Callable[[str], None]) -> None:
        super().__init__(dict)
        self._state, self._fetch = state, fetch


def _forwarding(name: str) -> Callable[..., Any]:
    def method(self: _LazyState, *args: Any) -> Any:
        self._fetch("state")
        return getattr(self._state, name)(*args)

    return method


for _name in "getitem setitem delitem iter len contains repr reduce_ex".split():  # noqa: SIM905
    setattr(_LazyState, f"__{_name}__", _forwarding(f"__{_name}__"))
for _name in ("get", "items", "keys", "values", "pop", "clear", "setdefault", "update", "copy"):
    setattr(_LazyState, _name, _forwarding(_name))
