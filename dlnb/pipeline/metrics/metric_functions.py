"""Gives a metric that is a plain function its value on the whole validation set.

The average of the batches' values is not that value for F1, AUC or any other metric that is not a mean. So the outputs
are kept and joined, and the function is called once. Where they are too large to keep, or can't be joined, the batches'
values are averaged, but only if that gives the same as joining does, on every group of batches that can be kept.
"""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from dlnb.core.errors import BadValue
from dlnb.core.units import format_size
from dlnb.machine import memory
from dlnb.pipeline.common.devices import CPU
from dlnb.pipeline.common.trees import map_tensors, tensors, to_device
from dlnb.pipeline.metrics import concat_batches
from dlnb.pipeline.metrics.concat_batches import BatchOutputs

Metric = Callable[[Any, Any], Any]

_MAX_KEPT_BYTES = 4 * 10**9


def memory_limit() -> int:
    """How many bytes of outputs to keep. Joining copies them, and the metric needs memory of its own."""
    return min(_MAX_KEPT_BYTES, memory.free_memory() // 4)


class FunctionMetrics:
    """Collects the outputs of one validation, and calls the metric functions on them."""

    def __init__(self, metrics: dict[str, Metric], device: torch.device) -> None:
        self._metrics, self._device, self._memory_limit = metrics, device, memory_limit()
        self._kept: list[BatchOutputs] = []
        self._size = 0
        self._means: dict[str, _Mean] = {}  # Empty until the outputs prove too large to keep.

    def add(self, part: BatchOutputs) -> None:
        if len(self._kept) > 1 and self._size + _size(part) > self._memory_limit:
            if not self._means:
                why = f"they take more than the {format_size(self._memory_limit)} that can be kept"
                self._means = {name: _Mean(name, metric, why) for name, metric in self._metrics.items()}
                self._memory_limit //= 8  # Later groups of batches only confirm the first group's result.
            self._average()
        # A copy, since a loader may fill the same tensors again.
        self._kept.append(map_tensors(lambda tensor: tensor.to(CPU, copy=True), part))
        self._size += _size(part)

    def result(self) -> dict[str, Any]:
        if self._means:
            self._average()
            return {name: mean.result() for name, mean in self._means.items()}
        parts = self._on_device()
        return {name: _on_whole_set(name, metric, parts) for name, metric in self._metrics.items()} if parts else {}

    def _average(self) -> None:
        parts = self._on_device()
        for mean in self._means.values():
            mean.add(parts)
        # Groups overlap by a batch. Otherwise any metric would look like a mean on groups that each hold one class.
        self._kept, self._size = self._kept[-1:], _size(self._kept[-1])

    def _on_device(self) -> list[BatchOutputs]:
        """Moves the outputs back to the model's device if they fit, since the metric may keep tensors there."""
        fits = self._device.type != "cuda" or 4 * self._size < memory.free_on(self._device)
        return [to_device(part, self._device if fits else CPU) for part in self._kept]


def _on_whole_set(name: str, metric: Metric, parts: list[BatchOutputs]) -> Any:
    if whole := _joined(metric, parts):
        return _value(metric, whole)
    mean = _Mean(name, metric, "their shapes differ, and it doesn't ignore padding")
    mean.add(parts)
    return mean.result()


class _Mean:
    """Averages a metric over batches, and checks on each group of them that joining gives the same value."""

    def __init__(self, name: str, metric: Metric, why: str) -> None:
        self._name, self._metric, self._why = name, metric, why
        self._values: list[float] = []  # The metric on each batch.
        # Each batch's weight, for each way of weighting that still gives the joined value. The likeliest way is first.
        self._counts: dict[str, list[float]] = {weighting: [] for weighting in _COUNTS}

    def add(self, parts: list[BatchOutputs]) -> None:
        values = [self._number(part) for part in parts]
        self._confirm(parts, values)
        start = 1 if self._values else 0  # Groups overlap, so a later group's first batch has been counted already.
        self._values += values[start:]
        for weighting, counts in self._counts.items():
            counts.extend(map(_COUNTS[weighting], parts[start:]))

    def result(self) -> float:
        return _average(self._values, next(iter(self._counts.values())))

    def _confirm(self, parts: list[BatchOutputs], values: list[float]) -> None:
        whole = _joined(self._metric, parts)
        try:
            if whole is None:
                parts = concat_batches.crop_to_shortest(parts)
                whole, values = concat_batches.concat(parts), [self._number(part) for part in parts]
            expected = self._number(whole)
        except (ValueError, RuntimeError, IndexError) as error:
            raise self._refusal(f"can't be tried on several batches at once ({error})") from error
        floats = [tensor.dtype for tensor in tensors(whole) if tensor.is_floating_point()]
        tolerance = max([1e-5, *(2 * torch.finfo(dtype).eps for dtype in floats)])
        averages = {weighting: _average(values, list(map(_COUNTS[weighting], parts))) for weighting in self._counts}
        self._counts = {name: self._counts[name] for name in averages if _close(averages[name], expected, tolerance)}
        if not self._counts:
            average = next(iter(averages.values()))
            raise self._refusal(
                f"is not a mean: it is {expected:.6g} on {len(parts)} batches, and {average:.6g} on average"
            )

    def _number(self, part: BatchOutputs) -> float:
        value = _value(self._metric, part)
        if isinstance(value, Mapping) or math.prod(getattr(value, "shape", ())) != 1:
            raise self._refusal("returns more than one number")
        return float(value)

    def _refusal(self, flaw: str) -> BadValue:
        return BadValue(
            f"The metric {self._name} can't be given the outputs of the whole validation set, since {self._why}. "
            f"Nor can it be averaged over the batches, since it {flaw}. Make it an object with reset(), update() and "
            "compute(), as torchmetrics does, or compute it in a `val` function."
        )


def _labelled(part: BatchOutputs, skipped: int) -> float:
    if isinstance(part.target, Tensor) and part.target.dim():
        return int((part.target[..., skipped:] != part.padding).sum())
    return part.rows


_COUNTS: dict[str, Callable[[BatchOutputs], float]] = {
    "rows": lambda part: part.rows,
    "labels": lambda part: _labelled(part, 0),
    "labels after the first": lambda part: _labelled(part, 1),  # A language model predicts the next token.
    "what the loss averages": lambda part: part.items,
}


def _average(values: list[float], counts: list[float]) -> float:
    total = sum(count * value for count, value in zip(counts, values, strict=True) if count)
    return total / sum(counts) if any(counts) else math.nan


def _close(first: float, second: float, tolerance: float) -> bool:
    return math.isclose(first, second, rel_tol=tolerance, abs_tol=1e-12) or (math.isnan(first) and math.isnan(second))


def _value(metric: Metric, part: BatchOutputs) -> Any:
    try:
        value = metric(part.output, part.target)
    except TypeError:  # NumPy, and so scikit-learn, can't read a tensor on a GPU.
        if all(tensor.device == CPU for tensor in tensors(part)):
            raise
        value = metric(*to_device((part.output, part.target), CPU))
    return value.double().mean() if isinstance(value, Tensor) and value.shape == (part.rows,) else value


def _joined(metric: Metric, parts: list[BatchOutputs]) -> BatchOutputs | None:
    """Pads batches whose shapes differ, or returns None unless that leaves the metric's value the same on each."""
    with suppress(ValueError):
        return concat_batches.concat(parts)
    try:
        longer, compared = concat_batches.pad_to_longest(parts), False
        for part, long in zip(parts, longer, strict=True):
            if _size(long) == _size(part):
                continue
            try:
                plain = _value(metric, part)
            except ValueError:  # AUC raises this for a batch that has only one class.
                continue
            torch.testing.assert_close(_value(metric, long), plain, rtol=1e-5, atol=1e-8, equal_nan=True)
            compared = True
        return concat_batches.concat(longer) if compared else None
    except (AssertionError, ValueError, RuntimeError, IndexError, KeyError):  # The metric may refuse the padding.
        return None


def _size(part: BatchOutputs) -> int:
    return sum(tensor.nbytes for tensor in tensors(part))
