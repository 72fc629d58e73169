"""Saves what a run changes in a model outside its state_dict: attributes such as counters, and what is frozen.

Only what differs from the run's start is saved. So a resume brings back what a layer or a callback has changed, and
leaves alone what the user has set.
"""

import copy
from collections import deque
from collections.abc import Hashable, Iterator
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dlnb.core.errors import BadType
from dlnb.pipeline.common import devices
from dlnb.pipeline.common.digests import exact_digest, quick_digest
from dlnb.pipeline.common.serialization import Encoder
from dlnb.pipeline.common.torch_internals import module_hooks, non_persistent_buffers
from dlnb.pipeline.common.trees import tensors, to_device
from dlnb.pipeline.loss import builtin_losses
from dlnb.pipeline.model import attributes
from dlnb.pipeline.optim.train_state import LOSS, TrainState
from dlnb.pipeline.rng.generators import GENERATORS, get_state, set_state

_CONTAINERS = (list, dict, set, deque)
_MAX_ITEMS = 256  # Only this many items of a container are compared. A vocabulary has many more.


class LayerState:
    def __init__(self, train_state: TrainState) -> None:
        self._train_state = train_state
        self._start = self._fingerprints()
        self._hooks = {module: _hooks(module) for root in train_state.modules for module in root.modules()}
        self._trained = self._how_trained()
        self._restored: dict[str, set[str]] = {}  # By owner, the attributes that had changed before a resume.
        self._restored_weights: set[str] = set()

    def state(self) -> dict[str, Any]:
        owners, found, left_out = dict(self._owners()), dict[str, Any](), dict[str, str]()
        for path, own in self._fingerprints().items():
            owner, start = owners[path], self._start.get(path, {})
            values = dict(_values(owner))
            names = {name for name in own if own[name] != start.get(name)} | self._restored.get(path, set())
            changed = {name: values[name] for name in sorted(names) if name in values}
            if not self._train_state.model.training:  # Another cell has called eval(), which the next step undoes.
                changed.pop("training", None)
            if isinstance(owner, nn.Module) and changed and self._has_new_hooks(owner):
                # A flag may say that the hooks are installed, and a new model won't have them.
                changed = {name: v for name, v in changed.items() if type(v) is not bool or name == "training"}
            entries = {name: _entry(value) for name, value in changed.items()}
            if _is_storable(entries):
                found |= {path: {"class": type(owner).__name__, "values": entries}} if entries else {}
            elif counters := [name for name, value in changed.items() if type(value) in (int, float)]:
                left_out[path] = counters[0]  # Save none of them: a partial state may mislead.
        trained = self._how_trained()
        return {
            "attributes": found,
            "left_out": left_out,
            "frozen": [name for name, (requires_grad, _) in trained.items() if not requires_grad],
            "changed_weights": [
                name for name, how in trained.items() if how != self._trained[name] or name in self._restored_weights
            ],
        }

    def load(self, saved: dict[str, Any]) -> list[str]:
        """Returns a warning for each thing that still differs from the saved run afterwards."""
        owners, frozen = dict(self._owners()), set(saved["frozen"])
        for path, layer in saved["attributes"].items():
            if type(owners.get(path)).__name__ == layer["class"]:
                self._restored[path] = set(layer["values"])
                for name, entry in layer["values"].items():
                    _restore(owners[path], name, entry)
        self._restored_weights = set(saved["changed_weights"])
        warnings, differing = [], []
        for name, weight in self._train_state.weights.items():
            if name in self._restored_weights:
                weight.requires_grad_(name not in frozen)
            elif weight.requires_grad == (name in frozen):
                differing.append(f"{name} is {'trained' if weight.requires_grad else 'frozen'} now")
        if differing:
            warnings.append(f"Other weights are frozen than in the saved run: {differing[0]}.")
        for path, name in saved["left_out"].items():
            if hasattr(owners.get(path), name):
                warnings.append(
                    f"{path}.{name} could not be restored, since that layer also keeps an object that a checkpoint "
                    "can't hold. Return its state from get_extra_state()."
                )
        return warnings

    def before_loading(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Captures the present state, so that `load` can undo a load of `saved`."""
        owners, found = dict(self._owners()), {}
        for path, layer in saved["attributes"].items():
            values = dict(_values(owners[path])) if path in owners else {}
            found[path] = layer | {"values": {name: _entry(values[name]) for name in layer["values"] if name in values}}
        frozen = [name for name, weight in self._train_state.weights.items() if not weight.requires_grad]
        return saved | {"attributes": found, "frozen": frozen}

    def _how_trained(self) -> dict[str, tuple[bool, bool]]:
        optimized = {name for group in self._train_state.groups() for name in group}
        return {name: (weight.requires_grad, name in optimized) for name, weight in self._train_state.weights.items()}

    def _has_new_hooks(self, module: nn.Module) -> bool:
        return any(_hooks(part) != self._hooks.get(part) for part in module.modules())

    def _owners(self) -> Iterator[tuple[str, Any]]:
        """Each module by its path, and each plain object that one holds, such as a schedule or a configuration."""
        model, loss = self._train_state.model, self._train_state.loss
        seen: set[Any] = set()
        modules = [*model.named_modules(seen, "model")]
        modules += loss.named_modules(seen, LOSS) if isinstance(loss, nn.Module) else []
        yield from modules
        held = [(f"{path}.{name}", value) for path, module in modules for name, value in attributes.plain(module)]
        objects = {id(value): (path, value) for path, value in [*held, (LOSS, loss)][::-1] if _is_plain_object(value)}
        yield from objects.values()

    def _fingerprints(self) -> dict[str, dict[str, Hashable]]:
        weights = {_address(weight) for module in self._train_state.modules for weight in module.parameters()}
        return {
            path: {name: _fingerprint(value, weights, 3) for name, value in _values(owner)}
            for path, owner in self._owners()
        }


def _values(owner: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(owner, nn.Module):
        yield from attributes.plain(owner)
        # A stock loss's class weights are not saved with the weights, and a callback may set them.
        unsaved = owner._buffers if builtin_losses.is_builtin(owner) else non_persistent_buffers(owner)
        yield from ((name, owner._buffers.get(name)) for name in unsaved)
    else:  # A library's object may hold large caches, as that of an 8-bit layer does.
        yield from ((name, value) for name, value in vars(owner).items() if type(value) in (int, float, *GENERATORS))


def _is_plain_object(value: Any) -> bool:
    return hasattr(value, "__dict__") and not isinstance(value, (Tensor, nn.Module, type, ModuleType, *GENERATORS))


def _hooks(module: nn.Module) -> int:
    return sum(map(len, module_hooks(module)[:2]))


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if type(tensor.data) is Tensor and not tensor.is_sparse else id(tensor)


def _fingerprint(value: Any, weights: set[int], depth: int) -> Hashable:
    """A summary that changes when `value` does. None for weights, and for tensors that each forward pass remakes."""
    if isinstance(value, Tensor):
        plain = type(value) is Tensor and value.layout is torch.strided and not value.is_meta
        if not plain or value.requires_grad or _address(value) in weights:
            return None
        return quick_digest({0: value})
    if isinstance(value, bool | int | float | str | np.generic | torch.dtype):
        return repr(value)
    if isinstance(value, np.ndarray):
        return hash(value.tobytes())
    if type(value) in GENERATORS:
        return exact_digest(get_state(value))
    if isinstance(value, (*_CONTAINERS, tuple)) and depth:
        items = list(value.values() if isinstance(value, dict) else value)
        return len(items), *(_fingerprint(item, weights, depth - 1) for item in items[-_MAX_ITEMS:])
    return None if value is None else type(value).__name__


def _entry(value: Any) -> dict[str, Any]:
    if type(value) in GENERATORS:
        return {"generator": get_state(value)}
    value = copy.copy(value) if isinstance(value, _CONTAINERS) else value
    return {"value": value, "device": next((tensor.device for tensor in tensors(value)), devices.CPU)}


def _is_storable(entries: dict[str, Any]) -> bool:
    try:
        Encoder().encode(entries)
    except (BadType, RecursionError):
        return False
    return True


def _restore(owner: Any, name: str, entry: dict[str, Any]) -> None:
    present = getattr(owner, name, None)
    if "generator" in entry:
        if type(present) in GENERATORS:
            set_state(present, entry["generator"])
        return
    saved_on = entry["device"] if entry["device"] in devices.available() else devices.CPU
    device = next((tensor.device for tensor in tensors(present)), saved_on)
    value = to_device(entry["value"], device)
    if isinstance(present, _CONTAINERS) and isinstance(value, _CONTAINERS) and present is not value:
        present.clear()  # In place, since another layer or a callback may hold it too.
        present.extend(value) if isinstance(present, list | deque) else present.update(value)
    else:
        setattr(owner, name, value)
