"""Counts the labels for `%bincount`, updates its view meanwhile, and returns a `Distribution`."""

import contextlib
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np

from dlnb.core.errors import BadType, BadValue
from dlnb.core.interrupts import interrupt_safe
from dlnb.core.units import plural
from dlnb.kernels.common import arguments, bad_values, tiles
from dlnb.kernels.common.tiles import Array
from dlnb.kernels.cpu import count
from dlnb.kernels.labels.find_labels import LabelReader, StringCounts
from dlnb.kernels.labels.one_hot import OneHot
from dlnb.kernels.labels.summary import Counted, Summary
from dlnb.kernels.labels.view import View

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_CLASSES = 2**24
_PIECE = 2**22  # Values.
_INTERVAL = 0.25  # Seconds between two events.


class Distribution:
    """How labels are spread over the classes. Its arrays are tensors if the labels came from torch.

    Attributes:
        counts: For each class, in int64.
        weights: For a loss, so that each class that occurs counts the same. 0 for an empty class.
        imbalance: The commonest class's count over that of the rarest that occurs.
        empty: The numbers of the classes that never occur.
        names: Each class's name, in the order of `counts`, or None if the classes have only numbers.
    """

    def __init__(self, summary: Summary, device: Any, view: View) -> None:
        self.counts: Any = summary.counts.copy()
        self.weights: Any = summary.weights.copy()
        self.imbalance = summary.imbalance
        self.empty: list[int] = summary.empty.tolist()
        self.names: list[str] | None = None
        if summary.names is not None:
            self.names = [*summary.names, *[""] * (len(summary.counts) - len(summary.names))]
        self._live = view.live
        if device is not None:
            import torch

            self.counts = torch.from_numpy(self.counts).to(device)
            self.weights = torch.from_numpy(self.weights).float().to(device)

    def plot(self) -> "Figure":
        """The chart as a matplotlib Figure."""
        return self._live.figure()

    def __repr__(self) -> str:
        sizes = f"{plural(int(self.counts.sum()), 'label')} in {plural(len(self.counts), 'class')}"
        return f"<Distribution of {sizes}: imbalance {round(self.imbalance, 1):,.12g}, {len(self.empty):,} empty>"

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        return {**self._live.bundle(), "text/plain": repr(self)}


def distribution(
    labels: Any,
    *,
    names: Any = None,
    size: int | None = None,
    target: Any = None,
    out_of_range: str = "raise",
    progress: bool = True,
) -> Distribution:
    """Count labels and show how they are spread. The magic's help explains the arguments."""
    names = None if names is None else _names(names)
    bins = arguments.bins(0, size, out_of_range)
    size = bins.size
    if names is not None and size is not None and size < len(names):
        raise BadValue(f"`size` is {size}, but `names` has {len(names)}. Leave `size` out.")
    if (size or 0) > _MAX_CLASSES:
        raise BadValue(
            f"`size` is {size:,}, and at most {_MAX_CLASSES:,} classes can be shown. dlnb.bincount counts more."
        )
    reader = LabelReader(labels, target, numbered=size is not None or names is not None)
    counter = _LabelCounter(reader, names, size, bins.drop)
    view = View(progress)
    with _closing(view, counter, labels):
        due = time.perf_counter() + (_INTERVAL if reader.is_one_array else 0)
        for name, values in reader:
            for _ in counter.add(name, values):
                if time.perf_counter() >= due:
                    view.emit(counter.event("running"))
                    due = time.perf_counter() + _INTERVAL
        if isinstance(labels, Iterator) and not counter.done:
            raise BadValue("`labels` gave no item. A generator can be read only once, so make it again.")
        counter.one_hot_counts()  # Raises if it is unclear whether the labels are one-hot.
    return Distribution(view.latest.summary, reader.device, view)


@interrupt_safe
def _closing(view: View, counter: "_LabelCounter", labels: Any) -> Iterator[None]:
    status = "failed"
    try:
        yield
        status = "finished"
    except KeyboardInterrupt:
        status = "interrupted"
        raise
    except BadValue as error:
        if isinstance(labels, Iterator) and counter.done:  # Otherwise the next try would count only the rest.
            error.args = (f"{error} Then make the generator again, since it has been read from.",)
        raise
    finally:
        view.close(counter.event(status))


