"""Runs one block: on its device, in its turn, with its weights at hand, and so that it can be recomputed."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dlnb.core.errors import Unusable
from dlnb.pipeline.common.compare_tensors import close
from dlnb.pipeline.common.devices import CPU
from dlnb.pipeline.common.torch_internals import BLOCK_CALLS
from dlnb.pipeline.common.trees import map_tensors, tensors
from dlnb.pipeline.loss.lazy_logits import is_head
from dlnb.pipeline.offload.streaming import WeightWatch
from dlnb.pipeline.own_loop.passes.eviction import Evictor, Held
from dlnb.pipeline.own_loop.passes.logits import LazyHeads
from dlnb.pipeline.own_loop.passes.replay import Replay
from dlnb.pipeline.own_loop.passes.rows import Arguments, Rows
from dlnb.pipeline.own_loop.passes.turns import Turns
from dlnb.pipeline.own_loop.placement.arrangement import Arrangement
from dlnb.pipeline.own_loop.placement.movers import MoverInModel
from dlnb.pipeline.rng.per_chunk import cudnn_dropout_weights
from dlnb.pipeline.runtime.between_devices import Mover, TiedWeights, direct_tensors
from dlnb.pipeline.runtime.device_copies import DeviceCopier
from dlnb.pipeline.runtime.recompute import Comparison, Segment
from dlnb.pipeline.split.blocks import Block


@dataclass
class Call:
    """A call of a model by the user's code, or a backward pass."""

    home: torch.device | None  # That of its inputs.
    mover: Mover | None
    is_guarded: bool = False  # Its memory is counted, and its blocks can be recomputed.
    is_backward: bool = False


class _Here(threading.local):
    call: Call | None = None
    passes = False  # Modules are called as they are: inside a block, and in dlnb's own code.


