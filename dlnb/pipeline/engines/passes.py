"""Runs the passes of a step or of a validation batch in this process, with the run's loss and random numbers."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dlnb.pipeline.common import autograd_graphs
from dlnb.pipeline.common.error_notes import located
from dlnb.pipeline.common.torch_internals import BLOCK_CALLS, LOSS_NODES, loss_terms
from dlnb.pipeline.common.trees import to_device
from dlnb.pipeline.data.batch import Batch
from dlnb.pipeline.engines.base import Numerics
from dlnb.pipeline.loss import builtin_losses
from dlnb.pipeline.loss.chunk_losses import ChunkLosses, LossTargets
from dlnb.pipeline.memory.guard import MemoryGuard
from dlnb.pipeline.model import hooks
from dlnb.pipeline.model.attributes import Snapshot
from dlnb.pipeline.model.batchnorm import Statistics
from dlnb.pipeline.model.buffers import Buffers
from dlnb.pipeline.optim.train_state import TrainState
from dlnb.pipeline.planning.chunk_gradients import GraphShapes
from dlnb.pipeline.planning.planner import ChosenPlan
from dlnb.pipeline.rng.chunk_generators import LOSS, ChunkGenerators, Seeds
from dlnb.pipeline.runtime import pipeline
from dlnb.pipeline.runtime.batch_pass import Pass
from dlnb.pipeline.runtime.chunk import Chunk
from dlnb.pipeline.runtime.chunk_threads import ChunkThreads
from dlnb.pipeline.runtime.device_copies import DeviceCopier
from dlnb.pipeline.runtime.evaluate import Evaluator, eval_targets
from dlnb.pipeline.runtime.layout import Layout
from dlnb.pipeline.runtime.timeline import Timeline


class NewBranch(Exception):
    """A chunk has made a graph that has not been compared with that of a whole batch."""

    def __init__(self, chunk: Batch, seeds: Seeds) -> None:
        super().__init__()
        self.chunk, self.seeds = chunk, seeds


class LossUsesLayers(Exception):
    """Of a value such as one that a hook keeps, the loss would see only one chunk's."""


class Rewind:
    """Calling it undoes what forward passes have done to the model since it was made."""

    def __init__(self, buffers: Buffers, attributes: Snapshot | None) -> None:
        self._buffers, self._attributes = buffers, attributes

    def __call__(self) -> None:
        if self._attributes:
            self._attributes.restore()
        self._buffers.restore()

    def sees_changes(self) -> bool:
        return bool(self._attributes and self._attributes.changed())


