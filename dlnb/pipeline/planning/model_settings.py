"""Summarises what a callback or a batch can switch on in a model, cheaply enough to compare at every step."""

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
    """Two hashes of the attributes of a model's layers, the variables that they read, and a batch's plain values."""

    switches: int  # Flags, strings, hooks, what is frozen, and whether each number is zero.
    magnitudes: int  # Each number as a power of two, so that an annealed weight counts as new once it has doubled.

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
            values += (*vars(kind).values(), *dict(attributes.variables(kind.forward)).values())
        for item in batch.keywords.values() or batch.raw:
            if isinstance(item, Tensor) and item.dim():
                flags.append((item.dtype, item.dim()))
            elif isinstance(item, (Tensor, *_NUMBERS)):
                values.append(item)
        # Layers share most of their values, such as a config, so each is read once.
        distinct = dict(zip(map(id, values), values, strict=True))
        read = {key: cls._of_value(value) for key, value in distinct.items()}
        switches, magnitudes = zip(*map(read.__getitem__, map(id, values)), (hash(tuple(flags)), 0), strict=True)
        return cls(hash(switches), hash(magnitudes))

    @classmethod
    def _of_value(cls, value: Any) -> "Settings":
        leaves = list(_leaves(value, _DEPTH))
        switches = [leaf if isinstance(leaf, str) else bool(leaf) for leaf in leaves]
        magnitudes = [math.frexp(leaf)[1] for leaf in leaves if not isinstance(leaf, str)]
        return cls(hash((value is None, *switches)), hash(tuple(magnitudes)))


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
