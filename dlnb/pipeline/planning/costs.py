"""Measures each block's time and memory, in a forward and backward pass on part of a batch."""

import bisect
import math
import time
import weakref
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dlnb.pipeline.common import autograd_graphs
from dlnb.pipeline.common.autograd_graphs import size, storage
from dlnb.pipeline.common.devices import all_tensors, compute_threads
from dlnb.pipeline.common.torch_internals import BLOCK_CALLS, SAVED_TENSORS, number_of, saved_by
from dlnb.pipeline.common.trees import tensors, to_device
from dlnb.pipeline.data.batch import Batch
from dlnb.pipeline.loss.objective import Objective
from dlnb.pipeline.planning.trials import TooManyRows, Trial, Trials, from_outputs
from dlnb.pipeline.runtime import chunk as chunks
from dlnb.pipeline.runtime import pipeline, recompute
from dlnb.pipeline.split.blocks import Block

_QUICK = 0.05  # A pass of fewer seconds is run three times, since its times are noisy.


class Costs(NamedTuple):
    """The costs of one chunk. Each array has an entry for every block, and a last entry for the loss."""

    forward: np.ndarray  # Seconds.
    backward: np.ndarray
    cpu: np.ndarray  # CPU seconds of all cores together. For a GPU, those of launching its work.
    inputs: np.ndarray  # Bytes.
    saved: np.ndarray  # Bytes saved for the backward pass, without those that the previous block has saved too.
    overlap: np.ndarray  # Bytes that both this block and the previous block have saved.
    loose: np.ndarray  # Bytes of the outputs that are not saved.
    largest: np.ndarray  # Bytes of the largest tensor.
    fixed: np.ndarray  # Bytes that recomputation can't drop, such as those that the code after the block saves.
    logits: np.ndarray  # Bytes of logits that were computed in slices, as only a plan that recomputes does.


@dataclass
class Profile:
    """Measured costs, by the number of CPU threads and then by the number of rows."""

    points: dict[int, dict[int, np.ndarray]] = field(default_factory=dict)
    too_many_rows: float = math.inf  # A pass on this many rows has run out of memory.

    def has(self, threads: int, rows: int) -> bool:
        return rows in self.points.get(threads, {})

    def at(self, threads: int, rows: int) -> Costs:
        """The costs for `rows` rows, interpolated or extrapolated linearly from the nearest measurements."""
        points = self.points[threads]
        sizes = sorted(points)
        if len(sizes) == 1 or rows in points:
            nearest = rows if rows in points else sizes[0]
            return Costs(*points[nearest] * rows / nearest)
        high = next((each for each in sizes[1:] if each > rows), sizes[-1])
        low = sizes[sizes.index(high) - 1]
        slope = np.maximum(0, points[high] - points[low]) / (high - low)
        return Costs(*np.maximum(0, points[high] + slope * (rows - high)))

    def add(
        self, trials: Trials, objective: Objective, chunk: Batch, threads: int, guard_writes: bool, is_part: bool
    ) -> None:
        """Measures `chunk`. If it `is_part` of a batch, its gradients will be added to others, which takes time."""

        def measure(trial: Trial) -> np.ndarray:
            with trial.dropping_gradients(accumulate=is_part):
                return _Meter(trial, objective).run(chunk, guard_writes)

        try:
            with compute_threads(threads):
                passes = [trials.attempt(chunk.rows, measure)]
                if passes[0][:2].sum() < _QUICK:
                    passes += [trials.attempt(chunk.rows, measure) for _ in range(2)]
        except TooManyRows:
            self.too_many_rows = min(self.too_many_rows, chunk.rows)
            if threads not in self.points:
                raise
            return
        typical = np.median(passes, axis=0)
        if not any(weight.is_cuda for weight in trials.blocks.model.parameters()):
            typical[Costs._fields.index("cpu")] *= threads
        self.points.setdefault(threads, {})[chunk.rows] = typical


