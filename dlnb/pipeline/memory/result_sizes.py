"""The bytes that an operation will make, for those that can make far more than they are given."""

import math
from collections.abc import Callable, Iterable
from itertools import zip_longest
from typing import Any

from torch import Tensor, nn


def _broadcast(first: Iterable[int], second: Iterable[int]) -> int:
    return math.prod(map(max, zip_longest(reversed([*first]), reversed([*second]), fillvalue=1)))


def _elementwise(first: Any, second: Any, **_: Any) -> int:
    grows = isinstance(second, Tensor) and first.shape != second.shape
    return _broadcast(first.shape, second.shape) * first.element_size() if grows else 0


def _product(first: Tensor, second: Tensor, **_: Any) -> int:
    columns = second.shape[-1] if second.dim() > 1 else 1
    return _broadcast(first.shape[:-2], second.shape[:-2]) * first.shape[-2] * columns * first.element_size()


def _linear(input: Tensor, weight: Tensor, *_: Any, **__: Any) -> int:
    return math.prod(input.shape[:-1]) * len(weight) * input.element_size()


def _embedding(input: Tensor, weight: Tensor, *_: Any, **__: Any) -> int:
    return input.numel() * weight.shape[1] * weight.element_size()


def _convolution(input: Tensor, weight: Tensor, bias: Any = None, stride: Any = 1, *_: Any, **__: Any) -> int:
    step = stride ** (weight.dim() - 2) if isinstance(stride, int) else math.prod(stride)
    return int(input.nbytes // input.shape[1 - weight.dim()] * len(weight) // step)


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


def _einsum(equation: str, *operands: Any) -> int:
    operands = tuple(operands[0]) if isinstance(operands[0], list | tuple) else operands
    inputs, _, output = equation.replace(" ", "").partition("->")
    sizes = {"...": 1}
    for names, operand in zip(inputs.split(","), operands, strict=False):
        before, dots, after = names.partition("...")
        sizes |= zip(before, operand.shape, strict=False)
        sizes |= zip(after[::-1], operand.shape[::-1], strict=False)
        sizes["..."] = max(
            sizes["..."], math.prod(operand.shape[len(before) : operand.dim() - len(after)]) * bool(dots)
        )
    entries = math.prod(sizes.get(name, 1) for name in output) * (sizes["..."] if "..." in output else 1)
    return int(entries * operands[0].element_size())


def _recurrent(input: Tensor, *others: Any) -> int:
    """An LSTM or a GRU keeps each layer's gates at every time step."""
    weights = next(each for each in reversed(others) if isinstance(each, list))
    return input.nbytes // input.shape[-1] * sum(len(each) for each in weights if each.dim() == 2) // 2


ESTIMATES: dict[str, Callable[..., int]] = {
    "linear": _linear,
    "einsum": _einsum,
    "multi_head_attention_forward": _heads,
    "cdist": lambda first, second, *_, **__: _product(first, second.mT),
    "one_hot": lambda labels, num_classes: 8 * labels.numel() * num_classes,
    "repeat": lambda value, *counts: value.nbytes * math.prod(counts if isinstance(counts[0], int) else counts[0]),
    **dict.fromkeys(["lstm", "gru", "rnn_tanh", "rnn_relu"], _recurrent),
    "embedding": _embedding,
    "scaled_dot_product_attention": _attention,
    **dict.fromkeys(["conv1d", "conv2d", "conv3d"], _convolution),
    **dict.fromkeys(["matmul", "__matmul__", "mm", "bmm"], _product),
    **dict.fromkeys(["addmm", "baddbmm"], lambda _, first, second, **__: _product(first, second)),
    **dict.fromkeys(["add", "sub", "mul", "div", "__add__", "__sub__", "__mul__", "__truediv__"], _elementwise),
}
