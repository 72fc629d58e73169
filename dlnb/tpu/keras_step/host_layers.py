"""Moves a model's leading layers that need strings or lookup tables to the host, as part of the input pipeline."""

import contextlib
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from dlnb.core.patches import Patches
from dlnb.tpu.keras_step import accept_model
from dlnb.tpu.keras_step.keras_internals import HOST_LAYERS

_L = keras.layers
_LOOKUPS = (_L.TextVectorization, _L.StringLookup, _L.IntegerLookup)
TABLES = (*_LOOKUPS, _L.Hashing, _L.HashedCrossing, keras.utils.FeatureSpace)


def graph(model: Any) -> Any:
    """The model as a Functional, or None if its own code calls its layers."""
    found = accept_model.functional(model)
    is_graph = isinstance(model, keras.Model) and hasattr(found, "_nodes_by_depth")
    return found if is_graph and not accept_model.overrides(model, "call") else None


def nodes(functional: Any) -> list[Any]:
    """The graph's nodes, in an order in which they can run."""
    levels = (level for _, level in sorted(functional._nodes_by_depth.items(), reverse=True))
    return [node for level in levels for node in level if node.operation and not node.is_input]


class _Alias:
    """Imitates a Keras node that passes one tensor on as another."""

    def __init__(self, source: Any, target: Any) -> None:
        self.input_tensors, self.outputs = [source], [target]
        self.operation, self.arguments = lambda tensor: tensor, self

    def fill_in(self, known: dict[int, Any]) -> tuple[list[Any], dict[str, Any]]:
        return [known[id(self.input_tensors[0])]], {}


def _inlined_nodes(functional: Any) -> list[Any]:
    """The graph's nodes. An inner model that has both tables and weights is replaced by its own nodes."""
    order, found = nodes(functional), list[Any]()
    for node in order:
        inner = graph(node.operation)
        is_once = sum(each.operation is node.operation for each in order) == 1
        if inner and is_once and _needs_host(node) and not _is_fixed(node.operation):
            found += map(_Alias, node.input_tensors, inner.inputs)
            found += [*_inlined_nodes(inner), *map(_Alias, inner.outputs, node.outputs)]
        else:
            found.append(node)
    return found


def is_text(array: Any) -> bool:
    return array.dtype.kind in "OSUT" and (array.dtype.kind != "O" or isinstance(array.flat[0], str | bytes))


class GraphSplit:
    """Splits a Functional or Sequential model. `prepare` runs the host's part, and `install` leaves the rest."""

    def __init__(self, model: Any) -> None:
        self._model, self._graph = model, graph(model)
        order = _inlined_nodes(self._graph)
        before_weights, wanted = set(map(id, self._graph.inputs)), set[int]()
        for node in order:
            if _is_fixed(node.operation) and all(id(each) in before_weights for each in node.input_tensors):
                before_weights.update(map(id, node.outputs))
        self._host: list[Any] = []
        for node in reversed(order):
            if id(node.outputs[0]) in before_weights and (_needs_host(node) or wanted & set(map(id, node.outputs))):
                self._host.insert(0, node)
                wanted.update(map(id, node.input_tensors))
        self._device = [node for node in order if node not in self._host]
        ready = [*self._graph.inputs, *(each for node in self._host for each in node.outputs)]
        used = set(map(id, [*self._graph.outputs, *(each for node in self._device for each in node.input_tensors)]))
        self._cuts = [each for each in ready if id(each) in used]  # The tensors that go from the host to the device.
        self.layers = [node.operation for node in self._host if not isinstance(node, _Alias)]

    def prepare(self, x: Any) -> Any:
        if not self._host:
            return x
        inputs = self._graph.inputs
        if isinstance(x, dict):
            struct = self._graph._inputs_struct
            x = {key: x[key] for key in struct} if isinstance(struct, dict) else [x[each.name] for each in inputs]
        known = {id(each): _cast_like(array, each) for each, array in zip(inputs, tree.flatten(x), strict=True)}
        _run(self._host, known)
        return tuple(_array(known[id(each)]) for each in self._cuts)

    def install(self, patches: Patches) -> None:
        def call(inputs: Any, training: Any = None, mask: Any = None) -> Any:
            known = dict(zip(map(id, self._cuts), tree.flatten(inputs), strict=True))
            _run(self._device, known, training)
            outputs = tree.pack_sequence_as(self._graph._outputs_struct, [known[id(x)] for x in self._graph.outputs])
            return outputs[0] if isinstance(outputs, list | tuple) and len(outputs) == 1 else outputs

        if self._host:
            patches.put(self._model, "call", call)
            _skip_input_checks(patches, self._model)


