"""Runs steps on TensorFlow's replicas. Each holds the whole state, and makes the same update from the mean gradient."""

import contextlib
import functools
import importlib.metadata
import logging
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import tree

from dlnb.core.errors import BadValue, Unusable
from dlnb.core.patches import Patches
from dlnb.tpu.backends.interface import Compiled
from dlnb.tpu.compiler.local_tpu import AttachedTpu
from dlnb.tpu.keras_step import accept_model, state_copy
from dlnb.tpu.keras_step.keras_internals import OPTIMIZER_METHODS, TF_CPUS, TF_TRAINING
from dlnb.tpu.keras_step.padding import Rows, using_rows
from dlnb.tpu.keras_step.step import Step, leaves, map_leaves, packed, row_count


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Hides TensorFlow's INFO log, which would print a paragraph in the notebook for each all-reduce."""

    def matters(record: logging.LogRecord) -> bool:
        return record.levelno > logging.INFO

    tf.get_logger().addFilter(matters)
    try:
        yield
    finally:
        tf.get_logger().removeFilter(matters)


class TensorFlowDevices:
    def __init__(self, strategy: Any, platform: str) -> None:
        self._strategy, self.platform, self.count = strategy, platform, int(strategy.num_replicas_in_sync)
        self.slices = self.count > 1
        self._keys: dict[int, Any] = {}  # Each variable's original id, by which the optimizers know it.

    def place(self, variables: list[Any]) -> None:
        for variable in variables:
            if id(variable) in self._keys:
                continue
            old = variable.value
            self._keys[id(variable)] = old._unique_id
            with self._strategy.scope():
                variable._value = tf.Variable(old.numpy(), old.trainable, dtype=old.dtype, name="converted")
            self._vary_seed(variable)

    def write(self, variables: list[Any], values: list[Any]) -> None:
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)
            self._vary_seed(variable)

    def _vary_seed(self, variable: Any) -> None:
        """Gives each replica its own seed, or dropout would drop the same units in all of them."""
        if variable.name == "seed_generator_state" and self.slices:
            for number, part in enumerate(variable.value.values):
                part.assign_add(np.array([7919 * number, 0], part.dtype.as_numpy_dtype))

    @_quietly()
    def compile(self, step: Step, kind: str, batch: Any, split: bool) -> Compiled:
        model, strategy = step.model, self._strategy
        self.place(state_copy.find_all(model, keras.Variable))
        count = self.count if split else 1

        def replica(inputs: Any) -> Any:
            data = replace_leaves(batch, inputs[1:])
            collectives = _Collectives(model, self.count) if count > 1 else None
            with using_rows(Rows(inputs[0], limits, collectives) if split else None):
                return getattr(model, f"{kind}_step")(packed(data))

        def everywhere(*flat: Any) -> Any:
            parts = [tf.split(each, count) for each in flat]
            inputs = strategy.experimental_distribute_values_from_function(
                lambda place: tuple(each[place.replica_id_in_sync_group % count] for each in parts)
            )
            outputs = strategy.experimental_local_results(strategy.run(replica, (inputs,)))
            if kind != "predict" or count == 1:
                return outputs[0]
            if any(each.shape[:1] != [row_count(batch) // count] for each in leaves(outputs[0])):
                limits.no_slices = "an output whose first axis is not the batch"
                return outputs[0]
            return map_leaves(lambda *each: tf.concat(each, 0), *outputs)

        def looped(steps: int) -> Callable[[list[Any]], Any]:
            def loop(*stacked: Any) -> Any:
                return [one(*flat) for flat in zip(*map(tf.unstack, stacked), strict=True)][-1]

            stacked = [tf.TensorSpec([steps, *each.shape], each.dtype) for each in signature]
            function = tf.function(loop, autograph=False).get_concrete_function(*stacked)

            def run(many: list[Any]) -> Any:
                columns = zip(*([real, *leaves(data)] for data, real in many), strict=True)
                return function(*(tf.constant(np.stack(each)) for each in columns))

            return run

        signature = [tf.TensorSpec([row_count(batch)]), *specs(batch)]
        with step.traced(kind) as limits, Patches() as patches:
            for optimizer in state_copy.find_all(model, keras.Optimizer):
                self._adapt(patches, optimizer, model)
            # TPUStrategy compiles with XLA by itself, and MirroredStrategy's all-reduce can't be inside XLA.
            supports_jit = all(each.supports_jit for each in accept_model.layers(model))
            use_xla = self.platform != "tpu" and self.count == 1 and supports_jit
            function = tf.function(everywhere, autograph=False, jit_compile=use_xla)
            one = function.get_concrete_function(*signature)
        return Compiled(lambda data, real: one(*map(tf.constant, [real, *leaves(data)])), looped, limits)

    def wait(self, outputs: Any) -> None:
        for each in leaves(outputs)[:1]:
            np.asarray(each)

    def release(self, variables: list[Any]) -> None:
        with tf.device("CPU:0"):
            for variable in variables:
                variable._value = tf.Variable(variable.value.numpy(), variable.trainable)
        _on_tpu.discard(self)
        if self.platform == "tpu" and not _on_tpu:
            tf.tpu.experimental.shutdown_tpu_system(self._strategy.cluster_resolver)
            _started.cache_clear()

    def _adapt(self, patches: Patches, optimizer: Any, model: Any) -> None:
        own_key, apply = optimizer._var_key, optimizer.apply
        patches.put(optimizer, "_var_key", lambda variable: self._keys.get(id(variable)) or own_key(variable))
        vars(optimizer)["_distribution_strategy"] = self._strategy  # It stays: moving averages need it between steps.
        for name in OPTIMIZER_METHODS:
            if accept_model.is_keras(getattr(optimizer, name)):
                patches.put(optimizer, name, getattr(TF_TRAINING.base_optimizer, name).__get__(optimizer))

        def averaged(gradients: Iterable[Any], trainable_variables: Any = None) -> Any:
            # Keras updates differently from sparse gradients, so they are made dense only on a TPU.
            gradients = map_leaves(tf.convert_to_tensor, list(gradients)) if self.platform == "tpu" else list(gradients)
            if self.slices:
                sums = _Collectives(model, self.count).sum(leaves(gradients))
                means = [tf.math.scalar_mul(tf.cast(1 / self.count, each.dtype), each) for each in sums]
                gradients = replace_leaves(gradients, means)
            return apply(gradients, trainable_variables)

        patches.put(optimizer, "apply", averaged)


class _Collectives:
    def __init__(self, model: Any, count: int) -> None:
        self.count, self._layers = count, accept_model.layers(model)

    def sum(self, tensor: Any) -> Any:
        return self._collective(lambda replica: replica.all_reduce("SUM", tensor))

    def gather(self, tensor: Any) -> Any:
        whole = self._collective(lambda replica: replica.all_gather(tensor, 0))
        return tf.ensure_shape(whole, [tensor.shape[0] * self.count, *tensor.shape[1:]])

    def _collective(self, collective: Callable[[Any], Any]) -> Any:
        """Keeps this replica's `add_loss` values. During a collective, the others are traced and overwrite them."""
        losses = [list(layer._losses) for layer in self._layers]
        result = collective(tf.distribute.get_replica_context())
        for layer, own in zip(self._layers, losses, strict=True):
            layer._losses[:] = own
        return result


_on_tpu: weakref.WeakSet[TensorFlowDevices] = weakref.WeakSet()


@_quietly()
def devices(replicas: int | None, tpu: AttachedTpu | None) -> TensorFlowDevices:
    TF_TRAINING.require()
    if tpu:
        _on_tpu.add(found := TensorFlowDevices(_tpu_strategy(tpu, replicas), "tpu"))
        return found
    count, gpus = replicas or 1, tf.config.list_logical_devices("GPU")
    if count == 1:
        return TensorFlowDevices(tf.distribute.get_strategy(), "gpu" if gpus else "cpu")
    if len(gpus) < count and len(tf.config.list_logical_devices("CPU")) < count:
        try:
            TF_CPUS.context().set_logical_cpu_devices(max(8, count))  # The public call fails once TensorFlow has run.
        except RuntimeError:
            most = len(tf.config.list_logical_devices("CPU"))
            fix = f"Restart the kernel to get {count}."
            raise Unusable(f"TensorFlow has already divided the CPU into {most} devices. {fix}") from None
    found = gpus if len(gpus) >= count else tf.config.list_logical_devices("CPU")
    names, sums = [device.name for device in found[:count]], tf.distribute.ReductionToOneDevice()
    return TensorFlowDevices(tf.distribute.MirroredStrategy(names, sums), found[0].device_type.lower())


def _tpu_strategy(tpu: AttachedTpu, replicas: int | None) -> Any:
    if tpu.address == "local" and not any(map(tf.config.list_physical_devices, ("TPU_SYSTEM", "TPU"))):
        builds = importlib.metadata.packages_distributions().get("tensorflow", [])
        raise Unusable(
            f"This machine has a TPU, but this TensorFlow ({', '.join(builds)} {tf.__version__}) sees none. Set "
            "KERAS_BACKEND=jax and restart the kernel. TPU images come with JAX."
        )
    try:
        resolver, topology = _started(tpu.address)
    except (tf.errors.OpError, ValueError, RuntimeError) as error:
        raise Unusable(
            f"TensorFlow can't start the TPU ({str(error)[:160]}). Shut down any other kernel that holds it."
        ) from None
    cores = topology.num_tasks * topology.num_tpus_per_task
    if replicas and replicas > cores:
        raise BadValue(f"`replicas` is {replicas}, and this TPU has {cores} devices.")
    some = tf.tpu.experimental.DeviceAssignment.build(topology, num_replicas=replicas) if replicas else None
    return tf.distribute.TPUStrategy(resolver, some)


@functools.cache
def _started(address: str) -> tuple[Any, Any]:
    """Starts the TPU only once, since starting it again would wipe the models that are on it."""
    resolver = tf.distribute.cluster_resolver.TPUClusterResolver(address)
    if address != "local":
        tf.config.experimental_connect_to_cluster(resolver)
    return resolver, tf.tpu.experimental.initialize_tpu_system(resolver)


def specs(batch: Any) -> list[Any]:
    return [tf.TensorSpec(each.shape, tf.as_dtype(each.dtype)) for each in leaves(batch)]


def replace_leaves(structure: Any, flat: Iterable[Any]) -> Any:
    """The structure, with its leaves that are not None replaced in order by the items of `flat`."""
    new = iter(flat)
    return tree.pack_sequence_as(structure, [None if each is None else next(new) for each in tree.flatten(structure)])
