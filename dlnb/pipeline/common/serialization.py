"""Encodes state as JSON plus named tensors, so that reading it back runs no code.

None, booleans, numbers, strings and lists are stored as they are. Any other value becomes {kind: content}.
"""

import math
from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dlnb.core.errors import BadType

_MAPPINGS: dict[type, str] = {dict: "dict", OrderedDict: "dict", defaultdict: "dict", Counter: "counter"}
_COLLECTIONS: dict[type, str] = {tuple: "tuple", torch.Size: "tuple", set: "set", frozenset: "set"}
TENSOR_TYPES = {  # With the names that safetensors has for them.
    torch.bool: "BOOL",
    torch.uint8: "U8",
    torch.int8: "I8",
    torch.int16: "I16",
    torch.int32: "I32",
    torch.int64: "I64",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.float32: "F32",
    torch.float64: "F64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
}


class Encoder:
    def __init__(self) -> None:
        self.met: dict[str, Tensor] = {}
        self._names: dict[object, str] = {}

    def tensors(self) -> dict[str, Tensor]:
        """The tensors that `encode` has met, as safetensors needs them: contiguous, and sharing no memory."""
        copies = {name: tensor.to("cpu").contiguous() for name, tensor in self.met.items()}
        users = Counter(tensor.untyped_storage().data_ptr() for tensor in copies.values())
        return {name: t.clone() if users[t.untyped_storage().data_ptr()] > 1 else t for name, t in copies.items()}

    def encode(self, value: Any, path: str = "") -> Any:
        kind = type(value)

        def inner(item: Any, key: object) -> Any:
            return self.encode(item, f"{path}.{key}" if path else str(key))

        if value is None or kind in (bool, int, str):
            return value
        if kind is float:
            return value if math.isfinite(value) else {"float": repr(value)}
        if kind is list:
            return [inner(item, index) for index, item in enumerate(value)]
        if kind in _MAPPINGS:
            return {_MAPPINGS[kind]: [[inner(key, key), inner(item, key)] for key, item in value.items()]}
        if kind in _COLLECTIONS:
            return {_COLLECTIONS[kind]: self.encode(list(value), path)}
        if kind is deque:
            return {"deque": [self.encode(list(value), path), value.maxlen]}
        if kind is bytes:
            return {"bytes": value.hex()}
        if kind is torch.dtype:
            return {"dtype": str(value).removeprefix("torch.")}
        if kind is torch.device:
            return {"device": str(value)}
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
            raw = self.encode(torch.from_numpy(np.frombuffer(value.tobytes(), np.uint8).copy()), path)
            return {"numpy": [raw, value.dtype.str, list(value.shape), isinstance(value, np.generic)]}
        if isinstance(value, Tensor) and (encoded := self._tensor(value.detach(), path)):
            return encoded
        raise BadType(
            f"`save` can't store {path} (of type {kind.__name__}): a checkpoint holds only tensors, numbers, strings "
            "and containers of them, so that loading it runs no code. Keep it out of that state_dict()."
        )

    def _tensor(self, tensor: Tensor, path: str) -> Any:
        if tensor.is_sparse:
            tensor = tensor.coalesce()
            return {"sparse": self.encode([tensor.indices(), tensor.values(), list(tensor.shape)], path)}
        if tensor.is_complex():
            return {"complex": self.encode(torch.view_as_real(tensor.resolve_conj()), path)}
        if tensor.layout is not torch.strided or tensor.dtype not in TENSOR_TYPES:
            return None
        if _is_wrapper(tensor) and _is_wrapper(tensor.to("cpu")):  # Such as quantized and sharded weights.
            return None
        # A tied weight is stored once.
        identity = tensor.device, tensor.data_ptr() or id(tensor), tensor.dtype, tensor.shape, tensor.stride()
        if identity not in self._names:
            while path in self.met:
                path += "_"
            self._names[identity], self.met[path] = path, tensor
        return {"tensor": self._names[identity]}


def _is_wrapper(tensor: Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def decode(value: Any, tensors: dict[str, Tensor]) -> Any:
    if isinstance(value, list):
        return [decode(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "tensor":
        return tensors[content]
    return _BUILDERS[kind](decode(content, tensors))


def _array(content: list[Any]) -> Any:
    raw, dtype, shape, scalar = content
    array = np.frombuffer(raw.numpy().tobytes(), np.dtype(dtype)).reshape(shape).copy()
    return array[()] if scalar else array


_BUILDERS: dict[str, Any] = {
    "float": float,
    "dict": dict,
    "counter": lambda pairs: Counter(dict(pairs)),
    "tuple": tuple,
    "set": set,
    "deque": lambda content: deque(*content),
    "bytes": bytes.fromhex,
    "dtype": {str(d).removeprefix("torch."): d for d in vars(torch).values() if isinstance(d, torch.dtype)}.__getitem__,
    "device": torch.device,
    "numpy": _array,
    "sparse": lambda content: torch.sparse_coo_tensor(*content, check_invariants=True),
    "complex": torch.view_as_complex,
}
