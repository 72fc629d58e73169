"""Finds the labels in what the user has: an array, a Dataset, a DataLoader, or any iterable of items."""

import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sized
from numbers import Number
from typing import Any

import numpy as np

from dlnb.core.errors import BadType, BadValue, suggest
from dlnb.kernels.api import is_tensor
from dlnb.kernels.common.arguments import IGNORED
from dlnb.kernels.common.tiles import Array
from dlnb.kernels.dispatch import numpy_inputs
from dlnb.kernels.labels import batch_parts

_KEYS = ("labels", "label", "targets", "target", "y")
StringCounts = Counter[str | None]  # How often each string occurs. None is a Categorical's missing value.


class LabelReader:
    """Iterates over a source. For each item it yields a name for error messages, and the item's labels."""

    def __init__(self, source: Any, target: Any, numbered: bool) -> None:
        """With `numbered`, the user has said which numbers the classes have."""
        torch = sys.modules.get("torch")
        self.type_name = type(source).__name__
        self.found = ""  # Where in an item the labels were found, for the view.
        self.device = None  # The result's device, or None if the result is NumPy arrays.
        self.names: list[str] | None = None  # The class names, if the source has any.
        self._target, self._numbered = target, numbered
        self._parts = 0  # The number of parts in the first item.
        is_from_torch = bool(torch and isinstance(source, torch.utils.data.Dataset | torch.utils.data.DataLoader))
        if torch and is_from_torch:
            self.device = torch.device("cpu")
            self.names = _class_names(source, torch.utils.data) if target is None else None
        if type(source) is tuple and target is None and source:
            batch_parts.refuse_tuple(source)
        if torch and type(source) is torch.utils.data.TensorDataset and not callable(target):
            source = source.tensors
        elif not callable(target) and batch_parts.is_one_batch(source):
            source = tuple(source)
        self._loader = batch_parts.Loader(source)
        self.is_one_array = _is_one_array(source)
        self.unit = "batch" if self._loader.has_batches else "item"
        self.rows_are_known = self.is_one_array or is_from_torch  # Another iterable may give batches, or single items.
        self.total = None if self.is_one_array else _length(source)
        self._source = source
        has_items = isinstance(source, Iterable) or (self.total is not None and hasattr(source, "__getitem__"))
        is_model = torch and isinstance(source, torch.nn.Sequential)  # Its items are layers.
        if is_model or not (self.is_one_array or has_items) or isinstance(source, str):
            raise BadType(f"`labels` must be an array, a list, a Dataset or a DataLoader; got a {self.type_name}.")

    def __iter__(self) -> Iterator[tuple[str, Array | StringCounts]]:
        source = self._source
        if self.is_one_array:
            plain = isinstance(source, list | tuple) and _is_one_array(list(source))  # Not (inputs, labels).
            labels = source if plain and self._target is None else self._pick(source, "`labels`")
            yield "labels", self._read(labels, "labels")
            return
        items = source if isinstance(source, Iterable) else map(source.__getitem__, range(len(source)))
        for number, item in enumerate(items):
            where = f"{self.unit} {number:,}"
            if not callable(self._target) and self._loader.holds_items(item, where):
                labels = [self._pick(each, f"an item of {where}") for each in item]
            else:
                labels = self._pick(item, where, self._loader)
            yield f"In {where}, the target", self._read(labels, f"the target of {where}")

    def _pick(self, item: Any, where: str, loader: batch_parts.Loader | None = None) -> Any:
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
        if batch_parts.has_parts(item, where[0].upper() + where[1:], loader):
            item = self._last_part(item, where)
        if isinstance(item, list | tuple) and item and all(map(_is_named, item)):  # As for object detection.
            return [self._under_key(each, where) for each in item]
        return self._under_key(item, where) if _is_named(item) else item

    def _last_part(self, item: Any, where: str) -> Any:
        if not self._parts:
            batch_parts.refuse_second_candidate(item, where)
        elif len(item) != self._parts:
            raise BadValue(
                f"The first {self.unit} has {self._parts} parts and {where} has {len(item)}, so the last part may not "
                "be the labels. Say where they are with `target`. To count all parts, pass `target=lambda item: item`."
            )
        self._parts, self.found = len(item), f"the last of {len(item)} parts"
        return item[-1]

    def _under_key(self, item: Any, where: str) -> Any:
        key = next((key for key in _KEYS if key in item), None)
        if key is None:
            keys = ", ".join(map(str, list(item.keys())[:12]))
            raise BadValue(f"In {where}, no key is one of {', '.join(_KEYS)}. Choose among {keys} with `target`.")
        self.found = repr(key)
        return item[key]

    def _read(self, labels: Any, name: str) -> Array | StringCounts:
        if hasattr(getattr(labels, "dtype", None), "categories"):
            return self._categorical(getattr(labels, "array", labels))
        array = self._array(labels, name)
        if _is_text(array):
            return StringCounts(map(str, array.flat))
        is_one_object = array.dtype.kind == "O" and not array.ndim  # The error then names its type.
        return numpy_inputs.numbers(labels if is_one_object else array, name)

    def _categorical(self, labels: Any) -> Array | StringCounts:
        categories, codes = np.asarray(labels.categories), np.asarray(labels.codes, np.int64)
        if categories.dtype.kind in "iub" and (self._numbered or _are_class_numbers(categories)):
            if not self._numbered:
                self.names = [str(number) for number in range(int(categories.max(initial=0)) + 1)]
            return np.append(categories.astype(np.int64), IGNORED)[codes]
        names = [str(each) for each in labels.categories]
        self.names = self.names or names
        counts = np.bincount(codes + 1, minlength=len(names) + 1).tolist()  # A missing value has the code -1.
        return StringCounts(dict(zip([None, *names], counts, strict=True)))

    def _array(self, labels: Any, name: str) -> Array:
        if is_tensor(labels):
            from dlnb.kernels.common import as_numpy
            from dlnb.kernels.dispatch import torch_inputs

            torch_inputs.check(labels, name)
            self.device = labels.device
            return as_numpy.array(labels)
        if _is_nested(labels):
            pieces = [piece for each in labels if (piece := self._array(each, name)).size] or [np.zeros(0, np.int64)]
            if len({piece.dtype.kind in "OUT" for piece in pieces}) > 1:  # NumPy would make texts of the numbers.
                pieces = [piece.astype(object) for piece in pieces]
            if len({piece.shape for piece in pieces}) > 1:
                return np.concatenate([piece.ravel() for piece in pieces])
            # If each item has a list, torch's collate makes a list of tensors that each run over the batch.
            return np.stack(pieces, int(self._loader.is_default and self.unit == "batch" and pieces[0].ndim > 0))
        array = numpy_inputs.converted(labels, name)
        # NumPy has turned any numbers and NaNs among the strings into strings, so read the list again.
        return np.array(labels, object) if array.dtype.kind == "U" and isinstance(labels, list | tuple) else array


