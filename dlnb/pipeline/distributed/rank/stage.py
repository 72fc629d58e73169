"""Runs one stage's forward and backward passes, and keeps each chunk's activations between the two."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from dlnb.pipeline.common import autograd_graphs
from dlnb.pipeline.common.autograd_graphs import Gradients
from dlnb.pipeline.common.devices import autocast
from dlnb.pipeline.common.trees import detach, map_tensors, tensors
from dlnb.pipeline.model.batchnorm import Statistics
from dlnb.pipeline.model.buffers import Buffers
from dlnb.pipeline.plans.plan import ranges
from dlnb.pipeline.rng.per_chunk import ChunkRng, PrivateGenerators, RngMode
from dlnb.pipeline.split.blocks import Block, Values, protected


@dataclass(frozen=True)
class StageContext:
    """What all stages of a run have in common."""

    rng: ChunkRng
    precision: torch.dtype | None
    statistics: Statistics
    buffer_writers: frozenset[int]  # Blocks that change their buffers, other than BatchNorm's statistics.
    check: Callable[[], None]  # Raises if the step has been given up.


@dataclass
class _Segment:
    """Blocks that have run on a chunk, and are recomputed together if their graph was dropped."""

    blocks: Sequence[Block]
    inputs: Values
    outputs: Values | None = None
    buffers: Buffers | None = None  # As they were before the first pass.


@dataclass
class _InFlight:
    segments: list[_Segment] = field(default_factory=list)
    postponed: Values | None = None
    # The second half of a split backward pass, which computes the weights' gradients.
    weights: Callable[[], None] | None = None
    size: int = 0


class Stage:
    """Lasts for one pass over a batch. `step` identifies that pass in the seeds of the random numbers.

    `first` is the index in the batch of this stage's first chunk. The chunks before it belong to other replicas.
    """

    def __init__(
        self,
        blocks: Sequence[Block],
        device: torch.device,
        context: StageContext,
        step: object,
        segments: tuple[int, ...] = (),
        record_memory: bool = False,
        first: int = 0,
    ) -> None:
        self.blocks, self.device = blocks, device
        self.running: Block | None = None  # Stays set if the block raises.
        self.peak = 0  # With `record_memory`, the most bytes of activations held at once.
        self._groups = [blocks[part] for part in ranges(segments or (len(blocks),))]
        self._context, self._step, self._records_memory, self._first = context, step, record_memory, first
        self._in_flight: dict[int, _InFlight] = {}

    def run(self, chunk: int, inputs: Values, blocks: Sequence[Block] | None = None) -> Values:
        context, values, chunk = self._context, protected(inputs), self._first + chunk
        with autocast(self.device, context.precision):
            for block in blocks or self.blocks:
                context.check()
                self.running = block
                context.statistics.at(block.index, chunk)
                rng_calls = values.get("rng_calls")
                with context.rng.guard(block.index, (self._step, chunk), self.device, rng_calls) as guard:
                    values = block.call(block.module, values)
                if rng_calls is not None:
                    values["rng_calls"] = guard.calls if isinstance(guard, PrivateGenerators) else rng_calls
        context.statistics.at(None, chunk)
        self.running = None
        return values

    def forward(self, chunk: int, inputs: Values, keep: bool) -> Values:
        """Runs `chunk`. Without `keep`, its graph is dropped, and later recomputed one segment at a time."""
        self._in_flight[chunk] = _InFlight()
        if keep:
            return self._run_segment(chunk, self.blocks, inputs, keep)
        for blocks in self._groups:
            inputs = self._run_segment(chunk, blocks, inputs, keep)
        return inputs

    def postpone(self, chunk: int, inputs: Values) -> None:
        """Skips a forward pass whose output no stage waits for, and which the backward pass would recompute anyway."""
        self._in_flight[chunk] = _InFlight(postponed=inputs)
        self.record_memory(chunk, *tensors(inputs))

    def forget(self, chunk: int) -> None:
        del self._in_flight[chunk]

    def missing(self, chunk: int) -> str:
        """The work that `outputs` still has to do for `chunk`: "forward", "recompute" or ""."""
        held = self._in_flight[chunk]
        if held.postponed is not None:
            return "forward"
        return "recompute" if held.segments[-1].outputs is None else ""

    def outputs(self, chunk: int) -> Values:
        """The outputs, with the graph of the last segment."""
        held = self._in_flight[chunk]
        if (values := held.postponed) is not None:
            held.postponed = None
            for blocks in self._groups:
                values = self._run_segment(chunk, blocks, values, keep=blocks is self._groups[-1])
        segment = held.segments[-1]
        if segment.outputs is None:
            with segment.buffers.replayed() if segment.buffers else nullcontext():
                segment.outputs = self.run(chunk, segment.inputs, segment.blocks)
            self.record_memory(chunk)
        return segment.outputs

    def backward(self, chunk: int, roots: Sequence[Tensor], gradients: Gradients, split: bool = False) -> Gradients:
        """Returns the inputs' gradients. The weights' gradients are added now, or with `split` later by `weights`."""
        held = self._in_flight[chunk]
        gradients = self._backward_segment(chunk, roots, gradients, split and len(held.segments) == 1)
        while held.segments and any(gradient is not None for gradient in gradients):
            gradients = self._backward_segment(chunk, tensors(self.outputs(chunk)), gradients, False)
        if held.segments:  # No gradient reaches these earlier segments, which are frozen or detached.
            gradients = [None] * len(tensors(held.segments[0].inputs))
        if held.weights is None:
            del self._in_flight[chunk]
        return gradients

    def weights(self, chunk: int) -> None:
        held = self._in_flight.pop(chunk, None)
        if held and held.weights:
            held.weights()

    def record_memory(self, chunk: int, *roots: Tensor) -> None:
        if self._records_memory:
            held = self._in_flight[chunk]
            found = [*roots, *tensors([(segment.inputs, segment.outputs) for segment in held.segments])]
            weights = [weight for block in self.blocks for weight in block.module.parameters()]
            held.size = autograd_graphs.size([*found, *autograd_graphs.saved(found)], weights)
            self.peak = max(self.peak, sum(each.size for each in self._in_flight.values()))

    def _run_segment(self, chunk: int, blocks: Sequence[Block], inputs: Values, keep: bool) -> Values:
        segment = _Segment(blocks, inputs)
        self._in_flight[chunk].segments.append(segment)
        if not keep:
            buffer_writers = [block.module for block in blocks if block.index in self._context.buffer_writers]
            segment.buffers = Buffers(part for module in buffer_writers for part in module.modules())
        outputs = self.run(chunk, inputs, blocks)
        if keep or not any(tensor.requires_grad for tensor in tensors(outputs)):
            segment.outputs = outputs
        self.record_memory(chunk)
        return outputs if keep else map_tensors(detach, outputs)

    def _backward_segment(self, chunk: int, roots: Sequence[Tensor], gradients: Gradients, split: bool) -> Gradients:
        held, rng = self._in_flight[chunk], self._context.rng
        segment = held.segments.pop()
        inputs = tensors(segment.inputs)
        pairs = [(r, g) for r, g in zip(roots, gradients, strict=True) if g is not None and r.requires_grad]
        if not pairs:
            return [None] * len(inputs)
        outputs, given = map(list, zip(*pairs, strict=True))
        # A layer that checkpoints itself rewinds the process-wide generator in its backward pass.
        exclusive = [block.index for block in segment.blocks if rng.rng_modes[block.index] is RngMode.EXCLUSIVE]
        if split and not exclusive:
            wanted = [tensor for tensor in inputs if tensor.requires_grad]
            if not wanted:
                held.weights = partial(torch.autograd.backward, outputs, given)
                return [None] * len(inputs)
            if halves := autograd_graphs.backward_inputs(outputs, given, wanted):
                found, held.weights = iter(halves[0]), halves[1]
                return [next(found) if tensor.requires_grad else None for tensor in inputs]
        key = self._step, self._first + chunk, "backward"
        with rng.guard(exclusive[0], key, self.device) if exclusive else nullcontext():
            torch.autograd.backward(outputs, given)
        return [tensor.grad for tensor in inputs]
