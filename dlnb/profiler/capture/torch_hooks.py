"""Hooks torch's forward passes, backward passes, optimizers and DataLoaders, and reports them to the step timer.

Nothing is put on the user's own objects, where a copy or a pickle would keep it. Each hook does nothing while
torch.compile traces it, and is never compiled itself.
"""

import multiprocessing
import sys
import types
from collections.abc import Callable, Iterable, Mapping, Sized
from functools import partial
from threading import get_ident
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling
from torch.jit import is_tracing  # type: ignore[attr-defined]
from torch.nn import Module
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, Subset

from dlnb.core.patches import Patches
from dlnb.profiler import torch_internals
from dlnb.profiler.capture.model_calls import ModelCalls
from dlnb.profiler.capture.step_timer import StepTimer
from dlnb.profiler.capture.worker_lines import WorkerLines
from dlnb.profiler.store.records import BACKWARD, DATA, FORWARD, OPTIMIZER, ReportFacts
from dlnb.profiler.torch_internals import COMPILED_CALL, GRAPHS, LOADERS, MODULE_CALLS, RUN_BACKWARD, STEPS


class ForwardHook:
    """Times the outermost module's call, by posing as that module's compiled form.

    It is a descriptor on `nn.Module`. A global forward hook would slow every module, and make torch.compile recompile.
    """

    def __init__(self, timer: StepTimer, calls: ModelCalls) -> None:
        self.label: Callable[[Module, Any], Any] | None = None  # While operators are timed, wraps every module's call.
        self._timer, self._calls, self._counted_module = timer, calls, 0

    def install(self, patches: Patches) -> None:
        self._caller, self._loss = MODULE_CALLS.caller, MODULE_CALLS.loss
        self._next_node = float if GRAPHS.problem else GRAPHS.next_number
        patches.put(Module, COMPILED_CALL, self)

    def __get__(self, module: Any, _: Any = None) -> Any:
        if module is None:
            return None
        if is_dynamo_compiling() or (self._timer.busy and self.label is None):
            return module.__dict__.get(COMPILED_CALL)
        call = module.__dict__.get(COMPILED_CALL)
        if sys._getframe(1).f_code is not self._caller:
            return call
        if self.label:
            call = self.label(module, call or module._call_impl)
        return partial(self._timed, module, call or module._call_impl) if self._timer.is_timing() else call

    def __set__(self, module: Module, compiled: Any) -> None:
        module.__dict__[COMPILED_CALL] = compiled

    def __delete__(self, module: Module) -> None:
        del module.__dict__[COMPILED_CALL]

    def _timed(self, module: Module, call: Any, /, *args: Any, **keywords: Any) -> Any:
        __tracebackhide__ = True
        timer, calls, with_grad, is_loss = self._timer, self._calls, is_grad_enabled(), isinstance(module, self._loss)
        if calls.observers and not is_loss:
            timer.leave_out(calls.tell, "on_call", module, args, keywords)
        outer = timer.enter(FORWARD, with_grad, is_loss)
        try:
            shape = _shape(args or keywords)
            wants_rows = with_grad and timer.wants_rows and not timer.has_loader_rows
            if wants_rows and (not timer.rows or id(module) == self._counted_module):
                timer.rows += shape[0] if shape else 0
                timer.wants_rows, self._counted_module = False, id(module)
            if not is_loss:
                calls.note(module, shape, self._next_node())
            output = call(*args, **keywords)
        finally:
            seconds = timer.leave(outer)
        if calls.observers and not is_loss:
            calls.tell("on_return", seconds)
        if calls.jobs:
            timer.leave_out(calls.run_jobs, output)
        return output


def hook_steps(
    patches: Patches, timer: StepTimer, calls: ModelCalls, report_facts: ReportFacts, new_loader: list[Any]
) -> None:
    """Hooks backward passes and optimizers. A backward pass shows that the loader in `new_loader` is trained on."""
    run_backward = getattr(torch.autograd, RUN_BACKWARD)
    has_nested_steps = False  # Whether an optimizer has called another.

    def backward(*args: Any, **keywords: Any) -> Any:
        __tracebackhide__ = True
        if is_dynamo_compiling():
            return run_backward(*args, **keywords)
        if not timer.is_timing():
            calls.has_backward_threads |= not timer.busy and get_ident() != timer.owner
            return run_backward(*args, **keywords)
        if new_loader:
            report_facts({"loader": new_loader.pop()})
        outer = timer.enter(BACKWARD)
        try:
            return run_backward(*args, **keywords)
        finally:
            timer.leave(outer)

    def before_step(*_: Any) -> None:
        nonlocal has_nested_steps
        if is_dynamo_compiling():
            return
        if timer.phase == OPTIMIZER:
            has_nested_steps = True
        else:
            timer.enter_optimizer()

    def after_step(optimizer: Any, *_: Any) -> None:
        if is_dynamo_compiling():
            timer.compiled_optimizer = optimizer  # torch.compile replays an assignment, with no graph break.
        elif not (has_nested_steps and _within_a_step()):
            if calls.observers and timer.is_timing():
                calls.tell("on_optimizer", optimizer)
            timer.leave_optimizer(optimizer)

    patches.wrap(torch.autograd, RUN_BACKWARD, backward)
    patches.callback(register_optimizer_step_pre_hook(before_step).remove)
    patches.callback(register_optimizer_step_post_hook(after_step).remove)


