"""Decides whether a list holds the parts of one item (inputs and labels), or the labels of several items."""

import enum
import sys
from collections.abc import Mapping
from functools import cached_property
from numbers import Number
from typing import Any, NamedTuple

import numpy as np

from dlnb.core.errors import BadValue
from dlnb.core.units import plural
from dlnb.kernels.api import is_tensor

_ALL = "To count them all, pass `target=lambda item: item`."
_ONE = "To count one, choose it, as with `target=-1`."


class Layout(enum.Enum):
    ITEMS = enum.auto()  # One entry for each item of the batch.
    PARTS = enum.auto()
    LABELS = enum.auto()  # Nothing but labels, such as the tokens of a text.


class Loader:
    """Finds out how a DataLoader builds its batches. It is asked only when a batch itself is ambiguous."""

    def __init__(self, source: Any) -> None:
        torch = sys.modules.get("torch")
        defaults = (torch.utils.data.default_collate, torch.utils.data.default_convert) if torch else ()
        self._source, self._collate = source, getattr(source, "collate_fn", None) if torch else None
        self.has_batches = getattr(source, "batch_sampler", None) is not None
        self.is_default = self._collate in defaults
        self.is_custom = bool(self._collate) and not self.is_default

    @cached_property
    def _item(self) -> list[Any]:
        """A list with the dataset's first item. It is empty if reading would fail, or would consume a stream."""
        try:
            dataset = self._source.dataset
            return [] if isinstance(dataset, sys.modules["torch"].utils.data.IterableDataset) else [dataset[0]]
        except Exception:
            return []

    @cached_property
    def custom_layout(self) -> Layout | None:
        """The layout of a custom `collate_fn`, judged from what it makes of a single item. None if unknown."""
        if not (self.is_custom and self.has_batches):
            return None
        if self._collate in (list, tuple):
            return Layout.ITEMS
        try:
            return Layout.ITEMS if len(self._collate([self._item[0]])) == 1 else Layout.PARTS  # type: ignore[misc]
        except Exception:
            return None

    def holds_items(self, batch: Any, where: str) -> bool:
        """Whether `batch` is a sequence of items that `collate_fn` did not stack."""
        if not (self.is_custom and type(batch) in (list, tuple) and batch):
            return False
        if type(batch) is list and all(isinstance(each, Mapping) for each in batch):
            return True
        if self.custom_layout is None and type(batch) is list and all(isinstance(each, tuple) for each in batch):
            self.custom_layout = self._layout_of_tuples(batch, where)
        return self.custom_layout is Layout.ITEMS

    def may_be_items(self, batch: tuple[Any, ...]) -> bool:
        """Whether a `collate_fn` that could not be tried, as on a stream, may have returned the items as they came."""
        is_unknown = self.is_custom and self.custom_layout is None
        return is_unknown and 1 < len(batch) == getattr(self._source, "batch_size", None) and are_alike(batch)

    def _layout_of_tuples(self, batch: list[tuple[Any, ...]], where: str) -> Layout:
        """Each tuple is either an item, or one part of all items, as list(zip(*items)) makes."""
        size = getattr(self._source, "batch_size", None)
        are_columns = len(batch) > 1 and len(set(map(len, batch))) == 1 and len(batch[0]) <= (size or sys.maxsize)
        if not (are_columns and all(len({(type(x), getattr(x, "ndim", 0)) for x in each}) == 1 for each in batch)):
            return Layout.ITEMS
        if len(batch) > (size or sys.maxsize) or len({type(each[0]) for each in batch}) > 1:
            return Layout.PARTS
        raise BadValue(f"In {where}, the tuples may be items or parts. Give a function of the batch as `target`.")

    def default_layout(self, batch: list[Any]) -> Layout | None:
        """The layout under torch's own collate, which makes a list both of tuple items and of list items."""
        if not self.is_default:
            return None
        if not self._item:
            return Layout.PARTS if len(batch) == 2 else None
        if _are_numbers(item := self._item[0]):
            return Layout.LABELS
        return Layout.PARTS if isinstance(item, tuple) else None


