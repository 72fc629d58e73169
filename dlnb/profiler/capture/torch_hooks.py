"""Reports torch's calls to the stepper.

Nothing is put on the user's own objects, where a copy or a pickle would keep it. Each hook does nothing while
torch.compile traces it, and is never compiled itself.
"""

import multiprocessing
import sys
import types
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling
from torch.nn import Module
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.data import DataLoader, IterableDataset, Subset

from dlnb.core.patches import Patches
from dlnb.profiler.capture.step_timer import Stepper
from dlnb.profiler.capture.torch_internals import (
    BATCHES_GIVEN,
    COMPILED_CALL,
    LOADERS,
    MODULE_CALLS,
    RUN_BACKWARD,
    STEPS,
)
from dlnb.profiler.store.records import BACKWARD, DATA, FORWARD, OPTIMIZER


class Forward:
    """Stands where a module's call looks for its compiled form, and offers a timed one to the outermost module.

    A global forward hook would slow every module, and make torch.compile compile again.
    """

    def __init__(self, stepper: Stepper) -> None:
        self.label: Callable[[Module, Any], Any] | None = None  # Wraps the calls of inner modules too.
        self._stepper, self._first = stepper, 0

    def install(self, patches: Patches) -> None:
        self._caller, self._loss = MODULE_CALLS.caller, MODULE_CALLS.loss
        patches.put(Module, COMPILED_CALL, self)

    def __get__(self, module: Any, _: Any = None) -> Any:
        if module is None:
            return None
        if is_dynamo_compiling() or (self._stepper.busy and self.label is None):
            return module.__dict__.get(COMPILED_CALL)
        call = module.__dict__.get(COMPILED_CALL)
        if sys._getframe(1).f_code is not self._caller:
            return call
        if self.label:
            call = self.label(module, call or module._call_impl)
        return partial(self._timed, module, call or module._call_impl) if self._stepper.listens() else call

    def __set__(self, module: Module, compiled: Any) -> None:
        module.__dict__[COMPILED_CALL] = compiled

    def __delete__(self, module: Module) -> None:
        del module.__dict__[COMPILED_CALL]

    def _timed(self, module: Module, call: Any, /, *args: Any, **keywords: Any) -> Any:
        __tracebackhide__ = True
        stepper, graded = self._stepper, is_grad_enabled()
        outer = stepper.enter(FORWARD, graded, isinstance(module, self._loss))
        try:
            if graded and stepper.wants_rows and not stepper.loads and (not stepper.rows or id(module) == self._first):
                stepper.rows += _rows(args or keywords)
                stepper.wants_rows, self._first = False, id(module)
            return call(*args, **keywords)
        finally:
            stepper.leave(outer)


def hook_steps(patches: Patches, stepper: Stepper, tell: Callable[[dict[str, Any]], None], begun: list[Any]) -> None:
    """Hooks backward passes and optimizers. A backward pass reports the loader in `begun` as the training loader."""
    run_backward = getattr(torch.autograd, RUN_BACKWARD)
    nests = False  # Whether an optimizer has called another.

    def backward(*args: Any, **keywords: Any) -> Any:
        __tracebackhide__ = True
        if is_dynamo_compiling() or not stepper.listens():
            return run_backward(*args, **keywords)
        if begun:
            tell({"loader": begun.pop()})
        outer = stepper.enter(BACKWARD)
        try:
            return run_backward(*args, **keywords)
        finally:
            stepper.leave(outer)

    def before_step(*_: Any) -> None:
        nonlocal nests
        if is_dynamo_compiling():
            return
        if stepper.phase == OPTIMIZER:
            nests = True
        else:
            stepper.enter_optimizer()

    def after_step(optimizer: Any, *_: Any) -> None:
        if is_dynamo_compiling():
            stepper.unseen = optimizer  # Compiled code repeats an assignment.
        elif not (nests and _within_a_step()):
            stepper.leave_optimizer(optimizer)

    patches.wrap(torch.autograd, RUN_BACKWARD, backward)
    patches.callback(register_optimizer_step_pre_hook(before_step).remove)
    patches.callback(register_optimizer_step_post_hook(after_step).remove)


def hook_loaders(patches: Patches, stepper: Stepper, tell: Callable[[dict[str, Any]], None], begun: list[Any]) -> None:
    """Hooks DataLoaders. While a loader is being read with gradients on, `begun` holds its settings."""
    begin, fetch = DataLoader.__iter__, LOADERS.iterator.__next__

    def iterate(loader: Any) -> Any:
        __tracebackhide__ = True
        if is_dynamo_compiling():
            return begin(loader)
        if not stepper.listens():
            if stepper.muted and is_grad_enabled():
                tell({"loader": _describe(loader)})
            return begin(loader)
        begun[:] = [_describe(loader)] * is_grad_enabled()
        stepper.begin_loader()
        try:
            return begin(loader)
        finally:
            stepper.leave_loader(0, restart=True)

    def next_batch(iterator: Any) -> Any:
        __tracebackhide__ = True
        if is_dynamo_compiling() or not stepper.listens():
            return fetch(iterator)
        batch, first = None, getattr(iterator, BATCHES_GIVEN, 1) == 0
        stepper.enter(DATA)
        try:
            batch = fetch(iterator)
            return batch
        finally:
            stepper.leave_loader(_rows(batch), first or batch is None)
            if batch is None:
                begun.clear()
                stepper.end_loader()

    patches.wrap(DataLoader, "__iter__", iterate)
    patches.wrap(LOADERS.iterator, "__next__", next_batch)


def never_compile(modules: Iterable[types.ModuleType]) -> None:
    """Past a graph break, torch.compile would compile each of these modules' functions that is called."""

    def skip(code: types.CodeType) -> None:
        STEPS.set_strategy(code, STEPS.strategy(STEPS.skip, STEPS.default))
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
    """Whether the optimizer whose hook this is was called by another's step, or by its subclass's."""
    wrapper = sys._getframe(2)
    frame = wrapper.f_back
    for _ in range(8):
        if frame is None or frame.f_code is wrapper.f_code:
            return frame is not None
        frame = frame.f_back
    return False


def _rows(batch: Any, depth: int = 3) -> int:
    """The length of the first tensor."""
    if type(batch) in (list, tuple) and batch and type(batch[0]) is Tensor:
        batch = batch[0]
    if type(batch) is Tensor:
        try:
            return 0 if torch.jit.is_tracing() else batch.shape[0]
        except (IndexError, RuntimeError):  # A scalar, or a nested tensor.
            return 0
    if depth and isinstance(batch, tuple | list | Mapping):
        for part in batch.values() if isinstance(batch, Mapping) else batch[:4]:
            if rows := _rows(part, depth - 1):
                return rows
    return 0


def _describe(loader: Any) -> dict[str, Any]:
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
