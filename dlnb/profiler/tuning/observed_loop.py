"""Follows the cell's latest training loop, and keeps what it takes to replay a few of its steps."""

import dis
import itertools
import statistics
import sys
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any

from dlnb.profiler.memory.objects import attributes
from dlnb.profiler.source.frames import is_users, stack, variables
from dlnb.profiler.store.history import History
from dlnb.profiler.store.records import DATA, FORWARD, OTHER
from dlnb.profiler.torch_internals import TREES

_EXAMPLES = 5  # The most steps whose inputs are kept.
_MOST_BYTES = 2**28  # After one whole step, inputs are kept only up to this size.
# About the seconds that the profiler adds between a step's phases, and once a long step has emptied the CPU's caches.
_HOOKS, _COLD_HOOKS = 25e-6, 150e-6
_MOST_CALLS = 256  # In one step.


@dataclass
class Call:
    """A call of an outermost module."""

    module: Any
    inputs: tuple[Any, Any]  # The arguments and the keywords, with copies of their tensors in RAM.
    devices: list[Any]  # Where those tensors were.
    with_grad: bool
    autocast: Any  # Its type of number, or None.


@dataclass
class Model:
    module: Any
    device: Any
    training: list[bool]  # For each of its modules. The cell may end with `eval()`.
    lines: set[tuple[str, int]]  # The user's lines that call it, unless a library does.


@dataclass
class Loading:
    loader: Any
    epochs: int = 0
    batches: int = 0
    state: list[Any] | None = None  # Of the data set and the collate function, when the last epoch began.
    is_changing: bool = False  # Whether that state differs between epochs, which persistent workers would miss.


