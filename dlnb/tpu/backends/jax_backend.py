"""Traces and runs steps on JAX. A step is written for the whole batch, and XLA divides it among the devices."""

import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.extend
import keras
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from keras import ops

from dlnb.core.errors import BadValue, Unusable
from dlnb.core.interrupts import deferred
from dlnb.tpu.backends.interface import Compiled, Operation, Traced, tensor_arguments
from dlnb.tpu.compiler.local_tpu import AttachedTpu
from dlnb.tpu.keras_step.padding import Limits, Rows, using_rows
from dlnb.tpu.keras_step.step import Step, leaves, map_leaves, packed, row_count

scope = jax.named_scope
_SEVERAL_HOSTS = "This TPU spans several hosts, but a converted model can use only one. Use a single-host TPU."


class JaxDevices:
    slices = False

    def __init__(self, found: list[Any]) -> None:
        self.count, self.platform = len(found), found[0].platform
        spread = keras.distribution.DataParallel(devices=found)
        self._mesh, self._axis = spread.device_mesh.backend_mesh, spread.batch_dim_name
        self._everywhere = NamedSharding(self._mesh, PartitionSpec())
        self._own: dict[int, Any] = {}  # The value that this object last gave each variable.

    def place(self, variables: list[Any]) -> None:
        # A step donates its state's buffers. So a value that was set elsewhere is copied, as others may hold it.
        foreign = [each for each in variables if each._value is not self._own.get(id(each), self)]
        self.write(foreign, [each.value for each in foreign])

    def compile(self, step: Step, kind: str, batch: Any, split: bool) -> Compiled:
        groups, everywhere = _state(step.model, kind), self._everywhere
        variables = [each for group in groups for each in group]
        watched = [each for group in _state(step.model, "train") for each in group]
        rows = PartitionSpec(self._axis) if split else PartitionSpec()
        inputs = (map_leaves(_spec, batch), _spec(np.ones(row_count(batch), "float32")))
        state = [_spec(each) for each in variables]

        def build(function: Any, layout: Any, inputs: Any) -> Callable[..., Any]:
            shardings = {"in_shardings": (everywhere, NamedSharding(self._mesh, layout))}
            jitted = jax.jit(function, donate_argnums=0, out_shardings=(None, everywhere), **shardings)
            compiled = functools.cache(jitted.lower(state, inputs).compile)

            def run(inputs: Any) -> Any:
                call = compiled()
                self.place(watched)  # A callback may have assigned new values.
                with deferred():  # An interrupt here would lose the state, whose old buffers are donated.
                    outputs, new = call([each._value for each in variables], inputs)
                    for each, value in zip(variables, new, strict=True):
                        each._value = self._own[id(each)] = value
                return outputs

            return run

        def looped(count: int) -> Callable[[list[Any]], Any]:
            def loop(state: Any, stacked: Any) -> Any:
                state, outputs = jax.lax.scan(lambda state, inputs: one(state, inputs)[::-1], state, stacked)
                return jax.tree.map(lambda each: each[-1], outputs), state

            stacked = jax.tree.map(lambda each: jax.ShapeDtypeStruct((count, *each.shape), each.dtype), inputs)
            with step.traced(kind):
                run = build(loop, PartitionSpec(None, *rows), stacked)
            return lambda many: run(jax.tree.map(lambda *each: np.stack(each), *many))

        with step.traced(kind) as limits:
            one = jax.jit(_function(step.model, kind, groups, limits if split else None))
            run = build(one, rows, inputs)
        return Compiled(lambda batch, real: run((batch, real)), looped, limits)

    def write(self, variables: list[Any], values: list[Any]) -> None:
        for variable, value in zip(variables, values, strict=True):
            variable._value = self._own[id(variable)] = jax.device_put(np.array(value), self._everywhere)

    def wait(self, outputs: Any) -> None:
        jax.block_until_ready(outputs)

    def release(self, variables: list[Any]) -> None:
        for variable in variables:
            variable._value = np.array(variable.value)
        self._own.clear()


def devices(replicas: int | None, tpu: AttachedTpu | None) -> JaxDevices:
    if tpu:
        found = _tpus(tpu)
        if replicas and replicas > len(found):
            raise BadValue(f"`replicas` is {replicas}, and this TPU has {len(found)} devices.")
        return JaxDevices(found[:replicas])
    count = replicas or 1
    if len(jax.local_devices()) >= count:
        return JaxDevices(jax.local_devices()[:count])
    if len(jax.local_devices(backend="cpu")) < count:
        # JAX fixes the number of devices when it starts, so it is restarted. Existing arrays stay valid.
        jax.extend.backend.clear_backends()
        jax.config.update("jax_num_cpu_devices", max(8, count))
    return JaxDevices(jax.local_devices(backend="cpu")[:count])


