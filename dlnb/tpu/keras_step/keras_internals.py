"""Lists the private names of Keras and TensorFlow that dlnb.tpu uses, by the part that needs them.

Each part calls `require()` on its group first. So a release that renames one gives a clear error in that part, where a
patch of the old name would silently do nothing. JAX's unstable interfaces are all in compiler/server.py.
"""

import inspect
import pkgutil
from typing import Any

from dlnb.core.private_names import PrivateNames


def _names(library: str, purpose: str, attributes: dict[str, str], /, **paths: str) -> PrivateNames:
    """`attributes` gives the path of a class, a module or a function, and the names that it must have or use."""

    def probe() -> bool:
        for path, names in attributes.items():
            if missing := set(names.split()) - _known_names(pkgutil.resolve_name(path)):
                raise AttributeError(f"{path} has no {', '.join(sorted(missing))}")
        return True

    return PrivateNames(library, purpose, probe, **paths)


def _known_names(owner: Any) -> set[str]:
    """Reads the methods' code, since making a layer to look at would use up a random seed and a layer's name."""
    members = [owner, *(member for base in getattr(owner, "__mro__", ()) for member in vars(base).values())]
    methods = [inspect.unwrap(member) for member in members if inspect.isfunction(member)]
    return {
        *dir(owner),
        *(name for method in methods if inspect.isfunction(method) for name in method.__code__.co_names),
    }


# Both `check` and `convert` need these.
STEP = _names(
    "keras",
    "trace a training step",
    {
        "keras.Layer": "_flatten_layers _layers _metrics _seed_generators _trainable_variables",
        "keras.Model": "_compile_loss _compile_metrics _loss_tracker _symbolic_build",
        "keras.Sequential": "_functional",
        "keras.Function": "_inputs_struct _outputs_struct _nodes_by_depth",
        "keras.Optimizer": "_trainable_variables",
        "keras.activations.softmax": "_keras_logits",
        "keras.layers.BatchNormalization": "_moments _reduction_axes",
        "keras.metrics.MeanMetricWrapper": "_fn _fn_kwargs",
        "keras.src.ops.node.Node": "_keras_history",
        "keras.src.trainers.compile_utils.CompileLoss": "_flat_losses",
        "keras.src.losses.loss": "apply_mask reduce_weighted_values squeeze_or_expand_to_same_rank "
        "scale_loss_for_distribution unscale_loss_for_distribution",
    },
    reductions="keras.src.losses.loss",
    get_mask="keras.src.backend.common.masking.get_keras_mask",
    set_mask="keras.src.backend.common.masking.set_keras_mask",
    compile_metrics="keras.src.trainers.compile_utils.CompileMetrics",
    metrics_list="keras.src.trainers.compile_utils.MetricsList",
    tracker="keras.src.utils.tracking.Tracker",
)
DATA = _names("keras", "read batches", {}, adapter="keras.src.trainers.data_adapters.get_data_adapter")
SHAPES = _names(
    "keras",
    "find the shapes of the data without a `sample`",
    {"keras.Layer": "_build_shapes_dict", "keras.src.trainers.compile_utils.CompileLoss": "_user_loss"},
    output_spec="keras.src.backend.compute_output_spec",
)
MIXED_PRECISION = _names("keras", "compute in bfloat16", {"keras.Layer": "_convert_input_args _dtype_policy"})
HOST_LAYERS = _names(
    "keras",
    "run text layers on the host",
    {"keras.Layer": "_assert_input_compatibility _call_has_training_arg _convert_input_args"},
)
TRAINING = _names(
    "keras",
    "convert a model",
    {
        "keras.Layer": "_non_trainable_variables",
        "keras.Model": "_flatten_metrics_in_order _get_metrics_result_or_logs _initial_epoch",
        "keras.Variable": "_value",
    },
    is_default="keras.src.utils.python_utils.is_default",
    plain_logs="keras.src.utils.python_utils.pythonify_logs",
)

# On TensorFlow, Keras's versions of these methods add up the replicas' gradients, and only after clipping each.
OPTIMIZER_METHODS = ("_backend_update_step", "_apply_weight_decay", "_backend_increment_gradient_accumulators")
TF_TRAINING = _names(
    "keras",
    "convert a model on TensorFlow",
    {
        "keras.Layer": "_losses",
        "keras.Optimizer": "_distribution_strategy _unique_id _var_key",
        "keras.src.optimizers.base_optimizer.BaseOptimizer": " ".join(OPTIMIZER_METHODS),
    },
    base_optimizer="keras.src.optimizers.base_optimizer.BaseOptimizer",
)
TF_LISTS = _names("tensorflow", "copy a model", {"tensorflow.python.trackable.data_structures.ListWrapper": "_storage"})
TF_GRAPHS = _names("tensorflow", "read a traced step", {}, inner_function="tensorflow.Graph._get_function")
TF_CPUS = _names("tensorflow", "divide the CPU into replicas", {}, context="tensorflow.python.eager.context.context")