def has_parts(item: Any, where: str, loader: Loader | None) -> bool:
    """Whether `item` has parts, such as inputs and labels. `loader` is given if `item` is one of its batches."""
    if not (isinstance(item, list | tuple) and item):
        return False
    if loader and loader.is_default and loader.has_batches and all(isinstance(each, str) for each in item):
        return False  # torch's collate leaves a batch of strings as a sequence.
    if isinstance(item, tuple) and loader and loader.may_be_items(item):
        raise BadValue(f"{where} is a tuple of {len(item)} parts that could each be an item's labels. {_ALL} {_ONE}")
    if isinstance(item, tuple) or (loader and loader.custom_layout is Layout.PARTS):
        return True
    if _are_numbers(item):  # Such as a text's tokens.
        return False
    if not all(isinstance(each, list) for each in item) and (len(item) == 1 or not are_alike(item)):
        return True
    if layout := loader and loader.default_layout(item):
        return layout is Layout.PARTS
    raise BadValue(f"{where} is a list of {plural(len(item), 'part')} that could each be labels. {_ALL} {_ONE}")


def refuse_second_candidate(parts: Any, where: str) -> None:
    """The last part is taken for the labels. Raises if another part could be them, as in (x, y, index)."""
    last = _describe(parts[-1])
    if not last.kind or are_alike(parts):
        return
    for number, other in enumerate(map(_describe, parts[:-1])):
        # The first part is the input, which may well be whole numbers.
        if other.kind == "whole" and other.shape == last.shape and (number or last.kind == "text"):
            raise BadValue(
                f"In {where}, both part {number} and the last part could be the labels. "
                f"Choose with `target={number}` or `target=-1`."
            )


def refuse_tuple(parts: tuple[Any, ...]) -> None:
    """Raises for a tuple that may be the labels in pieces, as `split` gives them, rather than (inputs, labels)."""
    lengths = {_describe(part).shape[:1] for part in parts}
    if not is_flat(parts) and are_alike(parts) and (len(parts) > 2 or len(lengths) > 1):
        raise BadValue(
            f"`labels` is a tuple of {len(parts)} parts that look alike. To count them all, pass them in a list. {_ONE}"
        )


def is_one_batch(source: Any) -> bool:
    """Whether this list is [inputs, labels], as next(iter(loader)) is."""
    if not (isinstance(source, list) and 1 < len(source) < 10 and all(getattr(each, "ndim", 0) for each in source)):
        return False
    return len({len(each) for each in source}) == 1 and len({each.ndim for each in source}) > 1


def is_flat(values: Any) -> bool:
    """Whether it is a list or a tuple of plain numbers, or of texts."""
    if not isinstance(values, list | tuple):
        return False
    kinds = set(map(type, values))
    return all(issubclass(each, str) for each in kinds) or all(issubclass(each, Number | np.bool_) for each in kinds)


def _are_numbers(values: Any) -> bool:
    """Whether it is a list of plain numbers, or of such lists."""
    if not isinstance(values, list):
        return False
    return not isinstance(values[0], str) if values and is_flat(values) else all(map(_are_numbers, values))


def are_alike(parts: Any) -> bool:
    """Whether all could be labels of one kind."""
    first = _describe(parts[0])
    others = map(_describe, parts[1:])
    return bool(first.kind) and all((each.kind, len(each.shape)) == (first.kind, len(first.shape)) for each in others)


class _Description(NamedTuple):
    kind: str  # "whole", "text", "float" if they are whole numbers in floats, or "" for what can't be labels.
    shape: tuple[int, ...] = ()


def _describe(part: Any) -> _Description:
    try:
        if is_tensor(part):
            kind = "f" if part.is_floating_point() else "c" if part.is_complex() else "i"
        else:
            part = np.asarray(part)
            kind = part.dtype.kind
        shape = tuple(part.shape)
        # Most inputs show a fraction at once, so they need not be read to the end.
        if kind == "f" and not any((each % 1 != 0).any() for each in (part.reshape(-1)[:64], part)):
            return _Description("float", shape)
        return _Description("whole" if kind in "iub" else "text" if kind in "UT" else "", shape)
    except (ValueError, TypeError, RuntimeError):
        return _Description("")
