"""The private names of torch that the pipeline uses, and what happens when a release of torch removes one.

Only `_modules`, `_parameters` and `_buffers` are used elsewhere: they are what an `nn.Module` consists of.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import Optimizer
from torch.utils.data import DataLoader, TensorDataset

from dlnb.core.patches import Patches
from dlnb.core.private_names import PrivateNames

if TYPE_CHECKING:
    BatchNorm = nn.modules.batchnorm._BatchNorm
else:
    BatchNorm = nn.BatchNorm1d.__base__
RunningStatsNorm: Any = BatchNorm.__base__  # BatchNorm and InstanceNorm.
Dropout: Any = nn.Dropout.__base__

_names = partial(PrivateNames, "torch")

# Without these, a block that may draw random numbers runs alone, with the global generators seeded. The model is not
# traced, and `background` and `check` are refused.
RANDOM_OPS = _names(
    "give each chunk random generators of its own",
    # FREE_KEY is the only key that torch leaves free. Under a backend's key, generic kernels would replace fast ones.
    lambda: torch._C._dispatch_key_parse(FREE_KEY) is not None and schema(torch.ops.aten.rand.default),
    parse_key="torch._C._dispatch_key_parse",
    key_set="torch._C.DispatchKeySet",
    including="torch._C._IncludeDispatchKeyGuard",
    excluding="torch._C._ExcludeDispatchKeyGuard",
    set_excluding="torch._C._SetExcludeDispatchKeyGuard",
    set_included="torch._C._dispatch_tls_set_dispatch_key_included",
    operator_names="torch._C._dispatch_get_all_op_names",
    has_kernel="torch._C._dispatch_has_kernel_for_dispatch_key",
    overload="torch._C._get_operation_overload",
)
FREE_KEY = "TESTING_ONLY_GenericMode"

# Without these, a trial copies the weights beforehand.
DISPATCH_MODE = _names(
    "see which tensors an operator overwrites",
    lambda: _writes_are_readable(),
    base="torch.utils._python_dispatch.TorchDispatchMode",
    push="torch.utils._python_dispatch._push_mode",
    pop="torch.utils._python_dispatch._pop_mode",
)

# Without these, the model trains as the plain loop would: in one stage and one chunk, with no recomputation.
MODULE_CALL = (
    "_compiled_call_impl"  # If it is set, calling a module runs it. Copies and pickles of the module leave it out.
)
BLOCK_CALLS = _names(
    "take control between a model's layers",
    lambda: _calls_can_be_controlled(),
    call="torch.nn.Module._call_impl",
    next_number="torch.autograd._get_sequence_nr",
    saved_tensor_hooks="torch._C._autograd._top_saved_tensors_default_hooks",
    backward_pass="torch._C._current_graph_task_id",
    in_transform="torch._C._are_functorch_transforms_active",
    function_mode="torch.overrides._get_current_function_mode",
    without_function_mode="torch.overrides._pop_mode_temporarily",
)

# Without these, a language model holds all the logits of a chunk.
LAZY_TENSORS = _names(
    "compute logits in slices",
    make="torch.Tensor._make_wrapper_subclass",
    as_plain="torch._C.DisableTorchFunctionSubclass",
)

# Without these, processes run the model in one stage.
TRACING = _names(
    "trace a model",
    lambda: _writes_are_readable(),
    metadata_check="torch.ops.aten._assert_tensor_metadata.default",
    with_autocast="torch._higher_order_ops.wrap.wrap_with_autocast",
    shape_env="torch.fx.experimental.symbolic_shapes.ShapeEnv",
)

# Without these, every module counts as having hooks, so processes run the model in one stage.
_MODULE_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
MODULE_HOOKS = _names(
    "find a module's hooks",
    lambda: all(hasattr(nn.Identity(), name) for name in _MODULE_HOOKS),
    **{f"global{name}": f"torch.nn.modules.module._global{name}" for name in _MODULE_HOOKS},
)

# Without these, the model trains in one stage and one chunk, since a hook on a weight would see a partial gradient.
_WEIGHT_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
WEIGHT_HOOKS = _names("find a weight's hooks", lambda: all(hasattr(Tensor, name) for name in _WEIGHT_HOOKS))

# Without these, `memory` and `balance_by_size` are refused, and a plan notes that it has not counted all activations.
SAVED_TENSORS = _names("measure activation memory", lambda: list(saved_by(_example_node())))

# Without these, a model's own loss is cut into chunks only with `loss_count`.
LOSS_NODES = _names("read how a loss is averaged", lambda: _loss_nodes_are_readable())

# Without this, a resume says that it can't restore the position of a DataLoader with persistent workers.
LOADER_ITERATOR = "_iterator"  # The attribute in which such a loader keeps its workers between epochs.
PERSISTENT_WORKERS = _names("restore persistent workers", lambda: hasattr(DataLoader(TensorDataset()), LOADER_ITERATOR))

# Without this, the zero-bubble schedule in processes computes the gradients of inputs and weights in one pass.
NODE_INPUTS = _names("split a backward pass", lambda: inputs_of(_example_node()) == 1)

# Without these, gradients are scaled and measured one at a time.
FOREACH = _names("work on many gradients at once", multiply="torch._foreach_mul_", norms="torch._foreach_norm")

# Without this, a run that offloads takes new space on disk for each step's gradients, and frees the old.
STORAGE_USERS = _names("count a storage's tensors", count="torch._C._storage_Use_Count")

# Without these, `engine="distributed"` and `on` are refused.
PIPELINING = _names(
    "run stages in processes",
    lambda: not MODULE_HOOKS.problem and not WEIGHT_HOOKS.problem,
    runtime="torch.distributed.pipelining.schedules._PipelineScheduleRuntime",
    run_actions="torch.distributed.pipelining.schedules._PipelineScheduleRuntime._step_microbatches",
    initialize_stages="torch.distributed.pipelining.schedules._PipelineScheduleRuntime._initialize_stages",
    action="torch.distributed.pipelining.schedules._Action",
    kind="torch.distributed.pipelining.schedules._ComputationType",
    add_send_recv="torch.distributed.pipelining.schedules._add_send_recv",
)
OPTIMIZER_HOOKS = _names(
    "send an optimizer to other processes",
    before_step="torch.optim.optimizer._global_optimizer_pre_hooks",
    after_step="torch.optim.optimizer._global_optimizer_post_hooks",
    install="torch.optim.Optimizer._patch_step_function",
)

CALL_MODULE = "_call_impl"  # The method that runs a module with its hooks.
CONVERT_TENSORS = "_apply"  # The method through which `to`, `half` and the like change a module's weights.
SWAP_MEMORY = "_swap_data_ptr_"  # A storage's method in newer torch. 2.11 lacks it.
COMPILED_MODULE = "_orig_mod"  # The child of the wrapper that torch.compile returns.
STEPPED = "_opt_called"  # A scheduler warns unless its optimizer has this attribute.
SCHEDULERS_WRAPPER = "_wrapped_by_lr_sched"  # Marks the function that a scheduler puts in place of `step`.
LAYER_VERSIONS = "_metadata"  # An attribute of a state_dict.
GRADIENT = ("grad", "_grad")  # The two attributes by which a tensor's gradient is read.
HOOK_TABLES = "_hooks"  # The ending of the attributes in which an optimizer keeps its hooks.
STOP_WORKERS = "_shutdown_workers"  # A method of the iterator of a DataLoader with workers.
DATA_SETTER_CHECK = "_has_compatible_shallow_copy_type"  # A function that an assignment to `tensor.data` calls.


def schema(operator: Any) -> Any:
    """The operator's signature, or None for any other function."""
    return getattr(operator, "_schema", None)


