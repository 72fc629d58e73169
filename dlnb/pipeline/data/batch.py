"""Checks a batch, cuts it into chunks (micro-batches), and joins the chunks' outputs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dlnb.core.errors import BadType, BadValue
from dlnb.pipeline.common.trees import map_tensors, tensors, with_tensors

TARGETS = ("labels", "label", "targets", "target")
_SHORTEST = 16  # Tokens.


@dataclass(frozen=True)
class Batch:
    inputs: tuple[Any, ...]
    target: Any
    rows: int
    keywords: dict[str, Any] = field(default_factory=dict)  # The items of a batch that is a mapping, labels included.
    cuttable: bool = True  # False if the rows are not the first dimension of its tensors.
    withheld: frozenset[str] = frozenset()  # The keywords that are for the loss, and that the model doesn't get.

    @classmethod
    def of(cls, raw: Any, dtype: torch.dtype, withholds: Callable[[str], bool] | None = None) -> "Batch":
        """Check `raw`. NumPy arrays in it become tensors, the floats among them of `dtype`."""

        def converted(item: Any) -> Any:
            return _from_numpy(item, dtype) if isinstance(item, np.ndarray) else item

        if isinstance(raw, Mapping):
            keywords = {name: converted(item) for name, item in raw.items()}
            target = _target(keywords)
            rows, cuttable = _rows(list(keywords.values()), target)
            return cls(
                (), target, rows, keywords, cuttable, frozenset(filter(withholds, keywords) if withholds else ())
            )
        if not isinstance(raw, tuple | list) or len(raw) < 2:
            got = type(raw).__name__ + (f" of length {len(raw)}" if isinstance(raw, tuple | list) else "")
            raise BadType(
                f"A batch must be (*inputs, target) or a mapping; got a {got}. Give `prepare`, a function from "
                "your batch to one of those, or `batch_size` if the data is a Dataset or a tuple of arrays."
            )
        *inputs, target = items = list(map(converted, raw))
        rows, cuttable = _rows(items, target)
        return cls(tuple(inputs), target, rows, {}, cuttable)

    @property
    def arguments(self) -> dict[str, Any]:
        """What the first block gets."""
        keywords = {name: value for name, value in self.keywords.items() if name not in self.withheld}
        return {"inputs": self.inputs, "keywords": keywords}

    @property
    def raw(self) -> Any:
        """The batch in the form that the user gave it."""
        return self.keywords or (*self.inputs, self.target)

    def take(self, rows: slice | list[int]) -> "Batch":
        numbers = range(self.rows)[rows] if isinstance(rows, slice) else rows
        if not self.cuttable:
            return self
        # Cut once, so that a tensor that is in the batch twice, as `labels` and `input_ids` may be, stays one tensor.
        parts = {tensor: tensor[rows] for tensor in tensors(self.raw) if self._has_rows(tensor)}

        def cut(value: Any) -> Any:
            listed = isinstance(value, tuple | list) and len(value) == self.rows
            if listed and not any(map(self._has_rows, tensors(value))):
                return type(value)(value[number] for number in numbers)  # Such as strings, one for each row.
            if type(value) is dict:
                return {key: cut(item) for key, item in value.items()}
            return map_tensors(lambda tensor: parts.get(tensor, tensor), value)

        if self.keywords:
            keywords = cut(self.keywords)
            return Batch((), _target(keywords), len(numbers), keywords, withheld=self.withheld)
        return Batch(tuple(map(cut, self.inputs)), cut(self.target), len(numbers))

    def sample_rows(self, count: int) -> "Batch":
        """`count` rows from all over the batch, since it may be sorted by length or by class."""
        return self if count >= self.rows else self.take(self.spread(count))

    def spread(self, count: int) -> list[int]:
        return [number * (self.rows - 1) // max(1, count - 1) for number in range(count)]

    def halves(self) -> tuple["Batch", "Batch"] | None:
        """The first and the second half of every sequence, if the batch holds only sequences of tokens."""
        found = tensors(self.raw)
        if not (found and self.cuttable) or {(each.shape, each.is_floating_point()) for each in found} != {
            (found[0].shape, False)
        }:
            return None
        if found[0].dim() != 2 or (middle := found[0].shape[1] // 2) < _SHORTEST:
            return None
        first, second = (map_tensors(lambda each: each[:, part], self) for part in (slice(middle), slice(middle, None)))  # noqa: B023
        return first, second

    def chunks(self, count: int, least: int = 1) -> list["Batch"]:
        """Up to `count` nearly equal pieces, each of `least` rows or more."""
        count = min(count, self.rows // least)
        if count <= 1 or not self.cuttable:
            return [self]
        size, extra = divmod(self.rows, count)
        edges = [index * size + min(index, extra) for index in range(count + 1)]
        return [self.take(slice(start, stop)) for start, stop in pairwise(edges)]

    def _has_rows(self, tensor: Tensor) -> bool:
        return tensor.shape[:1] == (self.rows,)


def join(outputs: list[Any]) -> Any:
    """Concatenates the chunks' outputs into the output for the whole batch."""
    if len(outputs) == 1:
        return outputs[0]
    if not all(tensor.dim() for tensor in tensors(outputs[0])):
        raise BadValue("an output is a single number for the whole batch")
    return with_tensors(outputs[0], map(torch.cat, zip(*map(tensors, outputs), strict=True)))