class _Meter:
    def __init__(self, trial: Trial, objective: Objective) -> None:
        self._trial, self._objective, self._blocks = trial, objective, trial.trials.blocks
        self._table = np.zeros((len(Costs._fields), len(self._blocks) + 1))
        self._costs = Costs(*self._table)
        self._weights = set(map(storage, all_tensors(self._blocks.model)))
        # Storages, by id. Recomputation frees them during the pass, and their ids may then be used again.
        self._counted = weakref.WeakValueDictionary[int, Any]()
        self._latest_outputs = weakref.WeakValueDictionary[int, Any]()
        self._latest = 0  # The index of the block that ran last.
        self._ends: list[tuple[int, int]] = [
            (0, 0)
        ]  # For each call, the number of the next autograd node and its index.

    def run(self, batch: Batch, guard_writes: bool) -> np.ndarray:
        costs, inputs = self._costs, self._trial.inputs(batch)

        def after_forward(chunk: chunks.Chunk, output: Any) -> pipeline.Start:
            start = self._add_loss(chunk, output, batch)
            return lambda: start

        shared, began = self._trial.begin(self, guard_writes=guard_writes, timed=True), time.thread_time()
        pipeline.train(shared, inputs, after_forward)
        cpu, spans = time.thread_time() - began, shared.timeline.spans()
        for span in spans:
            if span.action != "recompute":
                getattr(costs, span.action)[span.stage] += span.end - span.start
        busy = min(1.0, cpu / (sum(span.end - span.start for span in spans) or 1))
        costs.cpu[:] = busy * (costs.forward + costs.backward)
        return self._table

    def __call__(self, block: Block, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if recompute.phase() == "recomputing":
            return function(*args, **kwargs)
        costs, chunk, saved = self._costs, chunks.current(), list[Tensor]()
        costs.largest[self._latest] = max(costs.largest[self._latest], self._trial.guard.take_largest())
        hooks, inputs = BLOCK_CALLS.saved_tensor_hooks(True), tensors((args, kwargs))

        def pack(tensor: Tensor) -> Any:
            saved.append(tensor)
            return hooks[0](tensor)

        try:
            with torch.autograd.graph.saved_tensors_hooks(pack, hooks[1]) if hooks else nullcontext():
                result = function(*args, **kwargs)
            outputs = tensors(result)
            found = saved if hooks else list(autograd_graphs.saved(outputs, inputs))
            found = [tensor for tensor in found if not self._is_weight(tensor)]
            in_backward = bool(chunk and chunk.in_backward)
            checkpoints_itself = in_backward or (bool(hooks) and recompute.phase() is None)
            if checkpoints_itself:  # It holds its activations only for a moment, as it does two of its largest tensors.
                costs.largest[block.index] = max(costs.largest[block.index], size(found))
            if not in_backward:
                self._add_call(block.index, inputs, [] if checkpoints_itself else found, outputs, checkpoints_itself)
            return result
        finally:
            saved.clear()  # The graph keeps `pack`.

    def _add_call(
        self, index: int, inputs: list[Tensor], saved: list[Tensor], outputs: list[Tensor], holds_inputs: bool
    ) -> None:
        costs = self._costs
        # What the model's own code has made between two blocks is kept even if both are recomputed together.
        passed = [each for each in inputs if self._blocks.chained or storage(each) in self._latest_outputs]
        costs.fixed[index] += self._count(inputs if holds_inputs else _without(inputs, passed))
        costs.inputs[index] += size(passed)
        shared = size(
            each for each in saved if storage(each) in self._counted and storage(each) in self._latest_outputs
        )
        (costs.fixed if index in self._trial.trials.needs.kept else costs.saved)[index] += self._count(saved)
        costs.overlap[index] = shared
        costs.loose[index] = size(each for each in outputs if storage(each) not in self._counted)
        largest = max((size([tensor]) for tensor in saved), default=0)
        costs.largest[index] = max(costs.largest[index], largest, self._trial.guard.take_largest())
        self._latest, self._latest_outputs = index, weakref.WeakValueDictionary(_storages(outputs))
        self._ends.append((BLOCK_CALLS.next_number(), index))

    def _add_loss(self, chunk: chunks.Chunk, output: Any, batch: Batch) -> tuple[list[Tensor], list[Tensor]]:
        costs, objective, last = self._costs, self._objective, len(self._blocks)
        costs.inputs[last] = 0 if objective.is_own else size(tensors(output))
        self._ends.append((BLOCK_CALLS.next_number(), last))
        value = None
        if not objective.is_custom:  # The user's own loss is not called before the first step.
            with chunk.model_code(), suppress(Exception):  # The first step will raise an error again, and say where.
                value = objective(output, to_device(batch.target, tensors(output)[0].device))
        if value is None:
            costs.saved[last], costs.largest[last] = 2 * costs.inputs[last], costs.inputs[last]
        costs.largest[last] = max(costs.largest[last], self._trial.guard.take_largest())
        for head in chunk.heads:
            if not head.is_real:  # Three slices exist at once, and twice `largest` is reckoned with.
                costs.logits[last] += head.nbytes
                costs.largest[last] = max(costs.largest[last], 1.5 * head.slice_bytes)
        roots, gradients = from_outputs(output if value is None else value)
        for node in () if SAVED_TENSORS.problem else autograd_graphs.nodes(root.grad_fn for root in roots):
            index = self._ends[bisect.bisect(self._ends, (number_of(node), last)) - 1][1]
            (costs.saved if index == last else costs.fixed)[index] += self._count(list(saved_by(node)))
        return roots, gradients

    def _is_weight(self, tensor: Tensor) -> bool:
        streaming = self._trial.trials.streaming
        return storage(tensor) in self._weights or bool(streaming and streaming.is_copy(tensor))

    def _count(self, found: list[Tensor]) -> int:
        """The bytes of those of `found` that have not been counted yet."""
        new = [each for each in found if storage(each) not in self._counted and not self._is_weight(each)]
        self._counted.update(_storages(new))
        return size(new) if new else 0


def _storages(found: list[Tensor]) -> dict[int, Any]:
    return {storage(tensor): tensor.untyped_storage() for tensor in found if tensor.layout is torch.strided}


def _without(found: list[Tensor], others: list[Tensor]) -> list[Tensor]:
    return [tensor for tensor in found if not any(tensor is other for other in others)]
