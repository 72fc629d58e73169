"""Sets up and ends one `with dlnb.pipelined(model)`. Everything that it patches is put back."""

import traceback
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext
from functools import partial
from importlib import import_module
from typing import Any

import torch
import torch.utils.checkpoint
from torch import nn
from torch.nn.modules import module as torch_modules

from dlnb.core.errors import BadValue, Busy
from dlnb.core.interrupts import deferred, interrupt_safe, interruptible, never_lost
from dlnb.core.patches import Patches
from dlnb.machine.memory import is_out_of_memory
from dlnb.pipeline.common import error_notes
from dlnb.pipeline.common.devices import CPU
from dlnb.pipeline.common.torch_internals import BLOCK_CALLS, CALL_MODULE
from dlnb.pipeline.model import compiled
from dlnb.pipeline.own_loop.passes.blocks import BlockCalls
from dlnb.pipeline.own_loop.passes.eviction import Evictor
from dlnb.pipeline.own_loop.passes.overlap import Overlap
from dlnb.pipeline.own_loop.patches.backward import Backward
from dlnb.pipeline.own_loop.patches.calls import Calls
from dlnb.pipeline.own_loop.patches.check import check
from dlnb.pipeline.own_loop.patches.moves import Moves
from dlnb.pipeline.own_loop.patches.steps import Steps
from dlnb.pipeline.own_loop.placement.arrangement import Arrangement
from dlnb.pipeline.own_loop.placement.models import Models
from dlnb.pipeline.own_loop.placement.weight_graphs import WeightGraphs
from dlnb.pipeline.own_loop.progress import Progress
from dlnb.pipeline.plans.options import PlanOptions
from dlnb.pipeline.training.model_lock import lock_weights
from dlnb.pipeline.training.run import Run
from dlnb.pipeline.view import View

_ADAPTERS = {
    "transformers.trainer": "trainer",
    "accelerate.accelerator": "accelerator",
    "lightning.pytorch": "lightning_trainer",
    "pytorch_lightning": "lightning_trainer",
}
_DATA_PARALLEL = (
    "The model is wrapped in DataParallel, which needs all of it on every GPU. Call the model itself, and dlnb spreads "
    "its layers over the GPUs. If a trainer has wrapped it, show that trainer only one GPU."
)
_open: list[Run] = []


@interrupt_safe
def running(model: nn.Module, fixed: PlanOptions, checks: bool, view: View, settings: dict[str, str]) -> Iterator[Run]:
    BLOCK_CALLS.require()
    if _open:
        raise Busy("`%%gpipe` or `dlnb.pipelined` is already on. One covers every model that its cell calls.")
    if (
        torch.distributed.is_available()
        and torch.distributed.is_initialized()
        and torch.distributed.get_world_size() > 1
    ):
        raise BadValue("This process is one of several that train together. `dlnb.pipelined` needs just one.")
    cleanup, progress, status, report = ExitStack(), None, "failed", ""
    try:
        with deferred():
            lock = lock_weights(model.parameters(), cleanup)
            progress = Progress(view, model, settings)
            _open.append(progress.run)
            cleanup.callback(_open.clear)
            lock.run = progress.run
            calls = _install(model, fixed, checks, progress, cleanup)
        # The user's code may combine weights that are now on different devices, as a moving average of them does.
        with WeightGraphs() if set(calls.arrangement.given) != {CPU} else nullcontext():
            yield progress.run
        interruptible(calls.overlap.finish)
        status = "finished"
    except KeyboardInterrupt:
        status = "interrupted"
        raise
    except Exception as error:
        if is_out_of_memory(error):
            error.add_note("dlnb: out of memory. Use smaller batches with more accumulation steps, or `chunks=4`.")
            traceback.clear_frames(error.__traceback__)  # Otherwise the frames would keep their tensors alive.
        report = error_notes.report(error, with_frames=False)
        raise
    finally:
        with deferred():
            try:
                cleanup.close()
            finally:
                if progress:
                    progress.close(status, report)


def _install(model: nn.Module, fixed: PlanOptions, checks: bool, progress: Progress, cleanup: ExitStack) -> Calls:
    """When `cleanup` closes, the patches go first, then the threads and the budget, and then the models move back."""
    models, resources, patches = Models(model), ExitStack(), Patches()
    arrangement = Arrangement(models, fixed, resources, progress.warn)
    evictor = Evictor(arrangement, progress.warn)
    blocks = progress.blocks = BlockCalls(arrangement, evictor, progress.note)
    calls = Calls(blocks, Overlap(arrangement, blocks.turns, patches, progress.note))
    moves = Moves(calls, progress.warn)
    for step in (
        arrangement.restore,
        moves.finish,
        resources.close,
        progress.weigh,
        patches.close,
    ):
        cleanup.callback(step)
    arrangement.is_compiled = compiled.run_eagerly(model, resources)
    arrangement.on_change.append(progress.on_plan)
    calls.before_call.append(progress.on_call)
    if checks:
        calls.before_call.insert(0, partial(_check_once, calls, progress))
    _route_calls(calls, patches)
    patches.enter_context(never_lost())
    _save_all_generators(arrangement, patches)
    for part in (Backward(calls, progress.on_loss), Steps(calls, progress.on_step), moves, progress, blocks.heads):
        part.install(patches)
    patches.enter_context(torch_modules.register_module_module_registration_hook(models.note_change))
    patches.enter_context(torch_modules.register_module_parameter_registration_hook(models.note_change))
    for library, adapter in _ADAPTERS.items():
        patches.when_imported(library, partial(_adapt, adapter, library, calls, progress, patches))
    return calls


def _adapt(adapter: str, library: str, calls: Calls, progress: Progress, patches: Patches) -> None:
    import_module(f"dlnb.pipeline.own_loop.adapters.{adapter}").install(library, calls, progress, patches)


def _route_calls(calls: Calls, patches: Patches) -> None:
    """Patches the class, since PEFT never calls the model that it wraps, and other models are not known yet."""
    plain, here, routes = BLOCK_CALLS.call, calls.blocks.here, [calls.route]

    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if here.passes or not routes:
            return plain(module, *args, **kwargs)
        if isinstance(module, nn.DataParallel) and len(module.device_ids) > 1 and calls.is_users_thread:
            raise BadValue(_DATA_PARALLEL)
        return routes[0](module, partial(plain, module), args, kwargs)

    patches.callback(routes.clear)  # Other code may have kept `call`.
    patches.wrap(nn.Module, CALL_MODULE, call)


def _save_all_generators(arrangement: Arrangement, patches: Patches) -> None:
    """torch's checkpointing saves the generators of the devices that a block's inputs are on before they move."""
    plain = torch.utils.checkpoint.get_device_states

    def states(*args: Any) -> Any:
        return plain(*args, *(torch.empty(0, device=each) for each in set(arrangement.devices) - {CPU}))

    patches.wrap(torch.utils.checkpoint, "get_device_states", states)


def _check_once(calls: Calls, progress: Progress, module: nn.Module, args: Any, kwargs: Any) -> None:
    if not (torch.is_grad_enabled() and any(weight.requires_grad for weight in module.parameters())):
        return
    listener, progress.counts = calls.before_call.pop(0), False
    try:
        report = check(calls, module, (args, kwargs))
    finally:
        progress.counts, calls.blocks.turns.chunk = True, 0
    if report:
        progress.note(report)
    else:
        calls.before_call.insert(0, listener)