class SubclassSplit:
    """Splits a subclassed model. A layer moves to the host if `call` passes it a string input unchanged."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._readers: dict[int, Any] | None = None  # The layer that reads each input, by the input's position.
        self.layers: list[Any] = []

    def prepare(self, x: Any) -> Any:
        flat = tree.flatten(x)
        texts = [place for place, each in enumerate(flat) if each is not None and is_text(each)]
        if not texts:
            return x
        flat = [_string_tensor(each) if place in texts else each for place, each in enumerate(flat)]
        if self._readers is None:
            self._readers = self._find(x, flat, texts)
            self.layers = list({id(layer): layer for layer in self._readers.values()}.values())
        for place in texts:
            flat[place] = _array(self._readers[place](flat[place]) if place in self._readers else flat[place])
        return tree.pack_sequence_as(x, flat)

    def install(self, patches: Patches) -> None:
        for layer in self.layers:
            patches.put(layer, "call", lambda inputs, **_: inputs)
            _skip_input_checks(patches, layer)

    def _find(self, x: Any, flat: list[Any], texts: list[int]) -> dict[int, Any]:
        found: dict[int, Any] = {}

        def spy(layer: Any, call: Any) -> Any:
            def watch(inputs: Any, **keywords: Any) -> Any:
                found.update({place: layer for place in texts if inputs is flat[place]})
                if len(found) == len(texts):
                    raise StopIteration
                return call(inputs, **keywords)

            return watch

        with Patches() as patches, contextlib.suppress(Exception):
            for layer in accept_model.layers(self._model):
                if isinstance(layer, TABLES):
                    patches.put(layer, "call", spy(layer, layer.call))
            self._model.call(tree.pack_sequence_as(x, flat))
        return found


def _needs_host(node: Any) -> bool:
    on_text = any(each.dtype == "string" for each in [*node.input_tensors, *node.outputs])
    return on_text or any(isinstance(layer, TABLES) for layer in accept_model.layers(node.operation))


def _is_fixed(operation: Any) -> bool:
    """Whether the operation has nothing to train and no randomness, so that it may run outside the step."""
    return not any(each._trainable_variables or each._seed_generators for each in accept_model.layers(operation))


def _run(order: Iterable[Any], known: dict[int, Any], training: Any = None) -> None:
    for node in order:
        args, keywords = node.arguments.fill_in(known)
        if training is not None and getattr(node.operation, "_call_has_training_arg", False):
            keywords = {**keywords, "training": training}
        known.update(zip(map(id, node.outputs), tree.flatten(node.operation(*args, **keywords)), strict=False))


def _skip_input_checks(patches: Patches, layer: Any) -> None:
    """Turns off the layer's input checks, since it no longer gets the inputs that it was built for."""
    HOST_LAYERS.require()
    patches.put(layer, "_assert_input_compatibility", lambda *_: None)
    patches.put(layer, "_convert_input_args", False)


def _cast_like(array: Any, wanted: Any) -> Any:
    if array.ndim != len(wanted.shape) and 1 in (array.shape[-1], wanted.shape[-1]):
        array = array[..., 0] if array.ndim > len(wanted.shape) else array[..., None]
    return _string_tensor(array) if is_text(array) else array.astype(wanted.dtype)


def _string_tensor(array: Any) -> Any:
    import tensorflow as tf  # Keras's text layers need it on every backend.

    return tf.constant(array.astype(object), tf.string)


def _array(tensor: Any) -> Any:
    return np.asarray(tensor if hasattr(tensor, "__array__") else ops.convert_to_numpy(tensor))
