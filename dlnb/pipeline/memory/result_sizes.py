"""The bytes that an operation will make, found before it runs."""

import math
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from dlnb.pipeline.common.trees import map_tensors, tensors
from dlnb.pipeline.rng import random_ops

_FACTORIES = {"arange", "empty", "eye", "full", "linspace", "ones", "rand", "randint", "randn", "randperm", "zeros"}
# Trying these would run the user's code or print, and they make no large tensor.
_NOT_TRIED = {"__get__", "__set__", "__repr__", "__format__", "backward", "grad", "register_hook", "apply_", "map_"}
_MOST_KNOWN = 10_000
_known: dict[Hashable, int] = {}


def of(func: Any, args: Any, kwargs: dict[str, Any]) -> int:
    """Tries the operation on the meta device, where tensors have shapes and no values.

    Returns 0 if only the values can tell, as for `nonzero`, or if the operation is going to fail.
    """
    name = getattr(func, "__name__", "")
    if name in _NOT_TRIED or not (name in _FACTORIES or tensors(args) or tensors(kwargs)):
        return 0
    try:
        if (size := _known.get(key := (func, _signature(args), _signature(kwargs)))) is None:
            if len(_known) > _MOST_KNOWN:
                _known.clear()
            _known[key] = 0
            hidden = _HIDDEN[name](*args, **kwargs) if name in _HIDDEN else 0
            _known[key] = size = hidden or _on_meta(func, args, kwargs, name in _FACTORIES)
        return size
    except Exception:
        return 0


def _signature(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, dict | tuple | list):
        return tuple(map(_signature, value.items() if isinstance(value, dict) else value))
    return (
        repr(value)
        if isinstance(value, slice | float | torch.dtype)
        else value
        if isinstance(value, int | str)
        else type(value)
    )


def _on_meta(func: Any, args: Any, kwargs: dict[str, Any], is_factory: bool) -> int:
    def like(tensor: Tensor) -> Tensor:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

    with torch.no_grad(), random_ops.random_operators(None):
        args, kwargs = map_tensors(
            like, (args, kwargs | {"device": "meta"} if is_factory or "device" in kwargs else kwargs)
        )
        given = {id(tensor.untyped_storage()) for tensor in tensors((args, kwargs))}
        made = [tensor.untyped_storage() for tensor in tensors(func(*args, **kwargs))]
        return max((storage.nbytes() for storage in made if id(storage) not in given), default=0)


def _attention(query: Tensor, key: Tensor, value: Any, attn_mask: Any = None, dropout_p: float = 0, **_: Any) -> int:
    """On a CPU, attention holds all its scores only if it has dropout."""
    holds_scores = dropout_p and query.device.type == "cpu"
    return math.prod(query.shape[:-1]) * key.shape[-2] * query.element_size() if holds_scores else 0


def _heads(query: Tensor, key: Tensor, value: Any, width: int, heads: int, *others: Any, **options: Any) -> int:
    """For `multi_head_attention_forward`, whose inputs have the time first."""
    holds_scores = options.get("need_weights", True) or (others[5] and options.get("training", True))
    return query.nbytes // width * heads * len(key) if holds_scores else 0


def in_transformer(layer: nn.Module, value: Tensor) -> int:
    """The largest tensor in one of torch's transformer modules, in eval mode."""
    attention = next((part for part in layer.modules() if isinstance(part, nn.MultiheadAttention)), None)
    if attention is None or value.is_nested or value.dim() != 3:
        return 0
    widths = [part.out_features for part in layer.modules() if isinstance(part, nn.Linear)]
    scores = attention.num_heads * value.shape[attention.batch_first]
    return int(value.nbytes // value.shape[-1] * max(scores, *widths))


def _recurrent(input: Tensor, *others: Any) -> int:
    """An LSTM or a GRU keeps each layer's gates at every time step."""
    weights = next(each for each in reversed(others) if isinstance(each, list))
    return input.nbytes // input.shape[-1] * sum(len(each) for each in weights if each.dim() == 2) // 2


# These hold larger tensors than they return.
_HIDDEN: dict[str, Callable[..., int]] = {
    "scaled_dot_product_attention": _attention,
    "multi_head_attention_forward": _heads,
    **dict.fromkeys(["lstm", "gru", "rnn_tanh", "rnn_relu"], _recurrent),
}
