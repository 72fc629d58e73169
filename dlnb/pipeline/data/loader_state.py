"""Reads and restores the state that a loader, its sampler or its dataset carries from one epoch to the next."""

import copy
from collections import deque
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dlnb.core.errors import BadType
from dlnb.pipeline.common.digests import exact_digest
from dlnb.pipeline.common.serialization import Encoder
from dlnb.pipeline.data.sources import parts

_SAMPLED = 32  # How many items of a sequence are read to tell its order.


def set_epoch(source: Any, epoch: int) -> None:
    for part in _distinct(source).values():
        if callable(getattr(part, "set_epoch", None)):
            part.set_epoch(epoch)


def state_dicts(source: Any) -> dict[str, Any]:
    """Copies of the parts' states, by path. A state that can't be stored is left out: a replay may not need it."""
    found = {}
    for path, part in _stateful(source).items():
        state = part.state_dict()
        try:
            Encoder().encode(state)
        except BadType:
            continue
        found[path] = copy.deepcopy(state)
    return found


def load_state_dicts(source: Any, states: dict[str, Any]) -> bool:
    """Loads `states` into the parts whose state differs. Returns whether any did."""
    stateful, present = _stateful(source), state_dicts(source)
    differing = [key for key in states if key in present and exact_digest(states[key]) != exact_digest(present[key])]
    for path in differing:
        stateful[path].load_state_dict(copy.deepcopy(states[path]))
    return bool(differing)


def fingerprint(source: Any) -> dict[str, str]:
    """Digests of what may decide the batches and can't be restored: sequences' order, and iterables' numbers."""
    return {path: exact_digest(value) for path, value in _unrestorable(source)}


def _distinct(source: Any) -> dict[str, Any]:
    """Each part once. A loader reaches its sampler directly, and through its batch sampler too."""
    first_paths = {id(part): (path, part) for path, part in reversed(parts(source).items())}
    return dict(reversed(first_paths.values()))


def _unrestorable(source: Any) -> Iterator[tuple[str, Any]]:
    restored = _stateful(source)
    for path, part in _distinct(source).items():
        if path in restored:
            continue
        counts = hasattr(type(part), "__iter__") and not hasattr(part, "set_epoch")
        named = [(f"{path}.{name}", value) for name, value in getattr(part, "__dict__", {}).items()]
        for place, value in [(path, part), *named]:
            if isinstance(value, list | deque | np.ndarray | Tensor):
                # A list with None is a cache that fills, and changes no batch.
                if not any(item is None for item in _spread(value, _SAMPLED)):
                    yield place, _sample(value, _SAMPLED)
            elif counts and type(value) in (int, float):
                yield place, value


def _sample(value: Any, count: int) -> Any:
    """A few items at each level, since the whole may be a data set on disk."""
    if isinstance(value, Mapping):
        value = list(islice(value.values(), count))
    if not isinstance(value, list | tuple | deque | np.ndarray | Tensor):
        return value
    return [_sample(item, count // 4) for item in _spread(value, count)]


def _spread(value: Any, count: int) -> list[Any]:
    if isinstance(value, Tensor):
        places = np.linspace(0, value.numel() - 1, min(_SAMPLED, value.numel()), dtype=np.int64)
        return [] if value.is_sparse else value.take(torch.from_numpy(places).to(value.device)).tolist()
    items, length = (value.flat, value.size) if isinstance(value, np.ndarray) else (value, len(value))
    return [items[index] for index in np.linspace(0, length - 1, min(count, length), dtype=np.int64).tolist()]


def _stateful(source: Any) -> dict[str, Any]:
    return {
        path: part
        for path, part in _distinct(source).items()
        if hasattr(part, "state_dict")
        and hasattr(part, "load_state_dict")
        and not isinstance(part, nn.Module)  # A transform's weights are not a position in the data.
        # torchdata's loader starts an epoch when asked for its state. Replaying works as for any DataLoader.
        and not any(kind.__name__ == "StatefulDataLoader" for kind in type(part).__mro__)
    }
