"""The private names of torch that the profiler uses. If a release removes one, the recording says what is missing."""

import sys
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from dlnb.core.private_names import PrivateNames

_names = partial(PrivateNames, "torch")
COMPILED_CALL = "_compiled_call_impl"  # The attribute in which a module's call looks for a compiled form.
COMPILED_MODULE = "_orig_mod"  # The submodule in which the result of torch.compile has the model.
RUN_BACKWARD = "_engine_run_backward"  # The function of torch.autograd through which every backward pass goes.
NEW_STATE = "_init_group"  # The method in which torch's optimizers make their state.
BATCHES_GIVEN = "_num_yielded"  # An attribute of a DataLoader's iterator. Without it, workers' start isn't timed.
INDEX_SAMPLER = "_index_sampler"  # Another. Without it, the samples are counted along a batch's first axis.

# Without these, a torch loop has no steps. CPU, memory and GPUs are still sampled.
STEPS = _names(
    "time training steps",
    run_backward=f"torch.autograd.{RUN_BACKWARD}",
    set_strategy="torch._C._dynamo.eval_frame.set_code_exec_strategy",
    strategy="torch._C._dynamo.eval_frame._FrameExecStrategy",
    skip="torch._C._dynamo.eval_frame._FrameAction.SKIP",
    default="torch._C._dynamo.eval_frame._FrameAction.DEFAULT",
)

# Without these, the forward phase is all the time from the batch to the backward pass, and `ops` lists no modules.
MODULE_CALLS = _names(
    "time the calls of modules",
    lambda: COMPILED_CALL in sys.modules["torch"].nn.Module._wrapped_call_impl.__code__.co_names,
    caller="torch.nn.Module._wrapped_call_impl.__code__",
    call="torch.nn.Module._call_impl",
    loss="torch.nn.modules.loss._Loss",
)

# Without this, the data phase is found as in a loop that has no DataLoader.
LOADERS = _names("time a DataLoader", iterator="torch.utils.data.dataloader._BaseDataLoaderIter")

# Without these, `ops` lists nothing.
OPERATORS = _names(
    "time operators", is_profiling="torch.autograd._profiler_enabled", config="torch.profiler._ExperimentalConfig"
)

# Without these, no activations are counted when memory runs out, nor the graphs that variables keep.
SAVED = "_raw_saved_"  # How the attributes begin in which an autograd node has its saved tensors.
GRAPHS = _names(
    "count the memory of tensors",
    next_number="torch.autograd._get_sequence_nr",
    number="torch._C._FunctionBase._sequence_nr",
    without_functions="torch._C.DisableTorchFunction",
)

# Without these, `tune` tries nothing.
TREES = _names("copy a batch", map_only="torch.utils._pytree.tree_map_only", leaves="torch.utils._pytree.tree_leaves")


def number_of(node: Any) -> int:
    """An autograd node's place in the order in which its thread made the nodes."""
    return int(node._sequence_nr())


def without_torch_functions() -> AbstractContextManager[Any]:
    """Inside, reading a tensor calls no `__torch_function__` of a subclass or a mode.

    It imports nothing, since a thread that imported torch beside the cell's own import could deadlock with it.
    """
    return getattr(sys.modules.get("torch._C"), "DisableTorchFunction", nullcontext)()


def compiled_graphs() -> int:
    """How many graphs torch.compile has made, or 0 if torch doesn't say. It imports nothing."""
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", None)
    return int(counters["stats"]["unique_graphs"]) if counters and "stats" in counters else 0
