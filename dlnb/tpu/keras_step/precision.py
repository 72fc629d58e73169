"""Makes a model's layers compute in bfloat16, while its weights, its outputs and the loss stay float32."""

from typing import Any

import keras
from keras import ops, tree

from dlnb.core.patches import Patches
from dlnb.tpu.keras_step import accept_model, host_layers
from dlnb.tpu.keras_step.keras_internals import MIXED_PRECISION, STEP

_PROBABILITIES = (keras.activations.softmax, keras.activations.sigmoid)


def install(patches: Patches, model: Any) -> None:
    MIXED_PRECISION.require()
    policy, kept, call = keras.DTypePolicy("mixed_bfloat16"), set(map(id, _float32_layers(model))), model.call
    for layer in accept_model.layers(model):
        if embeds := any(isinstance(each, keras.layers.Embedding) for each in accept_model.layers(layer)[1:]):
            patches.put(layer, "_convert_input_args", False)  # bfloat16 would round ids that come as floats.
        is_exempt = id(layer) in kept or ".preprocessing." in layer.__module__
        is_exempt = is_exempt or (isinstance(layer, keras.Model) and bool(embeds or host_layers.graph(layer)))
        if layer.dtype_policy.name == "float32" and not is_exempt:
            patches.put(layer, "_dtype_policy", policy)
    patches.put(model, "call", lambda *args, **keywords: tree.map_structure(_to_float32, call(*args, **keywords)))


def _float32_layers(model: Any) -> list[Any]:
    """The layers that stay float32: the last ones, and those before the first weights, where a float may be an id."""
    graph = host_layers.graph(model)
    if graph is None:
        return [layer for layer in model.layers if getattr(layer, "activation", None) in _PROBABILITIES]
    kept, raw, outputs = [], set(map(id, graph.inputs)), set(map(id, graph.outputs))
    for node in host_layers.nodes(graph):
        layer = node.operation
        is_first = all(id(each) in raw for each in node.input_tensors)
        if is_first and not getattr(layer, "weights", ()):
            raw.update(map(id, node.outputs))
            kept += accept_model.layers(layer)
        elif is_first and host_layers.graph(layer):
            kept += _float32_layers(layer)
        elif is_first and not accept_model.is_keras(layer) and not getattr(layer, "_layers", ()):
            kept.append(layer)
        elif any(id(each) in outputs for each in node.outputs):
            kept += _float32_layers(layer) if isinstance(layer, keras.Model) else [layer]
    return kept


def _to_float32(output: Any) -> Any:
    if not ops.is_tensor(output) or keras.backend.standardize_dtype(output.dtype) != "bfloat16":
        return output
    wide = ops.cast(output, "float32")
    STEP.set_mask(wide, STEP.get_mask(output))
    return wide
