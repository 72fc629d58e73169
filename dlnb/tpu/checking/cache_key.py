"""Hashes a model's structure and settings, so that a repeated check can skip the seconds that tracing takes.

Only a model made of Keras's own parts gets a key. The user's code may read anything, so it is always traced again.
"""

import enum
import hashlib
import inspect
import types
from typing import Any

import keras
import numpy as np
from keras import ops

from dlnb.tpu.keras_step import accept_model

# Attributes that don't affect the trace: values, caches, and links to other models that share a layer.
_SKIPPED = {"_value", "_tracker", "history", "_inbound_nodes", "_outbound_nodes", "_compile_config", "_jax_state"}
_SKIPPED |= {"train_function", "test_function", "predict_function", "_losses", "_loss_ids", "_distribution_strategy"}
_SKIPPED |= {"_keras_history", "_nodes", "build", "quantize", "_setattr_tracking", "_self_setattr_tracking"}


class _NotKeras(Exception):
    """The model holds an object that is not Keras's own."""


def fingerprint(model: Any) -> str | None:
    words: list[str] = [keras.backend.floatx(), str(keras.backend.epsilon()), keras.backend.image_data_format()]
    if keras.backend.backend() == "jax":
        import jax

        words.append(repr((jax.config.jax_enable_x64, jax.config.jax_default_matmul_precision)))
    seen: dict[int, tuple[int, Any]] = {}
    waiting = [model]
    try:
        while waiting:
            each = waiting.pop()
            if each is None or type(each) in (str, int, float, bool, bytes, slice):
                words.append(repr(each))
            elif id(each) in seen:
                words.append(f"@{seen[id(each)][0]}")
            else:
                seen[id(each)] = len(seen), each
                inside = _inside(each)
                words.append(f"{type(each).__qualname__} {len(inside)}")
                waiting += inside
    except _NotKeras:
        return None
    return hashlib.sha256("\0".join(words).encode("utf-8", "replace")).hexdigest()


def _inside(thing: Any) -> list[Any]:
    if isinstance(thing, dict):
        return [part for pair in thing.items() for part in pair]
    if isinstance(thing, list | tuple | set | frozenset):
        return list(thing)
    if isinstance(thing, types.FunctionType | type) and accept_model.is_keras(thing):
        cells = getattr(thing, "__closure__", None) or ()
        return [thing.__module__, thing.__qualname__, *(cell.cell_contents for cell in cells)]
    if isinstance(thing, types.ModuleType) and thing.__name__.startswith("keras."):
        return [thing.__name__]
    if isinstance(thing, types.MethodType):
        return [thing.__func__, thing.__self__]
    if isinstance(thing, inspect.Signature | enum.Enum | types.EllipsisType | np.dtype):
        return [str(thing)]
    if accept_model.is_keras(type(thing)) and hasattr(thing, "__dict__"):
        pairs = vars(thing).items()
        return [part for pair in pairs if pair[0] not in _SKIPPED and not pair[0].startswith("_self_") for part in pair]
    if isinstance(thing, np.ndarray | np.generic) or ops.is_tensor(thing):
        array = np.asarray(thing)
        return [str(array.dtype), *array.shape, hashlib.sha256(array.tobytes()).hexdigest()]
    if type(thing).__name__ == "TensorShape":
        return [str(thing)]
    raise _NotKeras
