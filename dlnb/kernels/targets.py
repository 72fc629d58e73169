"""Finds the labels in what the user has: an array, a Dataset, a DataLoader, or any iterable of items."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sized
from numbers import Number
from typing import Any

import numpy as np

from dlnb.core.errors import BadType, BadValue, suggest
from dlnb.kernels import arrays
from dlnb.kernels.api import is_tensor
from dlnb.kernels.request import IGNORED
from dlnb.kernels.tiles import Array

_KEYS = ("labels", "label", "targets", "target", "y")


class Targets:
    """Yields the labels of each item, with the words for them in an error."""

    def __init__(self, source: Any, target: Any) -> None:
        torch = sys.modules.get("torch")
        self.found = ""  # Where in an item they are.
        self.device = None  # Of the result, if that is to be tensors.
        self.names: list[str] | None = None
        self.is_text = False
        self._target = target
        if torch and isinstance(source, torch.utils.data.Dataset | torch.utils.data.DataLoader):
            self.device = torch.device("cpu")
            self.names = _class_names(source, torch.utils.data) if target is None else None
        if type(source) is tuple and target is None and len(source) > 2 and _are_alike(source):
            raise BadValue(
                f"`labels` is a tuple of {len(source)} parts that look alike. To count them all, pass them in a list. "
                "To count one, choose it, as with `target=-1`."
            )
        if torch and type(source) is torch.utils.data.TensorDataset and not callable(target):
            source = source.tensors
        collate = getattr(source, "collate_fn", None)
        self._own_batches = bool(torch and collate and collate is not torch.utils.data.default_collate)
        self.is_whole = _is_whole(source)
        self.unit = "batch" if getattr(source, "batch_sampler", None) is not None else "item"
        self.total = None if self.is_whole else _length(source)
        self._source = source
        has_items = isinstance(source, Iterable) or (self.total is not None and hasattr(source, "__getitem__"))
        is_model = torch and isinstance(source, torch.nn.Sequential)  # Its items are layers.
        if is_model or not (self.is_whole or has_items):
            raise BadType(
                f"`labels` must be an array, a list, a Dataset or a DataLoader; got a {type(source).__name__}."
            )

    def __iter__(self) -> Iterator[tuple[str, Array]]:
        source = self._source
        if self.is_whole:
            plain = isinstance(source, tuple) and _is_whole(list(source))  # Not (inputs, labels).
            yield "labels", self._array(self._pick(list(source) if plain else source, "`labels`"), "labels")
            return
        items = source if isinstance(source, Iterable) else map(source.__getitem__, range(len(source)))
        for number, item in enumerate(items):
            where = f"{self.unit} {number:,}"
            uncollated = self._own_batches and not callable(self._target) and _are_items(item)
            labels = [self._pick(each, where) for each in item] if uncollated else self._pick(item, where)
            yield f"In {where}, the target", self._array(labels, f"the target of {where}")

    def _pick(self, item: Any, where: str) -> Any:
        if callable(self._target):
            return self._target(item)
        if hasattr(item, "_asdict") and (isinstance(self._target, str) or (self._target is None and _has_key(item))):
            item = item._asdict()
        if self._target is not None:
            try:
                return item[self._target]
            except (LookupError, TypeError, ValueError):
                hint = suggest(str(self._target), map(str, item.keys())) if hasattr(item, "keys") else ""
                raise BadValue(f"`target` is {self._target!r}, but {where} has no such part.{hint}") from None
        if _has_parts(item) and not _is_named(item):
            self.found = f"the last of {len(item)} parts"
            item = item[-1]
        if _is_named(item):
            key = next((key for key in _KEYS if key in item), None)
            if key is None:
                keys = ", ".join(map(str, list(item.keys())[:12]))
                raise BadValue(f"In {where}, no key is one of {', '.join(_KEYS)}. Choose among {keys} with `target`.")
            self.found, item = repr(key), item[key]
        return item

    def _array(self, labels: Any, name: str) -> Array:
        if is_tensor(labels):
            from dlnb.kernels import devices, tensors

            tensors.check(labels, name)
            self.device = labels.device
            return devices.array(labels)
        categories = getattr(getattr(labels, "dtype", None), "categories", None)
        if self.is_whole and categories is not None and categories.dtype.kind not in "iub":
            codes = np.asarray(getattr(labels, "cat", labels).codes, np.int64)
            self.names, self.is_text = [str(each) for each in categories], True
            return np.where(codes < 0, IGNORED, codes)
        if _is_ragged(labels):
            return np.concatenate([arrays.numbers(part, name).ravel() for part in labels])
        if self.is_whole and _is_text(labels := arrays.converted(labels, name)):
            names, numbered = np.unique(labels, return_inverse=True)
            self.names, self.is_text = [str(text) for text in names], True
            return numbered
        return arrays.numbers(labels, name)


def _is_named(item: Any) -> bool:
    return isinstance(item, Mapping) or (hasattr(item, "columns") and hasattr(item, "keys"))  # Or a DataFrame.


def _has_key(item: Any) -> bool:
    return any(key in item._fields for key in _KEYS)


def _are_items(batch: Any) -> bool:
    return isinstance(batch, list) and bool(batch) and all(isinstance(each, tuple | Mapping) for each in batch)


def _are_alike(parts: tuple[Any, ...]) -> bool:
    kinds = {(getattr(part, "dtype", type(part)), getattr(part, "ndim", 1)) for part in parts}
    return not _is_whole(list(parts)) and len(kinds) == 1


def _is_ragged(labels: Any) -> bool:
    """Sequences, such as the tokens of texts, that make no rectangle."""
    if not (isinstance(labels, list | tuple) or getattr(labels, "dtype", None) == "O") or not np.iterable(labels):
        return False
    first = next(iter(labels), None)
    if not (isinstance(first, list) or getattr(first, "ndim", 0) > 0):
        return False
    return hasattr(labels, "dtype") or len({_length(each) for each in labels}) > 1


def _has_parts(item: Any) -> bool:
    """A list of plain numbers, such as a text's tokens, is labels through and through. So is a list of lists."""
    if isinstance(item, list):
        nested = all(isinstance(part, list) for part in item)
        return not nested and not isinstance(item[0], Number | np.generic | str)
    return isinstance(item, tuple) and bool(item)


def _is_whole(source: Any) -> bool:
    if isinstance(source, list):
        return not source or isinstance(source[0], Number | np.generic | str)
    return isinstance(source, tuple | range | Mapping | str | Number) or hasattr(source, "__array__")


def _is_text(array: Array) -> bool:
    return array.ndim > 0 and array.dtype.kind in "OUT" and all(isinstance(label, str) for label in array.flat)


def _length(source: Any) -> int | None:
    try:
        return len(source) if isinstance(source, Sized) else None
    except TypeError:  # A DataLoader over an iterable.
        return None


def _class_names(dataset: Any, data: Any) -> list[str] | None:
    """As torchvision's data sets have them. A transform may renumber the classes."""
    while type(dataset) in (data.DataLoader, data.Subset):
        dataset = dataset.dataset
    classes = getattr(dataset, "classes", None)
    if isinstance(classes, list | tuple) and getattr(dataset, "target_transform", None) is None:
        return [str(name) for name in classes]
    return None
