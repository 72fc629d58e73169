"""Takes one chunk through the model's own forward and its backward pass, and waits for its turn at each stage.

In the forward pass, control returns here whenever the model calls a block. For the backward pass, each cut leaves a
*marker*: an autograd node of its own, which is given to `backward` beside the loss. In one thread, autograd runs the
nodes in the reverse order of their making, so it reaches a marker just when the stage after that cut is done. The
model's graph is never cut, and no value that crosses a cut has to be known.
"""

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from dlnb.machine.memory import is_out_of_memory
from dlnb.pipeline.common.autograd_graphs import Gradients, in_this_thread
from dlnb.pipeline.common.devices import autocast
from dlnb.pipeline.common.error_notes import locate
from dlnb.pipeline.common.torch_internals import BLOCK_CALLS, RANDOM_OPS, BatchNorm
from dlnb.pipeline.common.trees import map_tensors, tensors
from dlnb.pipeline.loss.lazy_logits import Head, is_head
from dlnb.pipeline.model.attributes import Snapshot
from dlnb.pipeline.model.buffers import Buffers
from dlnb.pipeline.plans.plan import recomputes
from dlnb.pipeline.plans.schedule import Task
from dlnb.pipeline.rng import per_thread
from dlnb.pipeline.rng.chunk_generators import ChunkGenerators
from dlnb.pipeline.runtime.batch_pass import Pass
from dlnb.pipeline.runtime.between_devices import Mover
from dlnb.pipeline.runtime.late_weight_gradients import Work
from dlnb.pipeline.runtime.layout import BETWEEN, RunAgain, with_own_code
from dlnb.pipeline.runtime.recompute import OwnBackward, Segment, Unrepeatable, phase
from dlnb.pipeline.split.blocks import Block, Values, call_model

_HERE = threading.local()


def current() -> "Chunk | None":
    """The chunk that this thread is running."""
    return getattr(_HERE, "chunk", None)


def _is_again() -> bool:
    """Whether the running block has run before, and the backward pass needs it again."""
    return phase() == "recomputing" or bool((chunk := current()) and chunk.in_backward)


