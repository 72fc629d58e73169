"""Turns what users pass as `data` or `val` into an iterable of batches."""

import random
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from dlnb.core.errors import BadType, BadValue
from dlnb.pipeline.rng.generators import GENERATORS

Collate = Callable[[list[Any]], Any]
_HELD: dict[int, tuple[Any, Any]] = {}


class Arrays:
    """Batches cut from whole arrays. Only the rows of a batch are read, so a memory map stays on disk."""

    def __init__(self, arrays: Iterable[Any], batch_size: int, generator: torch.Generator | None) -> None:
        self.arrays = [array if isinstance(array, torch.Tensor) else np.asarray(array) for array in arrays]
        self.batch_size = batch_size
        self.generator = generator

    def __len__(self) -> int:
        return -(-len(self.arrays[0]) // self.batch_size)

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        count = len(self.arrays[0])
        if self.generator is None:
            order = torch.arange(count, device="cpu")
        else:
            order = torch.randperm(count, generator=self.generator, device="cpu")
        for start in range(0, count, self.batch_size):
            rows = order[start : start + self.batch_size]
            yield tuple(array[rows if isinstance(array, torch.Tensor) else rows.numpy()] for array in self.arrays)


def batches(
    name: str, data: Any, batch_size: int | None, shuffle: torch.Generator | None, collate: Collate | None = None
) -> Iterable[Any]:
    """The argument called `name` as an iterable of batches. Data that is batched here is shuffled by `shuffle`."""
    is_indexed = hasattr(data, "__getitem__") and hasattr(data, "__len__") and not isinstance(data, str | Mapping)
    is_table = is_indexed and hasattr(data, "column_names") and hasattr(data, "with_format")  # A datasets.Dataset.
    has_rows = isinstance(data, Dataset) or is_table or (collate and is_indexed and not isinstance(data, tuple))
    if collate and not has_rows and name == "data":
        fix = "Give it to the DataLoader as collate_fn." if isinstance(data, DataLoader) else "Use `prepare` instead."
        raise BadValue(f"`collate` is for a Dataset or a list of rows, and `data` is a {type(data).__name__}. {fix}")
    if isinstance(data, IterableDataset) and (batch_size or not collate):
        return data if batch_size is None else DataLoader(data, batch_size, collate_fn=collate or _stacked)
    if has_rows:
        if batch_size is None:
            raise BadValue(f"`{name}` is a Dataset, so give `batch_size`, or pass a DataLoader.")
        # Otherwise torch would turn each row's list of tokens into a list of columns.
        data = data.with_format("torch") if is_table and not collate and data.format["type"] is None else data
        return _loader(data, batch_size, shuffle, collate)
    if _is_arrays(data):
        lengths = [len(array) for array in data]
        if len(set(lengths)) > 1:
            raise BadValue(f"The arrays of `{name}` have different lengths: {', '.join(map(str, lengths))}.")
        if batch_size is None:
            raise BadValue(f"`{name}` is a tuple of arrays, so give `batch_size`.")
        return Arrays(data, batch_size, shuffle)
    if isinstance(data, str | Mapping) or hasattr(data, "__array__") or not _is_iterable(data):
        raise BadType(
            f"`{name}` is a {type(data).__name__}. Pass an iterable of batches, such as a DataLoader, "
            "or with `batch_size` a Dataset or a tuple of arrays: (x, y)."
        )
    if batch_size is None or name == "val":  # `val` may be in batches while `data` is arrays.
        return data  # type: ignore[no-any-return]
    if is_indexed and not isinstance(data, list | tuple):
        return _loader(data, batch_size, shuffle, None)  # A dataset that doesn't derive from torch's.
    raise BadValue(
        f"`batch_size` is for a Dataset or a tuple of arrays, and `{name}` is a {type(data).__name__}, "
        "which is taken as batches. Leave `batch_size` out, or give `collate` if it lists rows."
    )


def hold(source: Any, batch: Any) -> None:
    """Keeps `batch` for `take_back`, since it can't be pushed back into the iterator `source`."""
    _HELD[id(source)] = batch, None
    try:
        weakref.finalize(source, _HELD.pop, id(source), None)
    except TypeError:  # `source` takes no weak reference. Keep it alive, so that no other object gets its id.
        _HELD[id(source)] = batch, source


def take_back(source: Any) -> list[Any]:
    return [_HELD.pop(id(source))[0]] if id(source) in _HELD else []


def length(source: Any) -> int | None:
    try:
        return len(source)
    except TypeError:
        return None


def parts(source: Any, path: str = "data", depth: int = 5) -> dict[str, Any]:
    """A loader and the samplers, datasets and transforms inside it, by paths such as "data.sampler"."""
    found = {path: source}
    for name, value in getattr(source, "__dict__", {}).items() if depth else ():
        if name in ("sampler", "batch_sampler", "dataset", "transform", "collate_fn"):
            found |= parts(value, f"{path}.{name}", depth - 1)
        elif name in ("datasets", "transforms") and isinstance(value, list):
            for number, item in enumerate(value):
                found |= parts(item, f"{path}.{name}.{number}", depth - 1)
    return found


def own_generators(source: Any) -> dict[str, Any]:
    """The random generators that the parts of `source` keep, by path."""
    return {
        f"{path}.{name}": value
        for path, part in parts(source).items()
        for name, value in getattr(part, "__dict__", {}).items()
        if isinstance(value, GENERATORS) and not isinstance(value, random.SystemRandom)
    }


def _loader(dataset: Any, batch_size: int, shuffle: torch.Generator | None, collate: Collate | None) -> Iterable[Any]:
    if length(dataset) == 0:
        return []
    return DataLoader(
        dataset, batch_size, shuffle=shuffle is not None, generator=shuffle, collate_fn=collate or _stacked
    )


def _stacked(rows: list[Any]) -> Any:
    try:
        return default_collate(rows)
    except (RuntimeError, TypeError) as error:
        error.add_note(
            "dlnb: these rows can't be stacked as they are. Give `collate`, a function that pads or converts them."
        )
        raise


def _is_iterable(data: Any) -> bool:
    return isinstance(data, Iterable) or hasattr(data, "__getitem__")


def _is_arrays(data: Any) -> bool:
    return isinstance(data, tuple | list) and len(data) > 1 and all(hasattr(item, "__array__") for item in data)
