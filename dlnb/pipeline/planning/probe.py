"""Runs blocks one at a time on a few rows, for the planner's trials."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import nn

from dlnb.pipeline.common.autograd_graphs import in_this_thread
from dlnb.pipeline.common.devices import autocast
from dlnb.pipeline.common.error_notes import located
from dlnb.pipeline.common.trees import map_tensors
from dlnb.pipeline.data.batch import Batch
from dlnb.pipeline.model.buffers import Buffers
from dlnb.pipeline.rng import generators, per_chunk
from dlnb.pipeline.runtime.tied_weights import TiedWeights
from dlnb.pipeline.split.blocks import Block, Blocks, Values, protected, unsplit


class Probe:
    """Each block stays on the device of its stage in `balance`, so the model needn't fit on one."""

    def __init__(
        self,
        blocks: Blocks,
        balance: tuple[int, ...],
        devices: Sequence[torch.device],
        precision: torch.dtype | None,
    ) -> None:
        self.model, self.stage_devices, self._precision = blocks.model, devices, precision
        self.source, self._seeded_devices = blocks, devices
        self._stage = [stage for stage, count in enumerate(balance) for _ in range(count)]
        self._tied_weights = TiedWeights(blocks.by_stage(balance), devices)

    @property
    def blocks(self) -> list[Block]:
        return [block for group in self._tied_weights.blocks_by_stage() for block in group]

    def device(self, block: Block) -> torch.device:
        return self.stage_devices[self._stage[block.index]]

    def autocast(self, device: torch.device) -> AbstractContextManager[Any]:
        return autocast(device, self._precision)

    def seeded(self, block: Block) -> AbstractContextManager[None]:
        return per_chunk.exclusive(generators.derive_seed("probe", block.index), *self._seeded_devices)

    def enter(self, block: Block, values: Values) -> Values:
        """`values` as the leaves that a stage beginning with `block` would get."""
        device = self.device(block)
        return map_tensors(lambda t: t.detach().to(device).requires_grad_(t.requires_grad), values)  # type: ignore[no-any-return]

    def start(self, batch: Batch) -> Values:
        return self.source.enter([batch])[0]

    def forward(self, block: Block, inputs: Values) -> Values:
        return self.call(block, protected(inputs))

    def call(self, block: Block, inputs: Values) -> Values:
        with self._located(block), self.autocast(self.device(block)):
            return block.call(block.module, inputs)

    @contextmanager
    def differentiating(self, block: Block) -> Iterator[None]:
        """The context for a backward pass of `block`. It drops the weights' gradients at the end."""
        try:
            with self._located(block), in_this_thread():
                yield
        finally:
            nn.Module.zero_grad(block.module)

    def whole(self) -> "Probe":
        """A probe that runs the model's own forward as one block, and leaves the weights where they are."""
        probe = Probe(unsplit(self.model, spread=True), (1,), self.stage_devices[:1], self._precision)
        probe._seeded_devices = self.stage_devices
        return probe

    def block_outputs(self, *batches: Batch) -> list[list[Values]]:
        """Every block's outputs for each batch. The batches take turns at each block, as chunks would."""
        by_batch: list[list[Values]] = [[self.start(batch)] for batch in batches]
        for block in self.blocks:
            before = Buffers(block.module.modules())
            for outputs in by_batch:
                with self.seeded(block):
                    outputs.append(self.enter(block, self.forward(block, self.enter(block, outputs[-1]))))
                before.restore()
        return [outputs[1:] for outputs in by_batch]

    def _located(self, block: Block) -> AbstractContextManager[None]:
        stage = f"stage {self._stage[block.index] + 1} of {len(self.stage_devices)}"
        return located(f"in {stage}, in {block.label}, in a trial on the first batch before step 1")
