"""Computes metrics over the real rows of the whole batch. Every replica ends a step with the same totals."""

import functools
import inspect
from typing import Any

import keras
from keras import ops, tree

from dlnb.core.patches import Patches
from dlnb.tpu.keras_step import accept_model, losses, state_copy
from dlnb.tpu.keras_step.keras_internals import STEP
from dlnb.tpu.keras_step.padding import Rows, current, give_whole_batch, using_rows


def install(patches: Patches, model: Any) -> None:
    trackers = {id(each) for each in [model._loss_tracker, *getattr(model._compile_loss, "metrics", ())]}
    for metric in state_copy.find_all(model, keras.Metric):
        if not isinstance(metric, (STEP.compile_metrics, STEP.metrics_list)):
            update = _update_mean if id(metric) in trackers or type(metric) is keras.metrics.Mean else _update
            patches.put(metric, "update_state", functools.partial(_update_state, update, metric, metric.update_state))
    give_whole_batch(patches, model, "compute_metrics")
    for layer in accept_model.layers(model)[1:]:
        if layer._metrics and not isinstance(layer, keras.Model):
            patches.put(layer, "call", functools.partial(_with_own_metrics, layer, layer.call))


def _update_state(update: Any, metric: Any, plain: Any, *args: Any, **keywords: Any) -> Any:
    rows = current()
    with using_rows(None):
        return update(metric, plain, rows, *args, **keywords) if rows else plain(*args, **keywords)


def _update_mean(metric: Any, plain: Any, rows: Rows, values: Any, sample_weight: Any = None) -> Any:
    """Updates the running mean of a loss, which Keras weights by the number of rows in the batch."""
    values = ops.convert_to_tensor(values, metric.dtype)
    if len(values.shape):
        rows.refuse_padding(f"the metric {metric.name}")
        return plain(*rows.gathered((values, sample_weight))[1])
    if sample_weight is not None:
        real = rows.sum(ops.sum(rows.real))
        sample_weight = ops.cast(sample_weight, "float32") * real / rows.size
    return plain(rows.sum(values) / rows.replicas, sample_weight)


def _update(metric: Any, plain: Any, rows: Rows, *args: Any, **keywords: Any) -> Any:
    given = inspect.signature(plain).bind(*args, **keywords).arguments
    weight = _weight(metric, rows, given) if accept_model.is_keras(metric) and "y_pred" in given else None
    if weight is None:
        rows.refuse_padding(f"the metric {metric.name}")
        args, keywords = rows.gathered((args, keywords))[1]
        return plain(*args, **keywords)
    if not losses.is_rowwise(metric):
        rows, (given, weight) = rows.gathered((dict(given), weight))
    before = [each.value + 0 for each in metric.variables] if rows.collectives else []
    for variable in metric.variables if rows.collectives else ():
        variable.assign(ops.zeros(variable.shape, variable.dtype))
    plain(given["y_true"], given["y_pred"], sample_weight=weight)
    for variable, value in zip(metric.variables, before, strict=False):
        variable.assign(value + rows.sum(variable.value + 0))
    return None


def _weight(metric: Any, rows: Rows, given: dict[str, Any]) -> Any:
    """A sample weight that is 0 for padding, in the shape that this metric takes. None if no weight can do that."""
    y_true, y_pred, weight = given["y_true"], given["y_pred"], given.get("sample_weight")
    if tree.is_nested(y_pred) or not rows.is_batched(y_pred) or getattr(metric, "num_regressors", 0):
        return None
    shaped = rows.real
    if isinstance(metric, keras.metrics.MeanMetricWrapper):
        if not rows.is_batched(ops.convert_to_tensor(metric._fn(y_true, y_pred, **metric._fn_kwargs))):
            return None
        shaped = shaped if (mask := STEP.get_mask(y_pred)) is None else mask
    elif isinstance(metric, keras.metrics.IoU) and weight is None:
        labels = y_true if metric.sparse_y_true else ops.argmax(y_true, metric.axis)
        return ops.broadcast_to(rows.mask_for(labels, metric.dtype), ops.shape(labels))
    elif hasattr(metric, "thresholds") or hasattr(metric, "thresholds_distributed_evenly"):
        shaped = y_pred
    if weight is None:
        return rows.mask_for(shaped, metric.dtype)
    weight = ops.convert_to_tensor(weight, metric.dtype)
    return weight * rows.mask_for(weight) if rows.is_batched(weight) else None


def _with_own_metrics(layer: Any, call: Any, *args: Any, **keywords: Any) -> Any:
    if rows := current():
        rows.refuse_padding(f"the metrics of {layer.name}")
    return call(*args, **keywords)