class BlockCalls:
    def __init__(self, arrangement: Arrangement, evictor: Evictor, note: Callable[[str], None]) -> None:
        self.arrangement, self.evictor, self.turns = arrangement, evictor, Turns()
        self.here, self.heads = _Here(), LazyHeads()
        chunks = arrangement.fixed.chunks or 1
        self._rows = Rows(chunks, evictor, note) if chunks > 1 else None
        self._comparisons: list[Comparison] = []
        self._precision = torch.float64  # The least precise type that autocast has used.
        self._copier: DeviceCopier | None = None

    def mover(self, inputs: list[Tensor]) -> Mover | None:
        """None if everything is on one device."""
        arrangement, first = self.arrangement, self.arrangement.devices[0]
        places = {*arrangement.devices, *(each.device for each in inputs if each.dim())}
        if len(places | ({CPU} if arrangement.offload else set())) == 1:
            return None
        self._copier = self._copier or DeviceCopier(arrangement.given)
        return MoverInModel(self._copier, TiedWeights(as_leaves=False), first)

    @contextmanager
    def inside(self, state: Call) -> Iterator[None]:
        here, arrangement = self.here, self.arrangement
        has_copies = arrangement.offload and arrangement.devices[0] != CPU
        outer, here.call = here.call, state
        try:
            watch = WeightWatch(arrangement.stream.streaming) if has_copies else nullcontext()
            with watch, state.mover or nullcontext():
                yield
        finally:
            here.call = outer

    @contextmanager
    def passing(self) -> Iterator[None]:
        outer, self.here.passes = self.here.passes, True
        try:
            yield
        finally:
            self.here.passes = outer

    def call(self, block: Block, call: Callable[..., Any], arguments: Arguments) -> Any:
        __tracebackhide__ = True
        arrangement, state, write_back = self.arrangement, self.here.call, None
        assert state
        stage = arrangement.stage_of[block.index]
        device = arrangement.devices[stage]
        if not state.is_backward:
            arrangement.models.called[block.module], self.evictor.device = None, device
        if self._has_lazy_logits(block, arguments, state, device):
            self.turns.enter(stage)
            return self._lazy_logits(block, arguments[0][0], state, device)
        if state.mover:
            arrive = partial(self.turns.enter, stage)
            arguments, write_back = state.mover.bring(arguments, device, False, arrive, lambda: None)
        else:
            self.turns.enter(stage)
        run = partial(self._once, block, call, state, device)
        result = self._rows.run(block, run, arguments, device) if self._rows else run(arguments)
        if write_back:
            write_back()
        for tensor in tensors(result) if len(arrangement.devices) > 1 else ():
            if tensor.grad_fn:
                tensor.grad_fn.register_prehook(partial(self._reached, stage))
        return result

    def compare_runs(self) -> None:
        """Call this after a backward pass. A gradient from a recomputation that went another way must not be used."""
        for _ in range(len(self._comparisons)):
            block, first, second = self._comparisons.pop(0)
            if not close(first, second, self._precision, slack=10):
                self._comparisons.clear()
                raise unrepeatable(f"{block.label} gives another result when it is run again")

    def _reached(self, stage: int, _: object) -> None:
        if (state := self.here.call) and state.is_backward and stage <= self.turns.last:
            self.turns.enter(stage)

    def _once(self, block: Block, call: Callable[..., Any], state: Call, device: torch.device, arguments: Any) -> Any:
        __tracebackhide__ = True
        arrangement, function = self.arrangement, partial(self._run, block.module, call, device)
        # Hooks on saved tensors mean that the model checkpoints this block itself.
        if not (state.is_guarded and torch.is_grad_enabled()) or BLOCK_CALLS.saved_tensor_hooks(True):
            return function(*arguments[0], **arguments[1])
        has_copies = device != CPU and not arrangement.tiers.weights.keys().isdisjoint(block.module.parameters())
        if arrangement.fixed.recompute == "never" and not has_copies:
            return function(*arguments[0], **arguments[1])
        if device.type == "cuda" and cudnn_dropout_weights(block.module):  # Its masks can't be drawn a second time.
            return function(*arguments[0], **arguments[1])
        if torch.is_autocast_enabled(device.type):
            self._precision = torch.get_autocast_dtype(device.type)
        keeps = not has_copies and arrangement.fixed.recompute != "always"
        # It runs to its end the second time, since nothing counts the random operations.
        segment, direct = Segment(self._comparisons, True, int, keeps), set(map(id, direct_tensors(arguments)))
        with self.evictor.holding(segment, block.module, keeps) as held:
            again = partial(self._again, Replay(block.module, device), held, arrangement.stage_of[block.index], device)
            result = segment.run(block, function, arguments, again, None, lambda each: id(each) in direct)
            held.outputs = sum(each.nbytes for each in tensors(result) if each.layout is torch.strided)
        return result

    def _run(self, module: nn.Module, call: Callable[..., Any], device: torch.device, /, *args: Any, **kw: Any) -> Any:
        __tracebackhide__ = True
        here, arrangement, state = self.here, self.arrangement, self.here.call
        assert state
        outer, here.passes = here.passes, True
        try:
            if state.mover:
                state.mover.in_block = True
            with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
                if not (arrangement.offload and (block := arrangement.block_of.get(module))):
                    return call(*args, **kw)
                result = arrangement.stream.call(block, call, lambda: state.is_backward, *args, **kw)
            torch.clear_autocast_cache()  # It would hold a cast of every offloaded weight.
            return result
        finally:
            here.passes = outer
            if state.mover:
                state.mover.in_block = False

    @contextmanager
    def _again(self, replay: Replay, held: Held, stage: int, device: torch.device) -> Iterator[None]:
        self._reached(stage, None)
        self.evictor.make_room(device, held.size + held.outputs + held.working)
        if mover := self.mover([]):
            mover.device = device
        with ExitStack() as stack:
            stack.enter_context(self.turns.doing("recompute"))
            stack.enter_context(replay.again())
            stack.enter_context(self.inside(Call(None, mover, is_backward=True)))
            yield

    def _has_lazy_logits(self, block: Block, arguments: Arguments, state: Call, device: torch.device) -> bool:
        (args, kwargs), layer = arguments, block.module
        takes_tokens = len(args) == 1 and not kwargs and isinstance(args[0], Tensor) and args[0].dim() > 1
        if state.is_backward or self.arrangement.fixed.recompute == "never":
            return False
        if not (takes_tokens and is_head(layer)) or BLOCK_CALLS.saved_tensor_hooks(True):
            return False
        assert isinstance(layer, nn.Linear)
        # On a GPU, slices cost far less time than offloading would.
        room = self.arrangement.room(device) if device == CPU else self.arrangement.room_without_offloading(device)
        # A cross-entropy holds the logits four times over, in float32.
        return bool(16 * args[0].shape[:-1].numel() * layer.out_features > room / 2)

    def _lazy_logits(self, block: Block, hidden: Tensor, state: Call, device: torch.device) -> Tensor:
        arrangement, weights = self.arrangement, [block.module.weight, block.module.bias]
        weights = arrangement.stream.weights_of(block, *weights) if arrangement.offload else weights
        if state.home and state.home in arrangement.devices:  # The user's code may use them with its labels.
            device = self.evictor.device = state.home
        hidden, weight, bias = map_tensors(lambda each: each.to(device), (hidden, *weights))
        if state.mover:
            state.mover.device = device
        size = min(arrangement.budget.logit_bytes(), max(1, int(arrangement.room(device) // 16)))
        return self.heads.make(block.module, hidden, weight, bias, size)


def unrepeatable(reason: str) -> Unusable:
    return Unusable(
        f"Activations can't be recomputed, because {reason}. The step's gradients are incomplete, and no weight has "
        'been changed by them. Use `recompute="never"`, with a larger `memory` or smaller batches.'
    )
