"""Finds the shapes and types of a batch, from the user's sample or else from the model and its losses."""

from typing import Any

import keras
import numpy as np
from keras import tree

from dlnb.core.errors import BadValue
from dlnb.tpu.keras_step import accept_model, batches, host_layers
from dlnb.tpu.keras_step.keras_internals import SHAPES
from dlnb.tpu.keras_step.step import Step, map_leaves


class UnfixedLength(Exception):
    """An input has an axis of no fixed length."""


def batch(step: Step, sample: Any) -> tuple[Any, ...]:
    """A few rows in the form in which the device gets them, after the host's layers."""
    model = step.model
    given = step.prepare((_inputs(model),) if sample is None else _first(model, sample))
    if len(given) == 1 and model._compile_loss is not None:
        with step.patched():
            outputs = SHAPES.output_spec(model, shaped(given[0], 2), training=False)
        given = (given[0], _targets(model, outputs))
    return given


def shaped(given: Any, rows: int) -> Any:
    def spec(array: Any) -> Any:
        return keras.KerasTensor((rows, *array.shape[1:]), "string" if host_layers.is_text(array) else array.dtype.name)

    return map_leaves(spec, given)


def _first(model: Any, sample: Any) -> tuple[Any, ...]:
    parts = sample if isinstance(sample, tuple) else (sample,)
    if not 1 <= len(parts) <= 3:
        raise BadValue(f"`sample` must be x, (x, y) or a dataset; got {len(parts)} parts. Put inputs in a list.")
    for first in batches.BatchSource(keras.utils.unpack_x_y_sample_weight(parts), None, None).epoch():
        return first
    raise BadValue("`sample` has no rows.")


def _inputs(model: Any) -> Any:
    SHAPES.require()

    def make(shape: Any, dtype: str = "float32") -> Any:
        if None in shape[1:]:
            raise UnfixedLength
        return np.full((2, *shape[1:]), "a" if dtype == "string" else 0, object if dtype == "string" else dtype)

    functional = accept_model.functional(model)
    if hasattr(functional, "_inputs_struct"):
        return tree.map_structure(lambda x: make(x.shape, x.dtype), functional._inputs_struct)
    shapes = list((model._build_shapes_dict or {}).values())
    has_tables = any(isinstance(each, host_layers.TABLES) for each in accept_model.layers(model))
    if len(shapes) != 1 or shapes[0] is None or has_tables:
        raise sample_error(model, False)

    def plain(part: Any) -> Any:
        """Copies the shapes out of Keras's tracked containers, which JAX doesn't accept."""
        if isinstance(part, dict):
            return {name: plain(each) for name, each in part.items()}
        is_shape = all(each is None or isinstance(each, int) for each in part)
        return make(tuple(part)) if is_shape else list(map(plain, part))

    return plain(shapes[0])


def _targets(model: Any, outputs: Any) -> Any:
    losses = model._compile_loss._user_loss
    flat = tree.flatten(outputs)
    if isinstance(losses, dict) and not isinstance(outputs, dict):
        losses = [losses.get(name) for name in getattr(model, "output_names", None) or ()]
    elif isinstance(losses, dict):
        losses = {name: losses.get(name) for name in outputs}
    each = tree.flatten(losses) if tree.is_nested(losses) else [losses] * len(flat)
    if len(each) != len(flat) or any(None in output.shape for output in flat):
        raise sample_error(model, False)

    def make(loss: Any, output: Any) -> Any:
        name = loss if isinstance(loss, str) else getattr(loss, "__name__", type(loss).__name__)
        return np.zeros(output.shape[:-1], "int32") if "sparse" in name.lower() else np.zeros(output.shape, "float32")

    return tree.pack_sequence_as(outputs, list(map(make, each, flat)))


def signature(model: Any, sample: Any) -> str:
    """What a check depends on in a sample: shapes, types, and any strings, which decide the number of tokens."""

    def describe(array: Any) -> str:
        return str(array.tolist() if host_layers.is_text(array) else (array.shape[1:], array.dtype))

    return str(map_leaves(describe, _first(model, sample)))


def unfixed_length(model: Any) -> list[tuple[str, tuple[Any, ...]]]:
    functional = accept_model.functional(model)
    inputs = tree.flatten(functional._inputs_struct) if hasattr(functional, "_inputs_struct") else []
    return [(each._keras_history[0].name, each.shape) for each in inputs if None in each.shape[1:]]


def sample_error(model: Any, is_given: bool, why: str = "") -> BadValue:
    unknown = f"The shapes of {model.name}'s data can't be inferred. Pass `sample` with a few rows, as (x, y)."
    words = "`sample` doesn't suit the model." if is_given else unknown
    return BadValue(f"{words} {why}".strip())
