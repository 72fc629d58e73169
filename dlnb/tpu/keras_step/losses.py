"""Computes losses and BatchNorm statistics over the real rows of the whole batch, however it is padded and sliced.

Each replica's loss is scaled so that the mean over replicas is the batch's loss. Their gradients are then averaged.
"""

import functools
from typing import Any

import keras
from keras import ops, tree

from dlnb.core.patches import Patches
from dlnb.tpu.keras_step import accept_model
from dlnb.tpu.keras_step.keras_internals import STEP
from dlnb.tpu.keras_step.padding import Rows, current, give_whole_batch, using_rows


def install(patches: Patches, model: Any) -> None:
    plain = keras.Loss.__call__

    def call(loss: Any, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        rows = current()
        with using_rows(None):
            if rows and loss.reduction not in (None, "none"):
                return _loss(loss, rows, y_true, y_pred, sample_weight)
            if rows and not accept_model.overrides(model, "train_step", "compute_loss"):
                rows.limits.no_slices = f"the loss {loss.name}, which has no reduction,"
                rows.refuse_padding(rows.limits.no_slices)
            return plain(loss, y_true, y_pred, sample_weight)

    patches.put(keras.Loss, "__call__", call)
    for name in ("scale_loss_for_distribution", "unscale_loss_for_distribution"):
        patches.put(STEP.reductions, name, lambda value: value)
    give_whole_batch(patches, model, "compute_loss")
    for layer in accept_model.layers(model):
        patches.put(layer, "add_loss", functools.partial(_add_loss, layer, layer.add_loss))
        if isinstance(layer, keras.layers.BatchNormalization):
            patches.put(layer, "_moments", functools.partial(_moments, layer, layer._moments))


def is_rowwise(part: Any) -> bool:
    """Whether a loss or a metric is known to treat each row independently of the others."""
    function = getattr(part, "fn", None) or getattr(part, "_fn", part)
    if isinstance(function, keras.Loss) or "circle" in str(getattr(function, "__name__", "")):
        return False
    return accept_model.is_keras(part) and accept_model.is_keras(function)


def _loss(loss: Any, rows: Rows, y_true: Any, y_pred: Any, weight: Any, whole: bool = False) -> Any:
    if whole or not is_rowwise(loss):
        rows, (y_true, y_pred, weight) = rows.gathered((y_true, y_pred, weight))
    tensors = tree.map_structure(lambda each: ops.convert_to_tensor(each, loss.dtype), (y_true, y_pred))
    values = loss.call(*tensors)
    masks = [mask for mask in map(STEP.get_mask, (y_pred, values)) if mask is not None]
    mask = functools.reduce(ops.logical_and, masks) if masks else None
    values = ops.convert_to_tensor(values, loss.dtype)
    if not rows.is_batched(values) or loss.name.startswith("circle"):
        if rows.collectives:
            return _loss(loss, rows, y_true, y_pred, weight, whole=True)
        rows.refuse_padding(f"the loss {loss.name}")
        return STEP.reductions.reduce_weighted_values(values, weight, mask, loss.reduction, loss.dtype)

    def total(tensor: Any) -> Any:
        return ops.sum(tensor * rows.mask_for(tensor)) if rows.is_batched(tensor) else ops.sum(tensor)

    weight = None if weight is None else ops.convert_to_tensor(weight, loss.dtype)
    weight = STEP.reductions.apply_mask(weight, mask, values.dtype, "sum")
    if weight is not None:
        values, weight = STEP.reductions.squeeze_or_expand_to_same_rank(values, ops.cast(weight, values.dtype))
        values = values * weight
    if loss.reduction == "sum":
        return total(values) * rows.replicas
    if loss.reduction == "mean_with_sample_weight" and weight is not None:
        count = total(weight)
    else:
        counted = ops.cast(rows.real if mask is None else mask, values.dtype)
        count = total(counted) * ops.cast(ops.size(values), values.dtype) / ops.cast(ops.size(counted), values.dtype)
    return ops.divide_no_nan(total(values) * rows.replicas, rows.sum(count))


def _add_loss(layer: Any, add: Any, loss: Any) -> None:
    if rows := current():
        rows.refuse_padding(f"the loss that {layer.name} adds")
        if layer.activity_regularizer is None:
            rows.limits.assumed_mean = f"the loss that {layer.name} adds"
    add(loss)


def _moments(layer: Any, plain: Any, inputs: Any, mask: Any) -> Any:
    rows, axes = current(), layer._reduction_axes
    if rows and not (rows.is_batched(inputs) and 0 in axes):
        rows.refuse_padding(f"{layer.name}, whose first axis is not the batch,")
        rows = Rows(ops.ones(inputs.shape[:1]), rows.limits, rows.collectives) if 0 in axes else None
    if rows is None:
        return plain(inputs, mask)
    weights, inner = rows.mask_for(inputs), [axis for axis in axes if axis]
    kept = None if mask is None else ops.cast(ops.expand_dims(mask, -1), inputs.dtype)

    def total(values: Any) -> Any:
        """Each row is summed before it is weighted, which saves a pass over the whole tensor."""
        values = values if kept is None else values * kept
        values = ops.sum(values, inner, keepdims=True) if inner else values
        return rows.sum(ops.sum(values * weights, 0, keepdims=True))

    if kept is None:
        count = rows.sum(ops.sum(weights)) * ops.cast(ops.size(inputs[0]) // inputs.shape[layer.axis], inputs.dtype)
    else:
        count = ops.maximum(total(ops.ones_like(inputs)), 1)
    mean = total(inputs) / count
    variance = total(ops.square(inputs - ops.stop_gradient(mean))) / count
    return ops.squeeze(mean, axes), ops.squeeze(variance, axes)
