"""Joins the outputs and targets of several batches, so that they look like those of one large batch."""

import copy
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dlnb.pipeline.common.trees import tensors, with_tensors

IGNORED = -100  # The label that torch's losses and Hugging Face's metrics skip.


class BatchOutputs(NamedTuple):
    output: Any
    target: Any
    rows: int
    items: float  # How many items the loss averages over.
    padding: int = IGNORED  # The label that the loss skips.


def concat(parts: Sequence[BatchOutputs]) -> BatchOutputs:
    """Raises ValueError if the batches' shapes differ in anything but the number of rows."""
    if len(parts) == 1:
        return parts[0]
    output, target = _join([part.output for part in parts], parts), _join([part.target for part in parts], parts)
    return BatchOutputs(output, target, sum(part.rows for part in parts), sum(part.items for part in parts))


def pad_to_longest(parts: Sequence[BatchOutputs]) -> list[BatchOutputs]:
    """Pads integer tensors with the label that the loss skips, and other tensors with 0."""
    return _resized(parts, max)


def crop_to_shortest(parts: Sequence[BatchOutputs]) -> list[BatchOutputs]:
    return _resized(parts, min)


def _join(values: list[Any], parts: Sequence[BatchOutputs]) -> Any:
    first = values[0]
    if isinstance(first, Tensor):
        return _join_tensors(values, parts)
    if isinstance(first, Mapping) or (hasattr(first, "__dict__") and tensors(first)):
        result: Any = copy.copy(first)
        fields = values if isinstance(first, Mapping) else list(map(vars, values))
        for key in list(fields[0]):
            (result if isinstance(first, Mapping) else vars(result))[key] = _join([each[key] for each in fields], parts)
        return result
    if isinstance(first, list | tuple):
        kind: Any = getattr(first, "_make", type(first))
        if _has_one_item_per_row(values, parts):
            return kind([item for value in values for item in value])
        return kind([_join(list(column), parts) for column in zip(*values, strict=True)])
    return first


def _has_one_item_per_row(values: list[Any], parts: Sequence[BatchOutputs]) -> bool:
    """True for lists of strings or of boxes. False for a model's several outputs, which each hold all the rows."""
    pairs = [(value, part.rows) for value, part in zip(values, parts, strict=True)]
    has_rows = (any(tensor.shape[:1] == (rows,) for tensor in tensors(value)) for value, rows in pairs)
    return all(len(value) == rows for value, rows in pairs) and not all(has_rows)


def _join_tensors(values: list[Tensor], parts: Sequence[BatchOutputs]) -> Tensor:
    if not values[0].dim():  # A scalar is the model's own loss, or a term of that loss.
        weights = torch.tensor([part.items for part in parts], dtype=torch.float64, device=values[0].device)
        terms = torch.where(weights > 0, torch.stack(values) * weights, 0)
        return (terms.sum() / weights.sum()).to(values[0].dtype)
    try:
        return torch.cat(values, _axis_of_rows(values, parts))
    except RuntimeError as error:
        raise ValueError(str(error)) from None


def _axis_of_rows(values: list[Tensor], parts: Sequence[BatchOutputs]) -> int:
    """The axis is 0, or 1 for a sequence whose first axis is time."""

    def holds_rows(axis: int) -> bool:
        return all(value.shape[axis] == part.rows for value, part in zip(values, parts, strict=True))

    return int(values[0].dim() > 2 and not holds_rows(0) and holds_rows(1))


def _resized(parts: Sequence[BatchOutputs], choose: Any) -> list[BatchOutputs]:
    columns = [list(column) for column in zip(*map(tensors, parts), strict=True)]
    sizes: list[list[int | None]] = []
    for column in columns:
        own = [choose(lengths) for lengths in zip(*(tensor.shape for tensor in column), strict=True)]
        sizes.append([None if axis == _axis_of_rows(column, parts) else size for axis, size in enumerate(own)])
    resize = partial(_pad_or_crop, padding=parts[-1].padding)
    return [with_tensors(part, map(resize, tensors(part), sizes)) for part in parts]


def _pad_or_crop(tensor: Tensor, sizes: list[int | None], padding: int) -> Tensor:
    shape = [own if size is None else size for own, size in zip(tensor.shape, sizes, strict=True)]
    if shape == list(tensor.shape):
        return tensor
    result = tensor.new_full(shape, padding if tensor.is_signed() and not tensor.is_floating_point() else 0)
    common = tuple(slice(min(pair)) for pair in zip(shape, tensor.shape, strict=True))
    result[common] = tensor[common]
    return result