def hook_loaders(
    patches: Patches,
    timer: StepTimer,
    calls: ModelCalls,
    workers: WorkerLines,
    report_facts: ReportFacts,
    new_loader: list[Any],
) -> None:
    """Hooks DataLoaders. `new_loader` gets the settings of each loader that is begun with gradients on."""
    begin, fetch = DataLoader.__iter__, LOADERS.iterator.__next__

    def iterate(loader: Any) -> Any:
        __tracebackhide__ = True
        if is_dynamo_compiling():
            return begin(loader)
        if not timer.is_timing():
            if timer.self_reporting and is_grad_enabled():
                report_facts({"loader": _loader_settings(loader)})
            return begin(loader)
        new_loader[:] = [_loader_settings(loader)] * is_grad_enabled()
        if loader.num_workers:
            workers.expect_workers()
        timer.begin_loader()
        try:
            calls.tell("on_loader", loader, iterator := begin(loader))
            return iterator
        finally:
            workers.forking_thread = 0
            timer.leave_loader(0, restart=True)

    def next_batch(iterator: Any) -> Any:
        __tracebackhide__ = True
        if is_dynamo_compiling() or not timer.is_timing():
            return fetch(iterator)
        batch, first = None, getattr(iterator, torch_internals.BATCHES_GIVEN, 1) == 0
        timer.enter(DATA)
        try:
            batch = fetch(iterator)
            if calls.observers:
                calls.tell("on_batch", iterator)
            return batch
        finally:
            timer.leave_loader(_samples(iterator, batch), first or batch is None)
            if batch is None:
                new_loader.clear()
                timer.end_loader()

    patches.wrap(DataLoader, "__iter__", iterate)
    patches.wrap(LOADERS.iterator, "__next__", next_batch)


def never_compile(modules: Iterable[types.ModuleType], nor_callees: bool = False) -> None:
    """Marks these modules' functions as skipped. After a graph break, torch.compile would compile them otherwise."""

    def skip(code: types.CodeType) -> None:
        STEPS.set_strategy(code, STEPS.strategy(STEPS.skip, STEPS.skip if nor_callees else STEPS.default))
        for inner in code.co_consts:
            if isinstance(inner, types.CodeType):
                skip(inner)

    for module in modules:
        own = [each for each in vars(module).values() if getattr(each, "__module__", "") == module.__name__]
        for function in [*own, *(member for each in own if isinstance(each, type) for member in vars(each).values())]:
            function = function.fget if isinstance(function, property) else function
            if isinstance(function, types.FunctionType):
                skip(function.__code__)


def _within_a_step() -> bool:
    """Whether the optimizer that called the hook was itself called from a `step`, such as its subclass's."""
    wrapper = sys._getframe(2)
    frame = wrapper.f_back
    for _ in range(8):
        if frame is None or frame.f_code is wrapper.f_code:
            return frame is not None
        frame = frame.f_back
    return False


def _samples(iterator: Any, batch: Any) -> int:
    """How many samples a DataLoader put into its latest batch. Its own count holds whichever axis they are on."""
    sampler: Any = getattr(iterator, torch_internals.INDEX_SAMPLER, None)
    given = getattr(iterator, torch_internals.BATCHES_GIVEN, 0)
    # With a batch size of 1, the data set's items may be whole batches.
    if batch is None or not given or type(sampler) is not BatchSampler or sampler.batch_size == 1:
        return _rows(batch)
    if not isinstance(sampler.sampler, Sized):
        return _rows(batch)
    return int(min(sampler.batch_size, len(sampler.sampler) - (given - 1) * sampler.batch_size))


def _rows(batch: Any) -> int:
    return shape[0] if (shape := _shape(batch)) else 0


def _shape(batch: Any, depth: int = 3) -> tuple[int, ...]:
    """The shape of the first tensor in a batch, or an empty one if it has none."""
    if type(batch) in (list, tuple) and batch and type(batch[0]) is Tensor:
        batch = batch[0]
    if type(batch) is Tensor:
        try:
            return () if is_tracing() else batch.shape
        except RuntimeError:  # A nested tensor.
            return ()
    if depth and isinstance(batch, tuple | list | Mapping):
        for part in batch.values() if isinstance(batch, Mapping) else batch[:4]:
            if (shape := _shape(part, depth - 1)) and shape[0]:
                return shape
    return ()


def _loader_settings(loader: Any) -> dict[str, Any]:
    dataset = loader.dataset
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    context = loader.multiprocessing_context
    method = context.get_start_method() if context else multiprocessing.get_start_method(allow_none=True)
    parts = [dataset, loader.collate_fn, *getattr(dataset, "__dict__", {}).values()]
    owners = [part if isinstance(part, types.FunctionType) else type(part) for part in parts]
    own = [owner.__name__ for owner in owners if owner.__module__ == "__main__"]
    own = ["the lambda, as a def," if name == "<lambda>" else name for name in own]
    return {
        "workers": loader.num_workers,
        "persistent": bool(loader.persistent_workers),
        "pinned": bool(loader.pin_memory),
        "iterable": isinstance(dataset, IterableDataset),
        "forks": (method or multiprocessing.get_all_start_methods()[0]) == "fork",
        "in_main": own[0] if own else "",
        "in_cell": not hasattr(sys.modules.get("__main__"), "__file__"),
    }
