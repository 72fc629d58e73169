"""Traces steps into TensorFlow graphs, for `check`."""

from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from dlnb.tpu.backends.interface import Operation, Traced, tensor_arguments
from dlnb.tpu.backends.tf_replicas import devices, replace_leaves, specs
from dlnb.tpu.keras_step.keras_internals import TF_GRAPHS
from dlnb.tpu.keras_step.padding import Rows, using_rows
from dlnb.tpu.keras_step.step import Step, leaves, packed

__all__ = ["devices", "scope", "trace", "trace_layer"]
_CALLBACKS = ("PyFunc", "PyFuncStateless", "EagerPyFunc")
_HARMLESS = ("Const", "Placeholder", "Identity", "StringFormat")  # Their strings are for assertions, which XLA drops.
_VALUE_SHAPED = ("Where", "Unique", "DynamicPartition", "NonMaxSuppression", "ListDiff", "Ragged", "DenseBincount")
scope = tf.name_scope


def trace(step: Step, batch: Any) -> Traced:
    TF_GRAPHS.require()
    with step.traced("train") as limits:

        def train(real: Any, *flat: Any) -> Any:
            data = replace_leaves(batch, flat)
            with using_rows(Rows(real, limits)):
                return step.model.train_step(packed(data))

        return _traced(train, [tf.TensorSpec(leaves(batch)[0].shape[:1]), *specs(batch)])


def trace_layer(layer: Any, args: Any, keywords: Any) -> Traced:
    tensors, fill = tensor_arguments(args, keywords)

    def both(*inputs: Any) -> Any:
        own, named = fill(inputs)
        floats = [each for each in inputs if each.dtype.is_floating]
        with tf.GradientTape() as tape:
            tape.watch(floats)
            total = sum(tf.reduce_sum(tf.cast(each, tf.float32) ** 2) for each in leaves(layer(*own, **named)))
        gradients = tape.gradient(total, [*floats, *(each.value for each in layer.trainable_variables)])
        return total, [tf.convert_to_tensor(each) for each in gradients if each is not None]

    return _traced(both, specs(tensors))


def _traced(python: Any, inputs: list[Any]) -> Traced:
    function = tf.function(python, jit_compile=True, autograph=False)
    graph = function.get_concrete_function(*inputs).graph

    def lower() -> str:
        return str(function.experimental_get_compiler_ir(*inputs)(stage="stablehlo"))

    return Traced(_operations(graph, ""), lower, len(inputs))


def _operations(graph: Any, outer: str) -> Iterator[Operation]:
    for operation in graph.get_operations():
        where, name, outputs = f"{outer}/{operation.name}", operation.type, operation.outputs
        if name in _CALLBACKS:
            yield Operation(where, "host-op", f"calls back into Python ({name})")
        elif "LookupTable" in name:
            yield Operation(where, "host-op", f"looks values up in a table ({name})")
        elif name not in _HARMLESS and (name.startswith("String") or _has(outputs, tf.string)):
            yield Operation(where, "host-op", f"works on strings ({name})")
        elif name.startswith(_VALUE_SHAPED) and not all(each.shape.is_fully_defined() for each in outputs):
            yield Operation(where, "dynamic-shape", f"makes a shape that depends on the values ({name})")
        elif name != "Placeholder" and _has([each for each in outputs if each.shape.rank], tf.float64):
            yield Operation(where, "float64", "computes in float64")
        for attribute in operation.node_def.attr.values() if "Call" in name or name.endswith(("While", "If")) else ():
            if inner := attribute.func.name and TF_GRAPHS.inner_function(graph, attribute.func.name):
                yield from _operations(inner.graph, where) if inner.graph else ()


def _has(tensors: list[Any], dtype: Any) -> bool:
    return any(each.dtype == dtype for each in tensors)
