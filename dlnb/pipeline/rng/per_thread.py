"""Gives a background run, or a chunk, its own copy of the process-wide random generators.

A run's loader and the notebook's cells both call `torch.rand`, `random.random` and `np.random.seed`, in two threads
at once. So while a run trains, those functions look up which thread called them. The run's threads get the
run's generators, and so do the threads that they start and the tasks that they give to a thread pool. Every other
thread gets the process's.

A GPU's fused dropout and attention take no generator, and read the device's default one. The run borrows it for one
operation at a time, under a lock which the notebook's thread takes for its own random operations on a GPU.
"""

import inspect
import os
import random
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache, partial
from itertools import repeat
from multiprocessing.pool import ThreadPool
from types import ModuleType
from typing import Any

import numpy as np
import torch

from dlnb.core.patches import Patches
from dlnb.pipeline.rng import random_ops

_GPU_SEEDING = ("manual_seed", "manual_seed_all")
_GPU_FUNCTIONS = (*_GPU_SEEDING, "seed", "seed_all", "initial_seed", "get_rng_state", "set_rng_state")
_POOL_METHODS = ("apply_async", "map", "map_async", "starmap", "starmap_async", "imap", "imap_unordered")
_HERE = threading.local()


class _Process:
    def __init__(self) -> None:
        self.borrowing = threading.RLock()  # Held while a default generator of the process has a run's state.
        self.counting = threading.Lock()
        self.runs = 0
        self.scanned = False  # Whether every module has the routed functions, and not only their own modules.
        self.patches = Patches()


_process = _Process()


class Generators:
    """The generators of one run. They begin as copies of the process-wide generators."""

    ended = False

    def __init__(self) -> None:
        self.python, self.numpy = random.Random(), np.random.RandomState()
        self.python.setstate(random.getstate())
        self.numpy.set_state(np.random.get_state(False))
        self._torch = {torch.device("cpu"): torch.Generator().set_state(torch.get_rng_state())}

    def on(self, device: torch.device) -> torch.Generator:
        shared = process_generator(device)
        if shared.device not in self._torch:
            with _process.borrowing:
                self._torch[shared.device] = torch.Generator(shared.device).set_state(shared.get_state())
        return self._torch[shared.device]


def current() -> Generators | None:
    own = getattr(_HERE, "generators", None)
    return None if own is None or own.ended else own  # A thread can outlive the run that started it.


def default_generator(device: torch.device) -> torch.Generator:
    """The generator that this thread's random operations use on `device`."""
    own = current()
    return own.on(device) if own else process_generator(device)


@contextmanager
def using(generators: Generators | None, handler: random_ops.Handler | None = None) -> Iterator[None]:
    """Inside, this thread draws from `generators`, or with None from the process's.

    `handler` runs torch's random operators, if they need more than that.
    """
    outer, _HERE.generators = current(), generators
    try:
        with random_ops.random_operators(handler or _run_random_operator):
            yield
    finally:
        _HERE.generators = outer


@contextmanager
def routing(everywhere: bool = True) -> Iterator[Generators]:
    """Routes the random functions by thread while a run lasts, and yields its generators. Any thread may leave.

    `from random import shuffle` copies a name. To replace such copies `everywhere` takes some milliseconds.
    """
    own, patches = Generators(), _process.patches
    with _process.counting:
        if everywhere and not _process.scanned:
            _route(lambda: list(sys.modules.values()))
            _process.scanned = True
            patches.callback(setattr, _process, "scanned", False)
        if not _process.runs:
            _route(lambda: [random, np.random, torch.cuda])
            patches.put(torch.random, "default_generator", _DefaultGenerator())
            sys.modules["numpy.random.mtrand"].__class__ = _Mtrand
            patches.callback(setattr, sys.modules["numpy.random.mtrand"], "__class__", ModuleType)
            patches.wrap(threading.Thread, "start", _starting(threading.Thread.start))
            patches.wrap(ThreadPoolExecutor, "submit", _submitting(ThreadPoolExecutor.submit))
            patches.wrap(Future, "add_done_callback", _submitting(Future.add_done_callback))
            for name in _POOL_METHODS:
                patches.wrap(ThreadPool, name, _submitting(getattr(ThreadPool, name)))
        _process.runs += 1
    try:
        yield own
    finally:
        with _process.counting:
            _process.runs, own.ended = _process.runs - 1, True
            if not _process.runs:
                patches.close()


@contextmanager
def apart() -> Iterator[None]:
    """Inside, this thread draws from copies of its generators. Rewinding shared ones would upset a loader's threads."""
    with routing() as own, using(own):
        yield


def share_gpus(devices: Iterable[torch.device]) -> None:
    """Until the last run ends, this thread's random operators wait while a run has borrowed a GPU's generator."""
    if any(device.type == "cuda" for device in devices):
        random_ops.set_default_handler(_run_random_operator)