class Chunk:
    def __init__(self, shared: Pass, number: int, count: int, trains: bool) -> None:
        """With `trains`, a backward pass will follow."""
        layout = self._layout = shared.layout
        self.number, self.stage, self.nodes = number, 0, 0  # `nodes` is how many autograd nodes the forward pass made.
        self.generators = ChunkGenerators(shared.seeds, number)
        self.block: Block | None = None  # The one that is running.
        self.in_backward = False
        self.heads: list[Head] = []  # Those whose logits are lazy.
        self._shared, self._marks = shared, trains and not shared.users_backward
        self._recomputes = trains and recomputes(layout.plan.recompute, number, count)
        self._task: Task | None = None
        self._backward_pass: int | None = None  # torch's number for it. A hook may run others inside it.
        self._markers: list[Tensor] = []
        self._segment: tuple[Segment, int] | None = None  # With the index of its latest block.
        self._states: dict[int, Tensor] = {}  # A generator's state at each block that began on another device.
        mixes = layout.several_devices or (layout.off_cpu and (shared.needs.careful or shared.needs.mix_devices))
        self._mover = (
            Mover(shared.copier, shared.tied, layout.devices[0]) if mixes and not BLOCK_CALLS.problem else None
        )

    def forward(self, values: Values) -> Any:
        """Returns the model's output. The chunk then still has its turn at the last stage."""
        shared, blocks, device = self._shared, self._layout.blocks, self._layout.devices[0]
        self._take(Task("forward", 0, self.number))
        with self._running("the forward pass"), self.model_code(), self.generators.active():
            # Copies, since a layer may overwrite its input, and the step may have to run again.
            keeps_graph = shared.users_backward
            values = map_tensors(lambda each: (each if keeps_graph else each.detach()).to(device).clone(), values)
            if shared.statistics:
                shared.statistics.at(0, self.number)
            first = 0 if BLOCK_CALLS.problem else BLOCK_CALLS.next_number()
            values = self._chain(values) if blocks.chained else call_model(blocks.model, values)
            self.nodes = 0 if BLOCK_CALLS.problem else BLOCK_CALLS.next_number() - first
            self._advance(self._mark(self._layout.plan.stages - 1))
            if shared.statistics:
                shared.statistics.at(None, self.number)
        return values["output"]

    def backward(self, start: Callable[[], tuple[Sequence[Tensor], Gradients]]) -> None:
        """`start()` gives the roots and their gradients. It is called in the chunk's turn at the last stage."""
        self._take(Task("backward", self.stage, self.number))
        if self._shared.stream:
            self._shared.stream.before_backward()
        roots, gradients = start()
        pairs = [(r, g) for r, g in zip(roots, gradients, strict=True) if g is not None and r.requires_grad]
        if self._layout.plan.schedule == "zero-bubble":
            self._add_marker(Chunk._begin_backward)
        pairs += [(marker, torch.ones_like(marker)) for marker in self._markers]
        del roots, gradients
        self.generators = ChunkGenerators(self._shared.seeds, self.number, backward=True)
        self._markers, self.heads, self.in_backward = [], [], True
        # The function mode is for code that the model's own checkpointing runs again. Given tensors and not edges,
        # `backward` would be a function of that mode, and so would run without it.
        mover = None if self._layout.blocks.chained else self._mover
        starts: list[Any] = [get_gradient_edge(root) if mover else root for root, _ in pairs]
        with self._running("the backward pass"), self.generators.active(), mover or nullcontext(), in_this_thread():
            if pairs:
                torch.autograd.backward(starts, [gradient for _, gradient in pairs])
            self._retreat(0)
        self.leave()

    def leave(self) -> None:
        """Ends the chunk's turn."""
        if task := self._task:
            self._shared.timeline.add(task.stage, task.action, self.number, self._began)
            self._task = None
            self._shared.threads.finish(task)

    def postpone(self, work: Work) -> bool:
        """Leaves `work` for the "weights" task of this stage, if this is the chunk's own backward pass."""
        # No stage waits for the first stage's gradients.
        if is_own := self.stage > 0 and self._backward_pass == BLOCK_CALLS.backward_pass():
            self._shared.postponed.setdefault(Task("weights", self.stage, self.number), []).append(work)
        return bool(is_own)

    @contextmanager
    def model_code(self) -> Iterator[None]:
        """The context for the model and the loss: autocast, the memory guard, and moves between devices."""
        shared, mover = self._shared, self._mover
        watch = shared.stream.mode() if shared.stream else None
        with ExitStack() as stack:
            for kind in {device.type for device in self._layout.devices} if shared.precision else ():
                stack.enter_context(autocast(torch.device(kind), shared.precision))
            for mode in filter(None, (shared.guard, shared.write_guard, shared.index_check, watch, mover)):
                stack.enter_context(mode)
            yield
        if mover and mover.moves:
            shared.needs.mix_devices.add(BETWEEN)
        if mover and mover.saw_grad and shared.tied.has_leaves:
            shared.needs.inner_gradients = True
            raise RunAgain

    def runs(self, blocks: tuple[Block, ...]) -> bool:
        """Whether these are this chunk's blocks, and not those of a pipeline that runs around it."""
        return blocks is self._layout.blocks.items

    def place(self, part: str) -> str:
        stage = f"in stage {self.stage + 1} of {self._layout.plan.stages}" * self._shared.names_stages
        return ", ".join(filter(None, [stage, f"in {part}", self._shared.when]))

    def call(self, block: Block, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs a block. In the backward pass, that is the model's own checkpointing running it again."""
        # A block may also be part of another block. And under vmap or torch.func.grad, tensors are not real ones.
        if self.block or (not self._layout.blocks.chained and BLOCK_CALLS.in_transform()):
            return function(*args, **kwargs)
        shared, arguments, write_back = self._shared, (args, kwargs), None
        shared.threads.check()
        stage = self.stage if self.in_backward else self._mark(self._layout.stage_of[block.index])
        if self._mover and self._layout.several_devices:
            arguments, write_back = self._bring(self._mover, block, arguments, stage)
        elif stage > self.stage:
            self._advance(stage)
        if self._has_lazy_logits(block, arguments):
            return self._lazy_logits(block, arguments[0][0])
        if shared.stream:
            function = partial(shared.stream.call, block, function, _is_again)
        if shared.observer:
            function = partial(shared.observer, block, function)
        try:
            self.block = block
            with self._in_block(block, self.generators):
                if self._should_recompute(block):
                    result = self._checkpoint(block, function, arguments)
                else:
                    self._segment, result = None, function(*arguments[0], **arguments[1])
        except Exception as error:
            locate(error, self.place(block.label))
            raise
        finally:
            self.block = None  # The caller may catch the error, as torch's checkpointing does to end early.
        if write_back:
            write_back()
        return result

    def _has_lazy_logits(self, block: Block, arguments: Any) -> bool:
        shared, (args, kwargs) = self._shared, arguments
        if not shared.logit_bytes or shared.needs.all_logits or self.in_backward or self._layout.blocks.chained:
            return False
        takes_tokens = len(args) == 1 and not kwargs and isinstance(args[0], Tensor) and args[0].dim() > 1
        return takes_tokens and is_head(block.module) and not BLOCK_CALLS.saved_tensor_hooks(True)

    def _lazy_logits(self, block: Block, hidden: Tensor) -> Tensor:
        shared, layer = self._shared, block.module
        if shared.observer:
            shared.observer(block, lambda same: same, hidden)
        weights = (
            shared.stream.weights_of(block, layer.weight, layer.bias) if shared.stream else (layer.weight, layer.bias)
        )
        weight, bias = map_tensors(partial(shared.tied.on, device=hidden.device), weights)
        self.heads.append(Head(hidden, weight, bias, shared.logit_bytes))
        shared.has_lazy_logits, self._segment = True, None
        return self.heads[-1].logits()

    def _chain(self, values: Values) -> Values:
        shared, layout, generators = self._shared, self._layout, self.generators
        extras = self._mover or shared.stream or shared.observer or layout.in_cudnn or RANDOM_OPS.problem
        for block, stage in zip(layout.blocks.items, layout.stage_of, strict=True):
            generators.unit = block.index
            if extras or self._recomputes or stage > self.stage or shared.threads.cancelled:
                values = self.call(block, block.call, (block.module, values), {})
            else:  # Most layers need nothing, and a tiny one takes only microseconds.
                self.block = block
                values, self.block = block.call(block.module, values), None
        return values

    @contextmanager
    def _running(self, part: str) -> Iterator[None]:
        outer, _HERE.chunk = current(), self
        try:
            yield
        except Exception as error:
            locate(error, self.place(self.block.label if self.block else part))
            raise
        finally:
            _HERE.chunk, self._segment = outer, None

    def _take(self, task: Task) -> None:
        self.leave()
        self._shared.threads.take(task)
        self._task, self.stage, self._began = task, task.stage, self._shared.timeline.now(task.stage)
        if (device := self._layout.devices[task.stage]).type == "cuda":
            torch.cuda.set_device(device)

    def _mark(self, stage: int) -> int:
        """Makes the markers for the cuts up to `stage`. Returns the stage to go to, since a chunk never goes back."""
        for before in range(self.stage, stage) if self._marks else ():
            self._add_marker(partial(Chunk._retreat, stage=before))
        return max(stage, self.stage)

    def _add_marker(self, on_arrival: Callable[["Chunk"], None]) -> None:
        with torch.enable_grad():
            marker: Any = torch.zeros((), device="cpu", requires_grad=True).view(())
        chunk = weakref.proxy(self)  # The garbage collector can't see a cycle through autograd's nodes.
        marker.grad_fn.register_prehook(lambda _: on_arrival(chunk))
        self._markers.append(marker)

    def _begin_backward(self) -> None:
        self._backward_pass = BLOCK_CALLS.backward_pass()

    def _advance(self, stage: int) -> None:
        while self.stage < stage:
            self._take(Task("forward", self.stage + 1, self.number))

    def _retreat(self, stage: int) -> None:
        while self.in_backward and self.stage > stage:
            self._take(Task("backward", self.stage - 1, self.number))

    def _bring(self, mover: Mover, block: Block, arguments: Any, stage: int) -> tuple[Any, Callable[[], None]]:
        device, chained = self._layout.device_of(block), self._layout.blocks.chained
        # The model's own checkpointing saves the generators of the devices that the arguments are on, not this one's.
        if self.in_backward and block.index in self._states:
            self.generators.on(device).set_state(self._states[block.index])
        changes_device = not (self.in_backward or chained) and device != mover.device
        if changes_device and (state := self.generators.carry(mover.device, device)) is not None:
            self._states[block.index] = state
        leave = partial(self._retreat, stage - 1) if stage > self.stage else lambda: None
        return mover.bring(arguments, device, chained, partial(self._advance, stage), leave)

    @contextmanager
    def _in_block(self, block: Block, generators: ChunkGenerators) -> Iterator[None]:
        """Turns the function mode off, since it slows every operation, unless this block needs it."""
        needs, mover, device = self._shared.needs, self._mover, self._layout.device_of(block)
        with generators.for_block(block.index, device, block.index in self._layout.in_cudnn):
            if mover is None:
                yield
                return
            wanted, is_on = needs.careful or block.index in needs.mix_devices, BLOCK_CALLS.function_mode() is mover
            before = mover.device, mover.in_block, mover.moves
            with nullcontext() if wanted == is_on else mover if wanted else BLOCK_CALLS.without_function_mode():
                mover.device, mover.in_block = device, True
                try:
                    yield
                finally:
                    if mover.moves > before[2]:
                        needs.mix_devices.add(block.index)
                    mover.device, mover.in_block, mover.moves = before

    def _should_recompute(self, block: Block) -> bool:
        if not self._recomputes or self.in_backward or not torch.is_grad_enabled():
            return False
        # Hooks on saved tensors mean that the model checkpoints or offloads this block itself.
        wanted = block.index in self._layout.segment_of and block.index not in self._shared.needs.kept
        return wanted and (self._shared.users_backward or not BLOCK_CALLS.saved_tensor_hooks(True))

    def _checkpoint(self, block: Block, function: Callable[..., Any], arguments: Any) -> Any:
        shared, segment_of = self._shared, self._layout.segment_of
        segment, latest = self._segment or (None, 0)
        if segment is None or not segment_of[block.index] <= latest < block.index:
            comparisons = None if shared.users_backward else shared.comparisons
            segment = Segment(comparisons, shared.needs.careful or shared.users_backward, lambda: self.generators.draws)
        self._segment = segment, block.index
        before = None
        if shared.users_backward or shared.needs.careful or block.index in shared.needs.stateful:
            before = Snapshot(self._own_code(block)), Buffers(block.module.modules())
        kind = self._layout.device_of(block).type
        precision = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        again = partial(self._again, block, self.generators.copy(), precision, before)
        offload = partial(shared.stream.offload_input, block) if shared.stream else None
        try:
            result = segment.run(block, function, arguments, again, offload)
        except OwnBackward:
            raise Unrepeatable(block, "runs a backward pass of its own") from None
        except RuntimeError as error:  # torch.func.grad refuses to be recomputed. Any other error will come again.
            if is_out_of_memory(error):
                raise
            raise Unrepeatable(block, f"fails under recomputation ({type(error).__name__})") from error
        if shared.users_backward and segment.saves_nothing:  # A layer may count on being told of both runs.
            torch.autograd.graph.register_multi_grad_hook(tensors(result), lambda _: segment.run_again(), mode="any")
        return result

    def _own_code(self, block: Block) -> list[nn.Module]:
        """Under the user's own loop, a layer looks after its attributes itself, with `is_recomputing`."""
        if self._shared.users_backward:  # dlnb itself changes BatchNorm's, while it defers their statistics.
            return [part for part in block.module.modules() if isinstance(part, BatchNorm)]
        return with_own_code(block.module)

    @contextmanager
    def _again(
        self,
        block: Block,
        generators: ChunkGenerators,
        precision: torch.dtype | None,
        before: tuple[Snapshot, Buffers] | None,
    ) -> Iterator[None]:
        """Gives a block's second run the state that its first run had, and undoes what the second run changes."""
        shared, outer, generators = self._shared, self.block, generators.copy()
        if before and not shared.users_backward and (before[0].changed() or before[1].changed()):
            shared.needs.stateful.add(block.index)
        now = Snapshot(self._own_code(block), contents=bool(before))
        attributes, buffers = before or (now, Buffers(block.module.modules()))
        kind = self._layout.device_of(block).type
        with ExitStack() as stack:
            stack.callback(now.restore)
            attributes.restore()
            stack.enter_context(buffers.replayed())
            stack.enter_context(self._timed_apart("recompute"))
            stack.enter_context(torch.autocast(kind, precision, enabled=bool(precision), cache_enabled=False))
            if shared.users_backward:
                stack.enter_context(per_thread.routing(everywhere=False))
            stack.enter_context(generators.active())
            stack.enter_context(self._in_block(block, generators))
            stack.callback(setattr, self, "block", outer)
            self.block = block
            yield

    @contextmanager
    def _timed_apart(self, action: str) -> Iterator[None]:
        timeline, task = self._shared.timeline, self._task
        if task:
            timeline.add(task.stage, task.action, self.number, self._began)
            self._began = timeline.now(task.stage)
        try:
            yield
        finally:
            if task:
                timeline.add(task.stage, action, self.number, self._began)
                self._began = timeline.now(task.stage)
