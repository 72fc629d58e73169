"""One stage's forward and backward pass over one chunk."""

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

    draws: ChunkRng
    precision: torch.dtype | None
    statistics: Statistics
    writers: frozenset[int]  # Blocks that change their buffers, BatchNorm aside.
    check: Callable[[], None]  # Raises if the step has been given up.


@dataclass
class _Segment:
    """Blocks that have run on a chunk, and are recomputed together if their graph was dropped."""

    blocks: Sequence[Block]
    inputs: Values
    outputs: Values | None = None
    buffers: Buffers | None = None  # As they were before the first pass.


@dataclass
class _Held:
    segments: list[_Segment] = field(default_factory=list)
    postponed: Values | None = None
    weights: Callable[[], None] | None = None  # The second half of its backward pass.
    size: int = 0


class Stage:
    """Lives for one pass over a batch. `step` is the part of the random key that names that pass.

    `first` is the number of its first chunk in the batch, where earlier replicas have those before.
    """

    def __init__(
        self,
        blocks: Sequence[Block],
        device: torch.device,
        conditions: StageContext,
        step: object,
        segments: tuple[int, ...] = (),
        weigh: bool = False,
        first: int = 0,
    ) -> None:
        self.blocks, self.device = blocks, device
        self.running: Block | None = None  # Stays set if the block raises.
        self.peak = 0  # With `weigh`, the most bytes of activations held at once.
        self._groups = [blocks[part] for part in ranges(segments or (len(blocks),))]
        self._conditions, self._step, self._weigh, self._first = conditions, step, weigh, first
        self._held: dict[int, _Held] = {}

    def run(self, chunk: int, inputs: Values, blocks: Sequence[Block] | None = None) -> Values:
        conditions, values, chunk = self._conditions, protected(inputs), self._first + chunk
        with autocast(self.device, conditions.precision):
            for block in blocks or self.blocks:
                conditions.check()
                self.running = block
                conditions.statistics.at(block.index, chunk)
                drawn = values.get("drawn")
                with conditions.draws.guard(block.index, (self._step, chunk), self.device, drawn) as guard:
                    values = block.call(block.module, values)
                if drawn is not None:
                    values["drawn"] = guard.drawn if isinstance(guard, PrivateGenerators) else drawn
        conditions.statistics.at(None, chunk)
        self.running = None
        return values

    def forward(self, chunk: int, inputs: Values, keep: bool) -> Values:
        """Run `chunk`. Without `keep`, its graph is dropped, and made again a segment at a time."""
        self._held[chunk] = _Held()
        if keep:
            return self._advance(chunk, self.blocks, inputs, keep)
        for blocks in self._groups:
            inputs = self._advance(chunk, blocks, inputs, keep)
        return inputs

    def postpone(self, chunk: int, inputs: Values) -> None:
        """In place of a forward pass that nobody waits for and that would be recomputed anyway."""
        self._held[chunk] = _Held(postponed=inputs)
        self.weigh(chunk, *tensors(inputs))

    def forget(self, chunk: int) -> None:
        del self._held[chunk]

    def missing(self, chunk: int) -> str:
        """What `outputs` has yet to do: "forward", "recompute" or nothing."""
        held = self._held[chunk]
        if held.postponed is not None:
            return "forward"
        return "recompute" if held.segments[-1].outputs is None else ""

    def outputs(self, chunk: int) -> Values:
        """The outputs, with the graph of the last segment."""
        held = self._held[chunk]
        if (values := held.postponed) is not None:
            held.postponed = None
            for blocks in self._groups:
                values = self._advance(chunk, blocks, values, keep=blocks is self._groups[-1])
        segment = held.segments[-1]
        if segment.outputs is None:
            with segment.buffers.replayed() if segment.buffers else nullcontext():
                segment.outputs = self.run(chunk, segment.inputs, segment.blocks)
            self.weigh(chunk)
        return segment.outputs

    def backward(self, chunk: int, roots: Sequence[Tensor], gradients: Gradients, halved: bool = False) -> Gradients:
        """Return the inputs' gradients. Add to the weights' now, or if `halved` in `weights`."""
        held = self._held[chunk]
        gradients = self._differentiate(chunk, roots, gradients, halved and len(held.segments) == 1)
        while held.segments and any(gradient is not None for gradient in gradients):
            gradients = self._differentiate(chunk, tensors(self.outputs(chunk)), gradients, False)
        if held.segments:  # The earlier ones are frozen or cut off.
            gradients = [None] * len(tensors(held.segments[0].inputs))
        if held.weights is None:
            del self._held[chunk]
        return gradients

    def weights(self, chunk: int) -> None:
        held = self._held.pop(chunk, None)
        if held and held.weights:
            held.weights()

    def weigh(self, chunk: int, *roots: Tensor) -> None:
        if self._weigh:
            held = self._held[chunk]
            found = [*roots, *tensors([(segment.inputs, segment.outputs) for segment in held.segments])]
            weights = [weight for block in self.blocks for weight in block.module.parameters()]
            held.size = autograd_graphs.size([*found, *autograd_graphs.saved(found)], weights)
            self.peak = max(self.peak, sum(each.size for each in self._held.values()))

    def _advance(self, chunk: int, blocks: Sequence[Block], inputs: Values, keep: bool) -> Values:
        segment = _Segment(blocks, inputs)
        self._held[chunk].segments.append(segment)
        if not keep:
            writers = [block.module for block in blocks if block.index in self._conditions.writers]
            segment.buffers = Buffers(part for module in writers for part in module.modules())
        outputs = self.run(chunk, inputs, blocks)
        if keep or not any(tensor.requires_grad for tensor in tensors(outputs)):
            segment.outputs = outputs
        self.weigh(chunk)
        return outputs if keep else map_tensors(detach, outputs)

    def _differentiate(self, chunk: int, roots: Sequence[Tensor], gradients: Gradients, halved: bool) -> Gradients:
        held, draws = self._held[chunk], self._conditions.draws
        segment = held.segments.pop()
        inputs = tensors(segment.inputs)
        pairs = [(r, g) for r, g in zip(roots, gradients, strict=True) if g is not None and r.requires_grad]
        if not pairs:
            return [None] * len(inputs)
        outputs, given = map(list, zip(*pairs, strict=True))
        # A layer that checkpoints itself rewinds the process-wide generator in its backward pass.
        alone = [block.index for block in segment.blocks if draws.guards[block.index] is RngMode.EXCLUSIVE]
        if halved and not alone:
            wanted = [tensor for tensor in inputs if tensor.requires_grad]
            if not wanted:
                held.weights = partial(torch.autograd.backward, outputs, given)
                return [None] * len(inputs)
            if halves := autograd_graphs.backward_inputs(outputs, given, wanted):
                found, held.weights = iter(halves[0]), halves[1]
                return [next(found) if tensor.requires_grad else None for tensor in inputs]
        key = self._step, self._first + chunk, "backward"
        with draws.guard(alone[0], key, self.device) if alone else nullcontext():
            torch.autograd.backward(outputs, given)
        return [tensor.grad for tensor in inputs]