class Passes:
    def __init__(self, train_state: TrainState, choice: ChosenPlan, numerics: Numerics, threads: ChunkThreads) -> None:
        self.layout, self.objective = Layout.of(choice.blocks, choice.plan), choice.objective
        self.guard: MemoryGuard | None = None
        self.shapes: GraphShapes | None = None  # If set, a chunk with a new graph raises NewBranch.
        self._train_state, self._choice, self._numerics, self._threads = train_state, choice, numerics, threads
        self._statistics, self._copier = Statistics(train_state.model), DeviceCopier(self.layout.devices)
        self._with_buffers = [part for module in train_state.modules for part in module.modules() if part._buffers]
        self._eval_overlaps: bool | None = None
        self._knows_loss = bool(choice.spare)  # A trial has shown how the loss splits.

    def remember(self, attributes: bool) -> Rewind:
        modules = (part for module in self._train_state.modules for part in module.modules())
        return Rewind(Buffers(self._with_buffers), Snapshot(modules) if attributes else None)

    def train(
        self,
        batch: Batch,
        chunks: list[Batch],
        weights: list[float] | None,
        step: int,
        timeline: Timeline,
        scale: float,
    ) -> tuple[float, list[float] | None]:
        """Returns the loss, and `verify_count.correction`. Step 0 has constants for random numbers."""
        layout, train_state, count = self.layout, self._train_state, len(chunks)
        shared = self._begin(self._numerics.earlier_steps + step, timeline, f"at step {step}" if step else "in `check`")
        shared.seeds.constant = not step
        # One BatchNorm may be in two stages, and only its own device's statistics can be updated.
        if self._statistics.norms and (count > 1 or (layout.several_devices and layout.blocks.chained)):
            shared.statistics = self._statistics
        targets, inputs = LossTargets.of(self.objective, batch, chunks, weights), layout.blocks.enter(chunks)
        running: list[Chunk] = []  # The chunk whose turn it is at the loss.
        losses = ChunkLosses(targets, scale, partial(self._loss, shared, running, count))

        def after_forward(chunk: Chunk, output: Any) -> pipeline.Start:
            if targets.own:
                output = self.objective(output, None)
            if self.shapes and count > 1 and self.shapes.add(chunk, output):
                raise NewBranch(chunks[chunk.number], replace(shared.seeds, like_chunk=chunk.number))
            if not self._knows_loss:
                self._learn_loss(batch, output)
            if losses.lacks_outputs(count):
                losses.gather(output)
            outputs = [output]

            def start() -> Any:
                running[:] = [chunk]
                with located(chunk.place(losses.title)):
                    return losses.start(chunk.number, outputs.pop())  # So that logits don't outlast their use.

            return start

        # A hook on a weight must see the step's whole gradient, once.
        offload_again = shared.streaming.gradients.put_back if shared.streaming else None
        deferred = (
            nullcontext() if layout.plan.is_plain_loop else hooks.deferred(train_state.weights.values(), offload_again)
        )
        with deferred, shared.statistics.deferred() if shared.statistics else nullcontext():
            if targets.whole and layout.plan.schedule != "gpipe":
                # The first backward pass comes before the last forward pass, and the loss needs them all.
                rewind = self.remember(attributes=not self._choice.behaviour.only_torch_code)
                with torch.enable_grad():
                    pipeline.forward(shared, inputs, lambda _, output: losses.gather(output), trains=True)
                rewind()
            pipeline.train(shared, inputs, after_forward)
        running.clear()
        return losses.value(), targets.correction(losses.terms)

    def evaluate(self, evaluator: Evaluator, batch: Batch, chunks: list[Batch], number: int, has_metrics: bool) -> None:
        shared = self._begin(("val", number), Timeline(self.layout.devices, False), evaluator.when)
        running: list[Chunk] = []

        def forward(finish: Callable[[int, Any], Any]) -> list[Any]:
            def finish_chunk(chunk: Chunk, output: Any) -> Any:
                running[:] = [chunk]
                return finish(chunk.number, output)

            return pipeline.forward(shared, self.layout.blocks.enter(chunks), finish_chunk)

        # In eval mode a model may keep other state than trials have seen. Until that is known, chunks take turns.
        shared.overlaps, may_overlap = bool(self._eval_overlaps), len(chunks) > 1 and self.layout.plan.lanes > 1
        before = self.remember(attributes=True) if self._eval_overlaps is None and may_overlap else None
        targets = eval_targets(self.objective, batch, chunks, has_metrics)
        evaluator.add(forward, targets, lambda part: self._in_loss(shared, running[0], part))
        if before:
            self._eval_overlaps = not before.sees_changes()

    def _begin(self, key: object, timeline: Timeline, when: str) -> Pass:
        choice = self._choice
        return Pass(
            self.layout,
            choice.needs,
            Seeds(self._numerics.seed, key, choice.needs.streams),
            self._threads,
            timeline,
            when,
            self._numerics.precision,
            guard=self.guard,
            logit_bytes=choice.planner.logit_bytes if choice.plan.recompute == "always" else 0,
            copier=self._copier,
            names_stages=choice.plan.stages == self.layout.plan.stages,
            streaming=choice.planner.streaming if choice.plan.offload else None,
        )

    def _learn_loss(self, batch: Batch, output: Any) -> None:
        """Without a trial, the first step shows how the loss would split, which validation needs to know."""
        objective, self._knows_loss = self.objective, True
        if objective.own_count and not LOSS_NODES.problem:
            terms = list(loss_terms(objective(output, None).grad_fn))
            objective.own_count.read(self._train_state.model, batch, terms)
        elif builtin_losses.splits(objective.loss, builtin_losses.logits(output), batch.target):
            self.objective = replace(objective, splits=True)

    def _loss(self, shared: Pass, running: list[Chunk], chunks: int, part: int, output: Any, target: Any) -> Tensor:
        objective = self.objective
        if objective.is_own:
            return objective(output, None)
        if shared.statistics:
            shared.statistics.at(1, part)  # The loss may call the model.
        first = BLOCK_CALLS.next_number() if chunks > 1 else 0
        with self._in_loss(shared, running[0], part):
            value = objective(output, to_device(target, self.layout.devices[-1]))
        if shared.statistics:
            shared.statistics.at(None, part)
        may_reach_layers = objective.is_custom and chunks > 1
        if may_reach_layers and autograd_graphs.made_elsewhere(value, output, range(first, BLOCK_CALLS.next_number())):
            raise LossUsesLayers("the loss uses a value that a layer left behind")
        return value

    def _in_loss(self, shared: Pass, chunk: Chunk, part: int) -> AbstractContextManager[None]:
        return self._in_custom_loss(shared, chunk, part) if self.objective.is_custom else chunk.model_code()

    @contextmanager
    def _in_custom_loss(self, shared: Pass, chunk: Chunk, part: int) -> Iterator[None]:
        generators = ChunkGenerators(shared.seeds, part, LOSS)
        with chunk.model_code(), generators.active(), generators.for_block(LOSS, self.layout.devices[-1], False):
            yield
