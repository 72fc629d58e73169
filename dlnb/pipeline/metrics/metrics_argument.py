"""Checks the `metrics` argument, and computes those metrics over one validation."""

from collections.abc import Mapping
from typing import Any

import torch

from dlnb.core.errors import BadType, BadValue
from dlnb.pipeline.common.trees import to_device
from dlnb.pipeline.loss import builtin_losses
from dlnb.pipeline.metrics.concat_batches import BatchOutputs
from dlnb.pipeline.metrics.metric_functions import FunctionMetrics

_RESERVED = ("step", "epoch", "loss", "lr")  # A step's record in `run.history` uses these names.


def resolve(metrics: Any) -> dict[str, Any]:
    if metrics is None:
        return {}
    if _is_stateful(metrics) and hasattr(metrics, "items"):  # A MetricCollection.
        metrics = dict(metrics.items())
    elif _is_stateful(metrics) or isinstance(metrics, list | tuple):
        listed = metrics if isinstance(metrics, list | tuple) else [metrics]
        metrics = {getattr(metric, "__name__", type(metric).__name__): metric for metric in listed}
    if not isinstance(metrics, Mapping) or not all(callable(m) or _is_stateful(m) for m in metrics.values()):
        raise BadType("`metrics` must be {name: function(output, target)}, or hold torchmetrics objects.")
    for name in metrics.keys() & {*_RESERVED, "val_loss"}:
        raise BadValue(f"`metrics` has one named {name}, which the run's history uses. Give it another name.")
    return {str(name): metric for name, metric in metrics.items()}


def as_floats(results: Any, source: str) -> dict[str, float]:
    """Flattens `results` to floats by name. A number for each class becomes name_0, name_1 and so on."""
    if not isinstance(results, Mapping):
        raise BadType(f"{source} must return a dict of numbers; it returned a {type(results).__name__}.")
    found: dict[str, float] = {}
    for name, value in results.items():
        if getattr(value, "ndim", 0) == 1 and len(value) > 1:
            value = dict(enumerate(value))
        if isinstance(value, Mapping):
            found |= as_floats({f"{name}_{key}": item for key, item in value.items()}, source)
            continue
        try:
            found[f"val_{name}" if name in _RESERVED else str(name)] = float(value)
        except (TypeError, ValueError, RuntimeError):
            raise BadType(f"{source} gave {value!r:.60} for {name}, which must be a number.") from None
    return found


class MetricAccumulator:
    """Feeds the batches of one validation to torchmetrics objects and to plain functions."""

    def __init__(self, metrics: dict[str, Any], device: torch.device) -> None:
        self._names = list(metrics)
        self._objects = {name: metric for name, metric in metrics.items() if _is_stateful(metric)}
        functions = {name: metric for name, metric in metrics.items() if name not in self._objects}
        self._functions = FunctionMetrics(functions, device) if functions else None
        for metric in self._objects.values():
            metric.reset()

    def add(self, part: BatchOutputs) -> None:
        for metric in self._objects.values():
            device = getattr(metric, "device", "cpu")
            metric.update(*to_device((builtin_losses.logits(part.output), part.target), device))
        if self._functions:
            self._functions.add(part)

    def result(self) -> dict[str, float]:
        results = self._functions.result() if self._functions else {}
        results |= {name: metric.compute() for name, metric in self._objects.items()}
        return as_floats({name: results[name] for name in self._names if name in results}, "`metrics`")


def _is_stateful(metric: Any) -> bool:
    return all(hasattr(metric, name) for name in ("update", "compute", "reset"))