def _are_class_numbers(categories: Array) -> bool:
    """Whether the categories count from 0 with few gaps, as labels that are ready for a loss do."""
    used = categories[categories != IGNORED].astype(np.int64)
    return bool(len(used) and used.min() == 0 and used.max() < 2 * len(used))


def _is_named(item: Any) -> bool:
    """Whether its parts have names, as in a dict or a DataFrame."""
    return isinstance(item, Mapping) or (hasattr(item, "columns") and hasattr(item, "keys"))


def _has_key(item: Any) -> bool:
    return any(key in item._fields for key in _KEYS)


def _is_nested(labels: Any) -> bool:
    """Whether it holds sequences, such as masks or the tokens of texts. They need not make a rectangle."""
    if not (isinstance(labels, list | tuple) or getattr(labels, "dtype", None) == "O") or not np.iterable(labels):
        return False
    first = next(iter(labels), None)
    is_array = hasattr(first, "__array_interface__") and not isinstance(first, np.generic)
    return isinstance(first, list | tuple) or is_array or is_tensor(first)


def _is_one_array(source: Any) -> bool:
    if isinstance(source, list):
        return not source or isinstance(source[0], Number | np.generic | str)
    return isinstance(source, tuple | range | Mapping | str | Number) or hasattr(source, "__array__")


def _is_text(array: Array) -> bool:
    return array.dtype.kind in "OUT" and all(isinstance(label, str) for label in array.flat)


def _length(source: Any) -> int | None:
    try:
        return len(source) if isinstance(source, Sized) else None
    except TypeError:  # A DataLoader over an iterable.
        return None


def _class_names(dataset: Any, data: Any) -> list[str] | None:
    """The dataset's `classes`, as in torchvision. None with a `target_transform`, which may renumber the classes."""
    while type(dataset) in (data.DataLoader, data.Subset):
        dataset = dataset.dataset
    classes = getattr(dataset, "classes", None)
    if isinstance(classes, list | tuple) and getattr(dataset, "target_transform", None) is None:
        return [str(name) for name in classes]
    return None
