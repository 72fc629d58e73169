"""Takes control when the user's code calls a model, and again when the model calls each of its blocks."""

import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dlnb.core.broadcast import self_reporting_threads
from dlnb.pipeline.common.devices import CPU
from dlnb.pipeline.common.torch_internals import BLOCK_CALLS
from dlnb.pipeline.common.trees import map_tensors, tensors
from dlnb.pipeline.loss.lazy_logits import LazyLogits
from dlnb.pipeline.own_loop.passes.blocks import BlockCalls, Call
from dlnb.pipeline.own_loop.passes.overlap import Overlap
from dlnb.pipeline.own_loop.placement.movers import without_the_cells_mover
from dlnb.pipeline.runtime.between_devices import direct_tensors
from dlnb.pipeline.runtime.pipeline import WITH_FAST_PATHS, call_fast_path

_AMPLE = 2  # A pass is not watched if it is expected to fit this many times.
Sizes = dict[torch.device, float]


@dataclass(eq=False)
class _Graph:
    """Lives as long as the graph of one call does."""

    sizes: Sizes = field(default_factory=dict)  # The expected bytes, if the call was not watched.


class Calls:
    def __init__(self, blocks: BlockCalls, overlap: Overlap) -> None:
        self.blocks, self.arrangement, self.overlap = blocks, blocks.arrangement, overlap
        self.before_call: list[Callable[[nn.Module, Any, Any], None]] = []
        self.retains_graph = False
        self._owner, self._lock = (os.getpid(), threading.get_ident()), threading.RLock()
        self._graphs = weakref.WeakSet[_Graph]()
        self._measured: dict[nn.Module, tuple[int, Sizes, Sizes]] = {}  # The inputs' entries, the peaks and the floors.
        blocks.evictor.replan = self.update

    @property
    def is_users_thread(self) -> bool:
        """False also while that thread is in `fit`."""
        return self._owner == (os.getpid(), threading.get_ident()) and self._owner[1] not in self_reporting_threads()

    def update(self) -> None:
        self.overlap.finish()
        with self.overlap.unwatched(), ExitStack() as stack:
            while BLOCK_CALLS.function_mode():  # In mid-pass, the files would be counted as activations.
                stack.enter_context(BLOCK_CALLS.without_function_mode())
            self.arrangement.update(has_graphs=bool(self._graphs or self.blocks.here.call))
        self.overlap.start_over()

    def route(self, module: nn.Module, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        __tracebackhide__ = True
        arrangement, current = self.arrangement, self.blocks.here.call
        if module not in arrangement.models.known:
            if not (self.is_users_thread and arrangement.models.add(module)):
                return call(*args, **kwargs)
            if current and not current.is_backward and arrangement.models.changed:
                self.update()
        if current:
            if isinstance(module, WITH_FAST_PATHS) and not module.training:
                call = partial(_with_fast_path, module, call)
            block = arrangement.block_of.get(module)
            if block and not BLOCK_CALLS.in_transform():  # Under vmap, tensors are not real ones.
                return self.blocks.call(block, call, (args, kwargs))
            return call(*args, **kwargs)
        if os.getpid() != self._owner[0]:
            return call(*args, **kwargs)
        if not all(isinstance(weight, nn.Parameter) for weight in module.parameters()):
            with self.blocks.passing():  # torch.func.functional_call has put other tensors in the weights' places.
                return call(*args, **kwargs)
        with self._lock:
            return self._outermost(module, call, args, kwargs)

    def _outermost(self, module: nn.Module, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        __tracebackhide__ = True
        arrangement, evictor, given = self.arrangement, self.blocks.evictor, tensors((args, kwargs))
        trains, entries = torch.is_grad_enabled(), max(1, sum(map(torch.numel, given)))
        if is_backward := BLOCK_CALLS.backward_pass() != -1:
            expected = None
        else:
            expected = self._prepare(module, trains, entries)
            for listener in list(self.before_call):
                listener(module, args, kwargs)
        inputs = direct_tensors((args, kwargs)) or given
        home = next((each.device for each in inputs if each.dim()), None)
        is_guarded = trains and expected is None and not is_backward
        state = Call(home, self.blocks.mover(inputs), is_guarded, is_backward)
        with self._running(state):
            result = self.route(module, call, args, kwargs)
            if home and state.mover:
                evictor.device = home if home in arrangement.devices else evictor.device
                result = _brought_home(result, home)
        with self.overlap.unwatched():
            self.blocks.heads.keep_weights(arrangement.tiers)
        if is_guarded:
            self._remember(module, entries)
        if trains and not is_backward:
            self._track(result, _Graph(expected or {}))
            self.overlap.note_inputs(given)
        return result

    def _prepare(self, module: nn.Module, trains: bool, entries: int) -> Sizes | None:
        """Returns the bytes that the call is expected to add, if it is sure enough to fit."""
        arrangement, fixed = self.arrangement, self.arrangement.fixed
        measured, peaks, floors = self._measured.get(module, (entries, {}, {}))
        growth = max(1, entries / measured)
        for device, floor in floors.items() if trains else ():
            if device != CPU and device in arrangement.needs and growth * floor > arrangement.room(device):
                arrangement.is_stale |= growth * floor > arrangement.activations[device]
                arrangement.activations[device] = max(arrangement.activations[device], growth * floor)
        is_settled = not self._graphs or arrangement.models.changed or not arrangement.trains
        if is_settled and arrangement.is_outdated(trains):
            arrangement.trains |= trains
            self.update()
        if not trains:
            for device in set(arrangement.devices):
                self.blocks.evictor.make_room(device, arrangement.activations.get(device, 0) / 2)
        if not peaks or arrangement.offload or fixed.recompute == "always" or self.blocks.evictor.has_recomputed:
            return None
        expected = {device: peak * growth**2 for device, peak in peaks.items()}  # Attention grows with the square.
        graphs = list(self._graphs)
        in_flight = len(arrangement.devices) if arrangement.accumulates else 1
        for device in set(arrangement.devices):
            held = sum(graph.sizes.get(device, 0) for graph in graphs)
            if _AMPLE * (held + in_flight * expected.get(device, 0)) > arrangement.room(device):
                return None
        return expected

    @contextmanager
    def _running(self, state: Call) -> Iterator[None]:
        blocks, watched = self.blocks, self.overlap.here
        with ExitStack() as stack:
            stack.enter_context(without_the_cells_mover())
            stack.callback(self.arrangement.stream.finish)
            stack.callback(blocks.turns.leave)
            if state.is_guarded:
                with self.overlap.unwatched():
                    blocks.evictor.begin()
            stack.callback(setattr, watched, "in_model", watched.in_model)
            watched.in_model = True
            stack.enter_context(blocks.inside(state))
            stack.enter_context(blocks.evictor if state.is_guarded else nullcontext())
            yield

    def _remember(self, module: nn.Module, entries: int) -> None:
        arrangement, evictor = self.arrangement, self.blocks.evictor
        is_first = not self._measured
        if entries >= self._measured.get(module, (0,))[0]:
            self._measured[module] = entries, dict(evictor.peaks), dict(evictor.floors)
        for device in set(arrangement.devices):
            planned, floor = arrangement.activations.get(device, 0), evictor.floors[device]
            arrangement.is_stale |= is_first or floor > max(planned, arrangement.room(device))
            arrangement.activations[device] = max(planned, floor)
        arrangement.budget.note()

    def _track(self, result: Any, graph: _Graph) -> None:
        def reached(_: object) -> None:
            if not self.retains_graph:
                self._graphs.discard(graph)

        for tensor in tensors(result):
            if node := (tensor.hidden if isinstance(tensor, LazyLogits) else tensor).grad_fn:
                node.register_prehook(reached)
                self._graphs.add(graph)


def _with_fast_path(module: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return call_fast_path(module, call, args, kwargs)


def _brought_home(result: Any, home: torch.device) -> Any:
    """The user's code expects the outputs beside its inputs. A cache of keys and values stays with its layers."""
    parts = result.values() if isinstance(result, Mapping) else result if isinstance(result, tuple) else ()
    staying = set(map(id, tensors([part for part in parts if type(part).__name__.endswith("Cache")])))

    def brought(tensor: Tensor) -> Tensor:
        return tensor if id(tensor) in staying or isinstance(tensor, LazyLogits | nn.Parameter) else tensor.to(home)

    return map_tensors(brought, result)