def written(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> list[Any]:
    """The arguments that one of torch's operators changes in place."""
    signature = schema(operator)
    if signature is None or not signature.is_mutable:
        return []
    given = dict(zip((each.name for each in signature.arguments), args, strict=False)) | dict(kwargs or {})
    return [given.get(each.name) for each in signature.arguments if each.alias_info and each.alias_info.is_write]


def _writes_are_readable() -> bool:
    return written(torch.ops.aten.add_.Tensor, ("changed", "read"), None) == ["changed"]


def intercept(patches: Patches, module: nn.Module, handler: Callable[..., Any]) -> None:
    """Until `patches` closes, `module(*args, **kwargs)` is `handler(call, args, kwargs)`. `call` includes its hooks."""
    call = getattr(module, MODULE_CALL) or partial(BLOCK_CALLS.call, module)
    patches.put(module, MODULE_CALL, lambda *args, **kwargs: handler(call, args, kwargs))


def number_of(node: Any) -> int:
    """Each thread numbers the autograd nodes that it makes. Of the nodes that are ready, the highest runs first."""
    return int(node._sequence_nr())


def set_number(node: Any, number: int) -> None:
    node._set_sequence_nr(number)


def version_of(tensor: Tensor) -> int:
    """How often the tensor's memory has been changed in place."""
    return 0 if tensor.is_inference() else tensor._version


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that this one is a view of, or else itself."""
    return tensor if (base := getattr(tensor, "_base", None)) is None else base


def _calls_can_be_controlled() -> bool:
    layer, first, second = nn.Identity(), _example_node(), _example_node()
    vars(layer)[MODULE_CALL] = str
    set_number(first, number_of(second) + 1)
    return layer(1) == "1" and number_of(first) > number_of(second) and version_of(_example()) == 0


def shape_assumptions(sizes: list[Any]) -> tuple[list[Any], list[Any], dict[Any, Any], dict[Any, Any]]:
    """For sizes in a trace: their SymPy expressions, and the trace's conditions, substitutions and ranges for them."""
    expressions = [size.node._expr if isinstance(size, torch.SymInt) else size for size in sizes]
    env = next((size.node.shape_env for size in sizes if isinstance(size, torch.SymInt)), None)
    if env is None:
        return expressions, [], {}, {}
    checks = [*env.guards, *(check for checks in env.deferred_runtime_asserts.values() for check in checks)]
    return expressions, [check.expr for check in checks], dict(env.replacements), dict(env.var_to_range)


def module_hooks(module: nn.Module) -> list[dict[int, Any]]:
    """The module's own tables of hooks: before forward, after forward, before backward, and after backward."""
    return [getattr(module, name, {}) for name in _MODULE_HOOKS]


def has_global_hooks() -> bool:
    return any(getattr(MODULE_HOOKS, name) for name in MODULE_HOOKS.paths)


def weight_hooks(weight: Tensor) -> list[dict[int, Any]]:
    """The weight's own tables of hooks: on its gradient, and after that is accumulated."""
    return [getattr(weight, name, None) or {} for name in _WEIGHT_HOOKS]


def non_persistent_buffers(module: nn.Module) -> Iterable[str]:
    """The names of the buffers that a state_dict leaves out. If torch doesn't say, all of them."""
    return getattr(module, "_non_persistent_buffers_set", module._buffers)


def is_shared(tensor: Tensor) -> bool:
    """Whether another tensor uses its memory. The storage's own Python object is the second user."""
    return users_of(tensor) != 2


def users_of(tensor: Tensor) -> int:
    """How many objects use its memory, or 0 if torch doesn't say."""
    storage = tensor.untyped_storage()
    return 0 if STORAGE_USERS.problem else int(STORAGE_USERS.count(storage._cdata))


def has_step_hooks(optimizer: Optimizer) -> bool:
    """Whether the user's code runs around a step: a hook, or a `step` of theirs. A scheduler's `step` only counts."""
    step = vars(optimizer).get("step")
    if step and not (hasattr(step, SCHEDULERS_WRAPPER) and step.__wrapped__ is type(optimizer).step):
        return True
    everywhere = () if OPTIMIZER_HOOKS.problem else (OPTIMIZER_HOOKS.before_step, OPTIMIZER_HOOKS.after_step)
    if any(not getattr(hook, "__module__", "").startswith("dlnb.") for table in everywhere for hook in table.values()):
        return True
    return any(table for name, table in vars(optimizer).items() if name.endswith(HOOK_TABLES) and "step" in name)


def step_without_hooks(optimizer: Any) -> None:
    """Global hooks, such as a profiler's, would count each call as a step."""
    step = type(optimizer).step
    (step.__wrapped__ if getattr(step, "hooked", False) else step)(optimizer)


def mark_stepped(optimizer: Optimizer) -> None:
    setattr(optimizer, STEPPED, True)


def inputs_of(node: Any) -> int:
    """How many gradients an autograd node receives."""
    return len(node._input_metadata)


def saved_by(node: Any) -> Iterator[Tensor]:
    """The tensors that an autograd node keeps for the backward pass."""
    for name in _saved_names(node.__class__):
        slots = [slot for slot in _listed(getattr(node, name)) if slot is not None]
        found = [slot.data for slot in slots] if all(map(_shows_data, slots)) else _unpacked(node, name)
        yield from (each for each in found if isinstance(each, Tensor))


def _shows_data(slot: Any) -> bool:
    return hasattr(slot, "data")


def _unpacked(node: Any, name: str) -> Any:
    """torch 2.8 shows a saved tensor only by unpacking it. A layer that checkpoints itself then counts as 0 bytes."""
    is_custom = isinstance(node, torch.autograd.function.BackwardCFunction)
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("dlnb is measuring memory"):
            return _listed(node.saved_tensors if is_custom else getattr(node, name.removeprefix("_raw")))
    except RuntimeError:  # Unpacking needs those hooks, or the tensor was overwritten, as backward will report.
        return []


def _listed(value: Any) -> Any:
    return value if isinstance(value, tuple | list) else [value]


@cache
def _saved_names(kind: Any) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


class Term(NamedTuple):
    """One of the terms that a loss adds up."""

    kind: str  # "labels" for torch's cross-entropy, "mean", "sum" or "unknown"
    divisors: tuple[Any, ...]  # Kept as tensors, since reading a tensor's value waits for its GPU.


_LINEAR = ("Add", "Sub", "Mul", "Neg", "ToCopy", "Clone", "View", "Squeeze", "Alias")
_MEAN = 1  # torch's number for that reduction.


def loss_terms(node: Any, divisors: tuple[Any, ...] = ()) -> Iterator[Term]:
    """Reads, from the last autograd nodes of a loss, what each of its terms was divided by."""
    name = node.name().partition("Backward")[0] if node else ""
    children = [child for child, _ in node.next_functions] if node else []
    if name in _LINEAR and (name != "Mul" or None in children or len(children) == 1):
        for child in filter(None, children):
            yield from loss_terms(child, divisors)
    elif name == "Div" and not any(children[1:]):
        yield from loss_terms(children[0], (*divisors, node._saved_other))
    elif name.startswith("NllLoss") and node._saved_reduction == _MEAN:
        yield Term("labels", (*divisors, node._saved_total_weight))
    elif name == "Mean":
        yield Term("mean", (*divisors, math.prod(node._saved_self_sym_sizes)))
    elif getattr(node, "_saved_reduction", None) == _MEAN and hasattr(node, "_saved_self"):
        yield Term("mean", (*divisors, node._saved_self.numel()))
    elif name == "Sum" or hasattr(node, "_saved_reduction"):
        yield Term("mean" if divisors else "sum", divisors)
    else:
        yield Term("unknown", ())


def _loss_nodes_are_readable() -> bool:
    """A renamed node would read as "unknown", and the check of the loss would pass without having checked."""
    x, labels = _example(), torch.tensor([0, -100], device="cpu")
    with torch.enable_grad():
        loss = functional.cross_entropy(x, labels) + 2 * x.mean() - functional.mse_loss(x, x.detach()) + x.sum() / 5
        loss = (-loss).double().clone().view(1).squeeze()[...] + x.sum()
    found = [(term.kind, math.prod(map(float, term.divisors))) for term in loss_terms(loss.grad_fn)]
    return found == [("labels", 1), ("mean", 6), ("mean", 6), ("mean", 5), ("sum", 1)]


def _example() -> Tensor:
    return torch.ones(2, 3, device="cpu", dtype=torch.float32, requires_grad=True)


def _example_node() -> Any:
    with torch.enable_grad():
        return _example().exp().grad_fn