def _target(keywords: dict[str, Any]) -> Any:
    return next((keywords[name] for name in TARGETS if name in keywords), keywords)


def _rows(items: list[Any], target: Any) -> tuple[int, bool]:
    """The number of rows, and whether they are the first dimension of the tensors, so that the batch can be cut.

    That number is the target's length, or else the first tensor's. A causal mask may have another length.
    """
    found = tensors(items)
    if any(tensor.grad_fn for tensor in found):
        raise BadValue(
            "A batch was computed with gradients on, and they would stop at the model's input. "
            "Move that computation into the model, or do it under torch.no_grad()."
        )
    found = [tensor for tensor in found if tensor.dim()]
    lengths = sorted(map(len, found), key=lambda length: length == 1)
    lists = [item for item in items if isinstance(item, list | tuple)]
    if not found:  # Such as texts, which the model tokenizes itself.
        rows, cuttable = len(lists[0]) if lists else 1, False
    elif isinstance(target, Tensor) and target.dim():
        rows = len(target)
        cuttable = lengths.count(rows) > 1 or len(lengths) == 1
    elif len(lists) > 1 and len(set(lengths)) > 1 and _are_images(lists[0], len(lists[-1])):
        rows, cuttable = len(lists[0]), False
    else:
        rows, cuttable = lengths[0], True
    if not rows:
        raise BadValue("A batch has no rows.")
    return rows, cuttable and not any(_are_edges(tensor, rows) for tensor in found)


def _are_edges(tensor: Tensor, rows: int) -> bool:
    """Whether this is an adjacency matrix, or pairs of row numbers. On a GPU, one outside a chunk ends the kernel."""
    if tensor.layout is not torch.strided:
        return len(tensor) == rows
    are_pairs = tensor.dtype is torch.int64 and tensor.dim() == len(tensor) == 2 != rows and tensor.numel() > 0
    return are_pairs and rows // 2 <= int(tensor.max()) < rows


def _are_images(items: Any, count: int) -> bool:
    """Whether this lists an image for each of `count` targets, as for a detection model."""
    return len(items) == count and all(isinstance(item, Tensor) and item.dim() == 3 for item in items)


def _from_numpy(array: Any, dtype: torch.dtype) -> Tensor:
    # The copy makes read-only, reversed and big-endian arrays acceptable to torch.
    tensor = torch.from_numpy(np.array(array, dtype=array.dtype.newbyteorder("="), order="C"))
    if tensor.is_floating_point():
        return tensor.to(dtype)
    # Layers and losses want indices as int64. Bytes and flags are more often pixels and masks.
    return tensor.long() if array.dtype.kind in "iu" and array.dtype != np.uint8 else tensor