def call_with(generator: torch.Generator, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Runs an intercepted random operator so that it draws from `generator`, whether or not it takes one."""
    if overload := random_ops.with_generator(operator):
        return overload(*args, **{**kwargs, "generator": generator})
    if generator.device.type == "cpu" and current():
        # On a CPU, such an operator calls other random operators, which do take a generator.
        return random_ops.call_intercepting(operator, args, kwargs, partial(call_with, generator))
    with swapped_state(generator, process_generator(generator.device)):
        return operator(*args, **kwargs)


@contextmanager
def swapped_state(generator: torch.Generator, default: torch.Generator) -> Iterator[None]:
    """Inside, `default` has the state of `generator`. At the end, `generator` takes the advanced state back."""
    with _process.borrowing:
        before = default.get_state()
        try:
            default.set_state(generator.get_state())
            yield
        finally:
            generator.set_state(default.get_state())
            default.set_state(before)


def process_generator(device: torch.device) -> torch.Generator:
    if device.type == "cuda":
        torch.cuda.init()
        return torch.cuda.default_generators[torch.cuda.current_device() if device.index is None else device.index]
    return torch.default_generator


def _run_random_operator(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    own, device = current(), random_ops.device_of(args, kwargs)
    if own and device.type in ("cpu", "cuda") and not random_ops.has_generator(args, kwargs):
        return call_with(own.on(device), operator, args, kwargs)
    if not _process.runs:
        random_ops.set_default_handler(None)
    with _process.borrowing if device.type == "cuda" else nullcontext():
        return operator(*args, **kwargs)


def _call_using(generators: Generators | None, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with using(generators):
        return function(*args, **kwargs)


def _starting(start: Callable[[threading.Thread], None]) -> Callable[[threading.Thread], None]:
    def start_inheriting(thread: threading.Thread) -> None:
        def run(own: Generators, target: Callable[[], None]) -> None:
            del thread.run  # It refers to the thread, which would keep what the thread holds until a collection.
            _call_using(own, target)

        if own := current():
            vars(thread)["run"] = partial(run, own, thread.run)
        start(thread)

    return start_inheriting


def _submitting(submit: Callable[..., Any]) -> Callable[..., Any]:
    """A pool's threads can work for the run and for the notebook in turn, so each task takes its generators along.

    So do its callbacks, and the iterable of `imap`, which another of the pool's threads reads.
    """
    signature = inspect.signature(submit)

    def submit_inheriting(*args: Any, **kwargs: Any) -> Any:
        call, inheriting = signature.bind(*args, **kwargs), partial(_call_using, current())
        for name, value in call.arguments.items():
            if name in ("fn", "func", "callback", "error_callback") and value is not None:
                call.arguments[name] = partial(inheriting, value)
            elif name == "iterable" and submit.__name__.startswith("imap"):
                call.arguments[name] = map(partial(inheriting, next), repeat(iter(value)))
        return submit(*call.args, **call.kwargs)

    return submit_inheriting


class _Routed:
    """Replaces a function such as `random.shuffle`. It compares equal to the original, since Numba looks that up."""

    def __init__(self, module: ModuleType, name: str, call: Callable[..., Any]) -> None:
        self.__wrapped__, self._place, self._call = getattr(module, name), (module.__name__, name), call
        self.__doc__, self.__module__ = self.__wrapped__.__doc__, module.__name__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(self.__wrapped__, self._place[1], args, kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __eq__(self, other: object) -> bool:
        return other is self or bool(self.__wrapped__ == other)

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __reduce__(self) -> tuple[Any, ...]:
        import pkgutil

        return pkgutil.resolve_name, (":".join(self._place),)


def _from_python(function: Any, name: str, args: Any, kwargs: Any) -> Any:
    own = current()
    return (getattr(own.python, name) if own else function)(*args, **kwargs)


def _from_numpy(function: Any, name: str, args: Any, kwargs: Any) -> Any:
    own = current()
    return (getattr(own.numpy, name, own.numpy.random_sample) if own else function)(*args, **kwargs)


def _from_gpus(function: Any, name: str, args: Any, kwargs: Any) -> Any:
    own = current()
    if own and not torch.cuda.is_initialized() and name in _GPU_SEEDING:
        return None  # torch would keep the seed for whichever thread first uses a GPU.
    with _process.borrowing, ExitStack() as stack:
        if own and not getattr(_HERE, "on_gpus", False):  # These functions call each other.
            stack.callback(setattr, _HERE, "on_gpus", False)
            _HERE.on_gpus = True
            for default in torch.cuda.default_generators:
                stack.enter_context(swapped_state(own.on(default.device), default))
        return function(*args, **kwargs)


@cache
def _routed_functions() -> list[_Routed]:
    in_python = [name for name in random.__all__ if hasattr(random.Random, name)]
    in_numpy = [name for name in np.random.__all__ if hasattr(np.random.RandomState, name)] + ["ranf", "sample"]
    return [
        *(_Routed(random, name, _from_python) for name in in_python),
        *(_Routed(np.random, name, _from_numpy) for name in in_numpy),
        *(_Routed(torch.cuda, name, _from_gpus) for name in _GPU_FUNCTIONS),
    ]


def _route(modules: Callable[[], list[Any]]) -> None:
    _replace(modules, {id(each.__wrapped__): each for each in _routed_functions()})
    _process.patches.callback(_replace, modules, {id(each): each.__wrapped__ for each in _routed_functions()})


def _replace(modules: Callable[[], list[Any]], replacements: dict[int, Any]) -> None:
    """Replaces objects, given by id, in the modules."""
    for module in modules():
        if issubclass(type(module), ModuleType):
            names = object.__getattribute__(module, "__dict__")  # Doesn't make a lazy module load.
            if not replacements.keys().isdisjoint(map(id, list(names.values()))):
                names.update(
                    {name: replacements[id(old)] for name, old in list(names.items()) if id(old) in replacements}
                )


class _DefaultGenerator:
    """What `torch.manual_seed`, `get_rng_state` and `set_rng_state` act on."""

    def __getattr__(self, name: str) -> Any:
        return getattr(default_generator(torch.device("cpu")), name)


class _Mtrand(ModuleType):
    """scikit-learn and SciPy take NumPy's generator from this module."""

    @property
    def _rand(self) -> Any:
        own = current()
        return own.numpy if own else vars(self)["_rand"]


def _after_fork() -> None:
    """A DataLoader's worker has only one thread, and seeds the process-wide generators, so it must use those."""
    _HERE.generators, _process.borrowing, _process.counting = None, threading.RLock(), threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