@dataclass
class Loop:
    models: dict[int, Model] = field(default_factory=dict)
    optimizers: list[Any] = field(default_factory=list)
    steps: list[list[Call]] = field(default_factory=list)
    loading: Loading | None = None
    # For each step: its calls, its batches, its seconds in calls, and its phases.
    times: deque[tuple[int, int, float, tuple[float, ...]]] = field(default_factory=lambda: deque(maxlen=500))
    size: int = 0
    library: str = ""  # "transformers" or "lightning", if its trainer runs the loop.
    arguments: Any = None  # A Hugging Face trainer's.

    def examples(self) -> list[list[Call]]:
        """Without the steps that also ran a validation."""
        fewest = min(map(len, self.steps))
        return [step for step in self.steps if len(step) <= max(fewest, statistics.median_low(map(len, self.steps)))]

    def usual_step(self) -> dict[str, float]:
        """Its `seconds` and `batches`, and its seconds for `data`, for the `loss`, and for the `rest`."""
        times = list(self.times)[min(3, len(self.times) // 2) :]
        usual = statistics.median_low(calls for calls, *_ in times)
        times = [each for each in times if each[0] <= usual]
        data = statistics.fmean(phases[DATA] for *_, phases in times)
        loss = statistics.fmean(max(0.0, phases[FORWARD] - inside) for *_, inside, phases in times)
        seconds = statistics.fmean(sum(phases) for *_, phases in times)
        rest = statistics.fmean(phases[OTHER] for *_, phases in times) - min(_COLD_HOOKS, _HOOKS + seconds / 100)
        batches = statistics.median_low(each[1] for each in times)
        return {"seconds": seconds, "data": data, "loss": loss, "rest": max(0.0, rest), "batches": batches}


class ObservedLoop:
    def __init__(self) -> None:
        self.loop = Loop()
        self.problem = ""
        self._loadings: dict[int, Loading] = {}  # By the id of the latest iterator of each loader.
        self._begin_step()

    def why_not(self, history: History, status: str) -> str:
        """Why nothing can be tried, or an empty string."""
        if status != "finished":
            return f"the cell {'failed' if status == 'failed' else 'was interrupted'}"
        if self.loop.steps:
            return ""
        if self.problem or not history.total.steps:
            return self.problem or "no training step was seen"
        return "only a loop that calls an nn.Module and a torch optimizer in this process can be replayed"

    def _begin_step(self) -> None:
        self._calls: list[Call] = []
        self._models: dict[int, Model] = {}
        self._optimizers: list[Any] = []
        self._loading: Loading | None = None
        self._count = self._batches = 0
        self._inside = 0.0

    def on_call(self, module: Any, args: Any, keywords: Any) -> None:
        import torch

        loop, self._count = self.loop, self._count + 1
        is_new = id(module) not in loop.models
        is_wanted = len(loop.steps) < _EXAMPLES and (not loop.steps or loop.size < _MOST_BYTES)
        is_validation = (
            not torch.is_grad_enabled() and self._count > 8 and not any(c.with_grad for c in self._calls[-8:])
        )
        if (is_new or is_wanted) and not is_validation and len(self._calls) < _MOST_CALLS:
            try:
                self._keep(module, args, keywords)
            except Exception as error:  # The user's loop must go on.
                self.problem = f"its inputs can't be copied ({type(error).__name__}: {error})"

    def on_return(self, seconds: float) -> None:
        self._inside += seconds

    def on_loader(self, loader: Any, iterator: Any) -> None:
        earlier = next((key for key, each in self._loadings.items() if each.loader is loader), None)
        loading = Loading(loader) if earlier is None else self._loadings.pop(earlier)
        loading.epochs += 1
        before, loading.state = loading.state, [*_state(loader.dataset, 3), *_state(loader.collate_fn, 3)]
        loading.is_changing |= before not in (None, loading.state)
        self._loadings = dict(list(self._loadings.items())[-3:]) | {id(iterator): loading}

    def on_batch(self, iterator: Any) -> None:
        self._batches += 1
        if loading := self._loadings.get(id(iterator)):
            loading.batches += 1
            self._loading = loading

    def on_optimizer(self, optimizer: Any) -> None:
        self._optimizers += [optimizer] * all(each is not optimizer for each in self._optimizers)

    def on_step(self, phases: tuple[float, ...]) -> None:
        loop = self.loop
        known = [any(each is other for other in loop.optimizers) for each in self._optimizers]
        is_other_loader = self._loading and loop.loading and self._loading is not loop.loading
        if loop.optimizers and not any(known):
            loop = self.loop = Loop()
        elif is_other_loader:
            loop.times.clear()
        loop.optimizers += [each for each in self._optimizers if all(each is not other for other in loop.optimizers)]
        is_whole = len(self._calls) == self._count or not loop.steps
        if is_whole and len(loop.steps) < _EXAMPLES and any(each.with_grad for each in self._calls):
            loop.steps.append(self._calls)
            loop.models |= self._models
            loop.library, loop.arguments = _trainer()
        loop.loading = self._loading or loop.loading
        loop.times.append((self._count, self._batches, self._inside, phases))
        self._begin_step()

    def _keep(self, module: Any, args: Any, keywords: Any) -> None:
        import torch

        devices: list[Any] = []

        def copy(tensor: Any) -> Any:
            devices.append(tensor.device)
            self.loop.size += tensor.nbytes
            return tensor.detach().to("cpu", copy=True).requires_grad_(tensor.requires_grad)

        inputs = TREES.map_only(torch.Tensor, copy, (args, keywords))
        device = next((each.device for each in module.parameters()), devices[0] if devices else torch.device("cpu"))
        autocast = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
        self._calls.append(Call(module, inputs, devices, torch.is_grad_enabled(), autocast))
        outside = (each for each in reversed(stack(sys._getframe(1))) if not _is_between(each))
        caller = next(outside)
        lines = self._models[id(module)].lines if id(module) in self._models else set()
        lines |= {(caller.f_code.co_filename, caller.f_lineno)} if is_users(caller.f_code.co_filename) else set()
        if torch.is_grad_enabled() or id(module) not in self._models:
            self._models[id(module)] = Model(module, device, [each.training for each in module.modules()], lines)


def _state(value: Any, depth: int) -> Iterator[Any]:
    """Numbers and texts as they are, and other objects by their id. Globals that its methods read count too."""
    yield repr(value) if type(value) in (int, float, bool, str) else id(value)
    if not depth or type(value) is ModuleType:
        return
    parts = list(attributes(value).values())
    if type(value) in (list, tuple, dict):
        yield len(value)
        parts = list(itertools.islice(value.values() if type(value) is dict else value, 20))
    for each in (value, *vars(type(value)).values()):
        if type(each) is FunctionType and is_users(each.__code__.co_filename):
            parts += [each.__globals__.get(x.argval) for x in dis.get_instructions(each) if x.opname == "LOAD_GLOBAL"]
    for part in parts[:100]:
        yield from _state(part, depth - 1)


def _trainer() -> tuple[str, Any]:
    for frame in stack(sys._getframe(1)):
        module = frame.f_globals.get("__name__", "")
        if module == "transformers.trainer":
            return "transformers", attributes(variables(frame).get("self")).get("args")
        if module.startswith(("lightning.pytorch.", "pytorch_lightning.")):
            return "lightning", None
    return "", None


def _is_between(frame: Any) -> bool:
    return bool(frame.f_globals.get("__name__", "").startswith(("dlnb.profiler.", "torch.")))