class _LabelCounter:
    def __init__(self, reader: LabelReader, names: list[str] | None, size: int | None, drop: bool) -> None:
        self._names_are_given = names is not None
        if drop and names is None and size is None:  # A data set's own classes are then the range.
            names = reader.names
            if names is None:
                raise BadValue("`out_of_range=drop` must know which labels are classes. Give `size` or `names`.")
        self._reader, self._names, self._drop = reader, names, drop
        self._size = len(names) if size is None and names is not None else size
        self._limit = "`size` is" if size is not None else "`names` has"
        self._counts = np.zeros(self._size or 0, np.int64)
        self.done = self._left_out = 0
        self._texts = StringCounts()
        self._one_hot = OneHot(reader.is_one_array or reader.unit == "batch", reader.rows_are_known)

    def add(self, name: str, values: Array | StringCounts) -> Iterable[None]:
        """Counts one item's labels. It yields after each piece, so that the caller can update the view."""
        self.done += 1
        if isinstance(values, np.ndarray):
            yield from self._add_numbers(name, values)
        else:
            self._add_texts(values)
            yield
        if self._texts and self._counts.any():
            raise BadValue(f"{name} shows that some labels are strings and some numbers. Convert them with `target`.")

    def event(self, status: str) -> Counted:
        reader, counts, names, note = self._reader, self._counts.copy(), self._names, ""
        if self._texts:
            names = reader.names or []
            names = names if self._texts.keys() <= set(names) else sorted(map(str, self._texts))
            counts = np.array([self._texts[name] for name in names] + [0] * (len(counts) - len(names)), np.int64)
        else:
            with contextlib.suppress(BadValue):
                if (by_class := self.one_hot_counts()) is not None:
                    counts, note = by_class, "These labels are one-hot, so each vector was counted as its class."
            if names is None and reader.names and len(counts) <= len(reader.names) == self._classes:
                names, counts = reader.names, np.pad(counts, (0, len(reader.names) - len(counts)))
        source = f"{reader.type_name}, {reader.found}" if reader.found else reader.type_name
        unit = "" if reader.is_one_array else reader.unit
        summary = Summary(counts, names, self._left_out)
        return Counted(summary, status, source, self.done, reader.total, unit, note)

    def one_hot_counts(self) -> Array | None:
        return self._one_hot.counts(self._classes)

    @property
    def _classes(self) -> int | None:
        """The number of classes, if the user or the Dataset gives it."""
        return self._size or len(self._reader.names or ()) or None

    def _add_texts(self, texts: StringCounts) -> None:
        self._left_out += texts.pop(None, 0)
        self._texts.update(texts)
        if self._texts and self._names_are_given:
            raise BadValue("These labels are strings, which are the class names. Leave out `names`.")
        if self._size is not None and len(self._texts) > self._size:
            raise BadValue(f"The labels have over {self._size} different strings. Leave out `size` and `out_of_range`.")

    def _add_numbers(self, name: str, values: Array) -> Iterable[None]:
        start, array = 0, np.atleast_1d(values)
        for index in tiles.cut(array.shape, _PIECE):
            piece = tiles.plain(array[index])
            if (place := self._add(piece)) is not None:
                where = bad_values.describe_entry(name, start + place, values.shape, piece[place])
                raise BadValue(f"{where}, {self._reason(piece[place])}")
            start += len(piece)
            yield
        self._one_hot.add(values, are_binary=not (self._left_out or self._counts[2:].any()))

    def _add(self, piece: Array) -> int | None:
        """Counts `piece`, unless it has a bad label. Then it returns that label's index."""
        limit = arguments.Bins(size=_MAX_CLASSES if self._size is None else self._size)
        skipped = tiles.out_of_range(piece, limit) if self._drop else piece == arguments.IGNORED
        kept = piece[~skipped] if skipped.any() else piece
        if tiles.is_float(kept) or (len(kept) and not 0 <= int(kept.min()) <= int(kept.max()) < limit.length(0)):
            wrong = (tiles.out_of_range(piece, limit) | (np.floor(piece) != piece)) & ~skipped
            if wrong.any():
                return int(wrong.argmax())
        counts = count.bincount(kept, None, arguments.Bins(), None)
        if len(counts) > len(self._counts):
            self._counts = np.pad(self._counts, (0, len(counts) - len(self._counts)))
        self._counts[: len(counts)] += counts
        self._left_out += len(piece) - len(kept)
        return None

    def _reason(self, value: Any) -> str:
        if np.isnan(value):
            return "which is not a class number. Leave out the rows that have no label, as with dropna()."
        if np.isinf(value) or np.floor(value) != value:
            return "which is not a class number. If the labels are elsewhere or need converting, say so with `target`."
        skip = f"To leave such labels out, pass `out_of_range=drop`{' and `size`' * (self._size is None)}."
        if value < 0:
            return f"but classes start at 0. {skip}"
        if self._size is None:
            return f"too large for a class. Number ids with unique(return_inverse=True). {skip}"
        return f"but {self._limit} {self._size}, for the classes up to {self._size - 1}. {skip}"


def _names(names: Any) -> list[str]:
    if isinstance(names, Mapping):
        by_name = all(isinstance(number, Integral) and isinstance(name, str) for name, number in names.items())
        # JSON turns the numbers into strings.
        keyed = {int(key) if isinstance(key, str) and key.isdecimal() else key: name for key, name in names.items()}
        numbered = {number: name for name, number in names.items()} if by_name else keyed
        if not all(isinstance(number, Integral) and int(number) < _MAX_CLASSES for number in numbered):
            raise BadType("`names` must map class numbers to names, or names to class numbers.")
        return [str(numbered.get(number, "")) for number in range(max(numbered, default=-1) + 1)]
    if isinstance(names, str) or not (isinstance(names, Sequence) or hasattr(names, "tolist")):
        raise BadType(f"`names` must be a list in the classes' order, or a dict; got a {type(names).__name__}.")
    return [str(name) for name in (names.tolist() if hasattr(names, "tolist") else names)]