def _tpus(tpu: AttachedTpu) -> list[Any]:
    if tpu.address != "local":
        raise Unusable(f"JAX can't use the TPU node at {tpu.address}. Use a TPU VM, or KERAS_BACKEND=tensorflow.")
    # On a pod, `jax.devices` would wait for the other hosts.
    if "," in os.environ.get("TPU_WORKER_HOSTNAMES", "").strip(","):
        raise Unusable(_SEVERAL_HOSTS)
    try:
        found: list[Any] = jax.devices("tpu")
    except RuntimeError as error:
        chosen = jax.config.jax_platforms
        if chosen and "tpu" not in chosen:
            fix = f"JAX_PLATFORMS is {chosen}. Unset it, and restart the kernel."
        else:
            fix = "Run pip install 'jax[tpu]', shut down any other kernel that holds the TPU, and restart this one."
        raise Unusable(f"This machine has a TPU, but JAX can't use it ({str(error)[:160]}). {fix}") from None
    if jax.process_count() > 1:
        raise Unusable(_SEVERAL_HOSTS)
    return found


def trace(step: Step, batch: Any) -> Traced:
    groups = _state(step.model, "train")
    inputs = (map_leaves(_spec, batch), jax.ShapeDtypeStruct(leaves(batch)[0].shape[:1], "float32"))
    with step.traced("train") as limits:
        function = _function(step.model, "train", groups, limits)
        state = [_spec(each) for group in groups for each in group]
        return _traced(lambda inputs, state: function(state, inputs), inputs, state)


def trace_layer(layer: Any, args: Any, keywords: Any) -> Traced:
    tensors, fill = tensor_arguments(args, keywords)

    def total(inputs: Any, state: Any) -> Any:
        own, named = fill(inputs)
        outputs = layer.stateless_call(*state, *own, **named)[0]
        return sum(ops.sum(ops.square(ops.abs(ops.cast(each, "float32")))) for each in leaves(outputs))

    def both(inputs: Any, state: Any) -> Any:
        value, gradients = jax.value_and_grad(total, (0, 1), allow_int=True)(inputs, state)
        return value, [each for each in jax.tree.leaves(gradients) if each.dtype != jax.dtypes.float0]

    state = [list(map(_spec, each)) for each in (layer.trainable_variables, layer.non_trainable_variables)]
    return _traced(both, list(map(_spec, tensors)), state)


def _traced(function: Any, inputs: Any, state: Any) -> Traced:
    traced = jax.jit(function, keep_unused=True).trace(inputs, state)

    def lower() -> str:
        return str(traced.lower(lowering_platforms=("tpu",)).as_text(debug_info=True))

    return Traced(_operations(traced.jaxpr.jaxpr, ""), lower, len(jax.tree.leaves(inputs)))


def _operations(jaxpr: Any, outer: str) -> Iterator[Operation]:
    for equation in jaxpr.eqns:
        where, name = f"{outer}/{equation.source_info.name_stack}", equation.primitive.name
        outputs = [each.aval for each in equation.outvars]
        if name in ("pure_callback", "io_callback", "debug_callback", "debug_print"):
            yield Operation(where, "host-op", f"calls back into Python ({name})")
        elif any(getattr(each, "dtype", None) == np.dtype("float64") and each.shape for each in outputs):
            yield Operation(where, "float64", "computes in float64")
        for inner in jax.tree.leaves(list(equation.params.values())):
            if isinstance(inner, jax.extend.core.ClosedJaxpr | jax.extend.core.Jaxpr):
                yield from _operations(getattr(inner, "jaxpr", inner), where)


def _state(model: Any, kind: str) -> list[list[Any]]:
    groups = [model.trainable_variables, model.non_trainable_variables]
    groups += [model.optimizer.variables] * (kind == "train") + [model.metrics_variables] * (kind != "predict")
    return groups


def _function(model: Any, kind: str, groups: list[list[Any]], limits: Limits | None) -> Callable[[Any, Any], Any]:
    def step(flat: list[Any], inputs: Any) -> Any:
        values, (batch, real) = iter(flat), inputs
        state = tuple([next(values) for _ in group] for group in groups)
        with using_rows(Rows(real, limits) if limits else None):
            outputs, new = getattr(model, f"{kind}_step")(state, packed(batch))
        new = (state[0], new) if kind == "predict" else new
        return outputs, [value for group in new for value in group]

    return step


def _spec(array: Any) -> Any:
    return jax.ShapeDtypeStruct(tuple(array.shape), jax.dtypes.canonicalize_dtype(jax.numpy.dtype(array.dtype)))
