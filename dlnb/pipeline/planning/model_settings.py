"""Summarises what a callback or a batch can switch on in a model, cheaply enough to compare at every step."""

import inspect
import math
from collections.abc import Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from dlnb.pipeline.common.torch_internals import module_hooks
from dlnb.pipeline.data.batch import Batch
from dlnb.pipeline.model import attributes

_NUMBERS = (int, float, np.bool_, np.integer, np.floating)
_CODE = (type, nn.Module, FunctionType, MethodType, ModuleType)
_DEPTH = 3  # As in self.config.mixup.alpha.
_LONGEST, _MOST_FIELDS = 8, 200  # A longer list or tensor, or a larger dict, holds data and not settings.


class Settings(NamedTuple):
    """The attributes of a model's layers, the variables that they read, and a batch's plain values."""

    switches: int  # A hash of the flags, strings and hooks, of what is frozen, and of which numbers are zero.
    # For each number: its attribute, its index there, and its power of two. An annealed weight thus gives a new item
    # each time it doubles, while a logged value that only wavers soon gives none.
    magnitudes: set[tuple[int, int, int]]

    @classmethod
    def of(cls, model: nn.Module, batch: Batch) -> "Settings":
        values, flags, kinds = list[Any](), list[object](), set[type[nn.Module]]()
        for module in model.modules():
            weights = [weight for weight in module._parameters.values() if weight is not None]
            flags += [module.training, any(module_hooks(module)), *(weight.requires_grad for weight in weights)]
            if not type(module).__module__.startswith("torch.nn."):
                values += (*dict(attributes.plain(module)).values(), *module._buffers.values())
                values += (weight for weight in weights if not weight.requires_grad)
                kinds.add(type(module))
        for kind in sorted(kinds, key=id):
            values += (
                *vars(kind).values(),
                *dict(attributes.variables(inspect.getattr_static(kind, "forward"))).values(),
            )
        for item in batch.keywords.values() or batch.raw:
            if isinstance(item, Tensor) and item.dim():
                flags.append((item.dtype, item.dim()))
            elif isinstance(item, (Tensor, *_NUMBERS)):
                values.append(item)
        # Layers share most of their values, such as a config, so each is read once.
        distinct = dict(zip(map(id, values), values, strict=True))
        read = {key: _summary(value) for key, value in distinct.items()}
        found = [read[id(value)] for value in values]
        magnitudes = {(place, *item) for place, (_, powers) in enumerate(found) for item in enumerate(powers)}
        return cls(hash((*flags, *(switches for switches, _ in found))), magnitudes)


def _summary(value: Any) -> tuple[int, list[int]]:
    """A hash of the switches in `value`, and the power of two of each of its numbers."""
    leaves = list(_leaves(value, _DEPTH))
    switches = [leaf if isinstance(leaf, str) else bool(leaf) for leaf in leaves]
    powers = [math.frexp(leaf)[1] for leaf in leaves if leaf and not isinstance(leaf, str | bool)]
    return hash((value is None, *switches)), powers


def _leaves(value: Any, depth: int) -> Iterator[Any]:
    """The numbers and strings in `value`."""
    if isinstance(value, (str, *_NUMBERS)):
        yield value
    elif isinstance(value, Tensor | np.ndarray):
        if math.prod(value.shape) <= _LONGEST and not getattr(value, "is_sparse", False):
            yield from _leaves(value.flatten().tolist(), 1)
    elif depth and not isinstance(value, _CODE):
        fields = value if isinstance(value, dict) else getattr(value, "__dict__", {})
        is_short_list = isinstance(value, list | tuple) and len(value) <= _LONGEST
        for item in list(value if is_short_list else fields.values() if len(fields) <= _MOST_FIELDS else ()):
            yield from _leaves(item, depth - 1)
