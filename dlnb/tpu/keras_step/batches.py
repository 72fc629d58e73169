"""Reads the user's data as batches of NumPy arrays, through Keras's own data adapters."""

import itertools
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from keras import tree

from dlnb.core.errors import BadType, BadValue
from dlnb.tpu.keras_step import host_layers
from dlnb.tpu.keras_step.keras_internals import DATA
from dlnb.tpu.keras_step.step import leaves, map_leaves, row_count


class BatchSource:
    def __init__(self, data: tuple[Any, Any, Any], batch_size: int | None, steps: int | None, **options: Any) -> None:
        """`data` is x, y and the sample weights. `options` are shuffle and class_weight."""
        x, y, weights = (arrays(part) for part in data)
        self._texts: dict[int, Any] = {}
        if _is_arrays(x):
            # The adapter accepts no strings, so it gets row numbers, for which `_pass` puts the strings back.
            flat = tree.flatten(x)
            self._texts = {n: each for n, each in enumerate(flat) if each is not None and host_layers.is_text(each)}
            x = tree.pack_sequence_as(x, [np.arange(len(a)) if n in self._texts else a for n, a in enumerate(flat)])
        elif not hasattr(x, "__iter__") and not hasattr(x, "__getitem__"):
            raise BadType(f"`x` must be arrays, a dict of them or a tf.data.Dataset; got a {type(x).__name__}.")
        elif not hasattr(x, "shape"):
            options["shuffle"] = options.get("shuffle", False) and hasattr(x, "on_epoch_end")
        self._adapter = DATA.adapter(x, y, weights, batch_size, steps, **options)
        self._steps = steps
        self._open: Iterator[tuple[Any, ...]] = iter(())
        self.count: int | None = steps or self._adapter.num_batches
        self.size = 0  # The rows of the largest batch so far.

    def rewind(self) -> None:
        self._open = iter(())

    def epoch(self) -> Iterator[tuple[Any, ...]]:
        """One epoch's batches. If `steps` was given, each epoch continues where the last one ended."""
        if self._steps is None:
            yield from self._pass()
            return
        given = 0
        for _ in range(2):
            for batch in itertools.islice(self._open, self._steps - given):
                given += 1
                yield batch
            if given:
                break
            self._open = self._pass()
        if given < self._steps:
            warnings.warn(f"The data ended after {given} of {self._steps} steps. Use dataset.repeat().", stacklevel=2)

    def _pass(self) -> Iterator[tuple[Any, ...]]:
        self._adapter.on_epoch_begin()
        for given in self._adapter.get_numpy_iterator():
            batch = tuple(given) if isinstance(given, tuple | list) else (given,)
            if self._texts:
                flat = [self._texts[n][a] if n in self._texts else a for n, a in enumerate(tree.flatten(batch[0]))]
                batch = (tree.pack_sequence_as(batch[0], flat), *batch[1:])
            if len({np.shape(each)[:1] for each in leaves(batch)}) > 1 or not np.ndim(leaves(batch)[0]):
                shapes = ", ".join(str(np.shape(each)) for each in leaves(batch))
                raise BadValue(f"A batch's arrays differ in length: {shapes}. Did you call dataset.batch(size)?")
            self.size = max(self.size, row_count(batch))
            yield batch
        self._adapter.on_epoch_end()


def arrays(part: Any) -> Any:
    """Converts tensors, tables and lists to NumPy arrays. A dataset is returned as it is."""
    if isinstance(part, list | tuple) and part and isinstance(part[0], str | bytes | int | float):
        return np.array(part, object if isinstance(part[0], str | bytes) else None)
    if isinstance(part, dict):
        return {name: arrays(each) for name, each in part.items()}
    if isinstance(part, list | tuple):
        return tuple(map(arrays, part)) if isinstance(part, tuple) else list(map(arrays, part))
    if not hasattr(part, "__array__"):
        return part
    array = np.asarray(part)
    return array.astype("float32") if array.dtype == object and array.size and not host_layers.is_text(array) else array


def split_validation(data: tuple[Any, Any, Any], share: float) -> tuple[Any, Any]:
    """Splits the data into training and validation parts. As in Keras, the last rows are for validation."""
    data = arrays(data)
    if not _is_arrays(data[0]):
        raise BadValue("`validation_split` works only with arrays. With a dataset, pass `validation_data`.")
    cut = int(row_count(data) * (1 - share))
    if not 0 < cut < row_count(data):
        raise BadValue(f"`validation_split` is {share}, which leaves one part of {row_count(data)} rows empty.")
    return map_leaves(lambda each: each[:cut], data), map_leaves(lambda each: each[cut:], data)


def _is_arrays(x: Any) -> bool:
    return isinstance(x, np.ndarray | dict | list | tuple) and all(isinstance(each, np.ndarray) for each in leaves(x))
