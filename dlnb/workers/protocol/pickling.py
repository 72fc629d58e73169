"""cloudpickle, changed so that tensors arrive on the CPU and a class that comes back is the notebook's own."""

import importlib
import io
import marshal
import pickle
import sys
import weakref
from collections.abc import Callable
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from dlnb.workers.protocol.torch_internals import STORAGE_LOADER

_sent: weakref.WeakSet[type] = weakref.WeakSet()
_lent: dict[str, Any] = {}
# The modules that a job's return value from dlnb 0.1.0 can name, and where their contents are now.
_MOVED = {
    "dlnb.workers.pickles": __name__,
    "dlnb.pipeline.plan": "dlnb.pipeline.plans.plan",
    "dlnb.profiler.history": "dlnb.profiler.store.history",
    "dlnb.profiler.records": "dlnb.profiler.store.records",
}


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: Any) -> None:
        super().__init__(file)
        self.modules: set[str] = set()
        self.codes: list[CodeType] = []
        self.by_name: list[Any] = []  # The functions, classes and modules that the reader will import.
        self.by_value: list[Any] = []  # The functions and classes whose code is in the pickle.

    def reducer_override(self, thing: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch and type(thing) is torch.Tensor and _is_small_view(thing, torch):
            return _same, (thing.detach().clone().requires_grad_(thing.requires_grad),)
        if isinstance(thing, CodeType):  # cloudpickle drops the file name, which tracebacks need.
            return marshal.loads, (marshal.dumps(thing),)
        reduced = super().reducer_override(thing)
        if _is_special_module(thing) and reduced is NotImplemented:
            reduced = importlib.import_module, (thing.__name__,)
        if isinstance(thing, ModuleType):
            self.modules.add(thing.__name__)
            self.by_name.append(thing)
        elif isinstance(thing, type | FunctionType) and reduced is NotImplemented:
            self.modules.add(thing.__module__ or "")
            self.by_name.append(thing)
        elif isinstance(thing, type):
            _sent.add(thing)
            self.by_value.append(thing)
        elif isinstance(thing, FunctionType):
            self.codes.append(thing.__code__)
            self.by_value.append(thing)
        elif hasattr(type(thing), "cache_info"):  # A cached function is pickled by name, too.
            self.modules.add(getattr(thing, "__module__", ""))
            self.by_name.append(getattr(thing, "__wrapped__", None))
        return reduced


def _is_special_module(thing: Any) -> bool:
    """Whether this is an instance of a module subclass, like torch.backends, which cloudpickle can't pickle."""
    return type(thing) is not ModuleType and isinstance(thing, ModuleType) and sys.modules.get(thing.__name__) is thing


def _is_small_view(tensor: Any, torch: Any) -> bool:
    """Whether the tensor is a small view, for which pickle would write the whole underlying storage."""
    plain = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)
    return bool(plain and tensor.untyped_storage().nbytes() > 2 * tensor.numel() * tensor.element_size())


def _same(thing: Any) -> Any:
    return thing


def dump(thing: Any, path: Path) -> Pickler:
    """Returns the pickler, which has recorded the modules that the pickle names and the code that it holds."""
    with path.open("wb") as file:
        pickler = Pickler(file)
        pickler.dump(thing)
    return pickler


class Unpickler(pickle.Unpickler):
    def __init__(self, file: Any, on_worker: bool) -> None:
        super().__init__(file)
        self._on_worker = on_worker

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(_MOVED.get(module, module), name)
        if (module, name) == ("dlnb.profiler.history", "Track"):  # In dlnb 0.1.0 it had no `width`.
            return type(name, (found,), {"width": 0.0})
        if (module, name) == ("dlnb.pipeline.plan", "Plan"):  # In dlnb 0.1.0, `ranks` was called `seats`.
            return type(name, (found,), {"ranks": property(lambda plan: plan.seats)})
        if (module, name) == STORAGE_LOADER:
            return _storage_on_cpu
        if module.startswith("cloudpickle") and name in ("_class_setstate", "_function_setstate"):
            return lambda thing, state: self._fill(found, thing, state)
        return found

    def _fill(self, fill: Callable[[Any, Any], None], thing: Any, state: Any) -> None:
        if not self._on_worker and isinstance(thing, type) and thing in _sent:
            return  # Refilling would give the notebook's class methods that see a stale copy of its globals.
        fill(thing, state)
        if self._on_worker and thing.__module__ == "__main__" and thing.__qualname__.isidentifier():
            # Plain pickle, as in a DataLoader's processes and in torch.save, looks it up in `__main__`.
            lend(thing.__qualname__, thing)


def lend(name: str, thing: Any) -> None:
    """Adds a notebook's definition to `__main__`, unless a remote cell has bound that name to something else."""
    names = vars(sys.modules["__main__"])
    if names.get(name) is _lent.get(name) or name not in names:
        names[name] = _lent[name] = thing


def _storage_on_cpu(content: bytes) -> Any:
    import torch

    return torch.load(io.BytesIO(content), map_location="cpu", weights_only=False)


def load(path: Path, on_worker: bool = False) -> Any:
    with path.open("rb") as file:
        return Unpickler(file, on_worker).load()
