"""Measures each block's time and memory, one block at a time, on part of a batch."""

import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from dlnb.pipeline.common import autograd_graphs
from dlnb.pipeline.common.autograd_graphs import size, storage
from dlnb.pipeline.common.devices import synchronize
from dlnb.pipeline.common.trees import tensors, to_device
from dlnb.pipeline.data.batch import Batch
from dlnb.pipeline.loss import builtin_losses
from dlnb.pipeline.loss.objective import Objective
from dlnb.pipeline.planning.probe import Probe
from dlnb.pipeline.rng.per_chunk import PrivateGenerators, RngMode
from dlnb.pipeline.runtime.stage_threads import compute_threads
from dlnb.pipeline.split.blocks import Block, Values, protected

T = TypeVar("T")


class Costs(NamedTuple):
    """The costs of one chunk. Each array has an entry for every block, and a last entry for the loss."""

    forward: np.ndarray  # Seconds.
    backward: np.ndarray
    cpu: np.ndarray  # CPU seconds of all cores together. Time that a layer spends waiting doesn't count.
    inputs: np.ndarray  # Bytes.
    saved: np.ndarray  # Bytes saved for the backward pass, without those that the previous block has saved too.
    overlap: np.ndarray  # Bytes that both this block and the previous block have saved.
    loose: np.ndarray  # Bytes of the outputs that are not saved.
    largest: np.ndarray  # Bytes of the largest tensor.


@dataclass
class Profile:
    """Measured costs, by the number of CPU threads and then by the number of rows."""

    points: dict[int, dict[int, np.ndarray]] = field(default_factory=dict)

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
        self, probe: Probe, objective: Objective, modes: Sequence[RngMode], chunk: Batch, threads: int, accumulate: bool
    ) -> None:
        """Measures `chunk`. With `accumulate`, gradients are added to existing ones. The first pass warms up."""
        with compute_threads(threads):
            began = time.perf_counter()
            passes = [_measure(probe, objective, modes, chunk, accumulate) for _ in range(2)]
            if accumulate or time.perf_counter() - began < 0.1:
                passes.append(_measure(probe, objective, modes, chunk, accumulate))
        typical = np.median(passes, axis=0) if len(passes) > 2 else np.min(passes, axis=0)
        typical[Costs._fields.index("cpu")] *= threads
        self.points.setdefault(threads, {})[chunk.rows] = typical


def _measure(
    probe: Probe, objective: Objective, modes: Sequence[RngMode], chunk: Batch, accumulate: bool
) -> np.ndarray:
    values, counted, rows = probe.start(chunk), list[bool](), []
    for block in probe.blocks:
        with probe.seeded(block):
            cost, values, counted = _block(probe, block, modes[block.index], values, counted, accumulate)
        rows.append(cost)
    output, device = values["output"], probe.device(block)
    output_size = size(tensors(output))
    if not builtin_losses.is_builtin(objective.loss):  # The user's own loss is not timed before the first step.
        extra = 0 if objective.is_own else output_size
        return np.array([*rows, (0, 0, 0, output_size, 2 * extra, 0, 0, extra)], dtype=float).T

    def score(_: object, values: Values) -> Values:
        return {"output": objective(values["output"], to_device(chunk.target, device))}

    loss = Block(block.index, "", "loss", torch.nn.Module(), score)
    try:
        rows.append(_block(probe, loss, RngMode.NONE, {"output": output}, [], False)[0])
    except Exception:  # The first step will raise this error again, and say where.
        rows.append((0, 0, 0, output_size, output_size, 0, 0, output_size))
    return np.array(rows, dtype=float).T


def _block(
    probe: Probe, block: Block, mode: RngMode, values: Values, counted: list[bool], accumulate: bool
) -> tuple[tuple[float, ...], Values, list[bool]]:
    """Returns the block's costs, its outputs, and which outputs are saved. `counted` says which inputs are saved."""
    weights, inputs = list(block.module.parameters()), protected(probe.enter(block, values))
    earlier = [tensor for tensor, saved in zip(tensors(inputs), counted, strict=False) if saved]
    for weight in weights:
        weight.grad = torch.zeros_like(weight) if accumulate and weight.requires_grad else None

    def forward() -> Values:
        with PrivateGenerators(0) if mode is RngMode.PRIVATE else nullcontext():
            return probe.call(block, inputs)

    def memory(made: list[Tensor], saved: list[Tensor]) -> tuple[list[int], list[bool]]:
        kept, new = set(map(storage, [*saved, *earlier])), size(saved, [*weights, *earlier])
        largest = max((size([tensor], weights) for tensor in (*saved, *made)), default=0)
        sizes = [size(tensors(inputs)), new, size(saved, weights) - new, size(made, saved), largest]
        return sizes, [storage(tensor) in kept for tensor in made]

    with probe.differentiating(block):
        outputs, seconds, (sizes, counted) = time_layer(forward, probe.device(block), memory)
    return (*seconds, *sizes), probe.enter(block, outputs), counted


def time_layer(
    forward: Callable[[], Values], device: torch.device, memory: Callable[[list[Tensor], list[Tensor]], T]
) -> tuple[Values, tuple[float, float, float], T]:
    """Times `forward()` and its backward pass, and calls `memory(outputs, saved tensors)` between the two.

    Returns the outputs, the seconds (forward, backward, and CPU time of both), and the result of `memory`.
    """

    def clock() -> np.ndarray:
        synchronize([device])
        return np.array([time.perf_counter(), time.thread_time()])

    start = clock()
    outputs = forward()
    forward_time, made = clock() - start, tensors(outputs)
    sizes = memory(made, list(autograd_graphs.saved(made)))
    roots = [tensor for tensor in made if tensor.requires_grad]
    if len(scalars := [root for root in roots if not root.dim()]) == 1 and "output" in outputs:
        roots = scalars  # The model's own loss.
    gradients, start = list(map(torch.ones_like, roots)), clock()
    torch.autograd.backward(roots, gradients)
    backward_time = clock() - start
    return outputs, (forward_time[0], backward_time[0], forward_time[1] + backward_time[1]), sizes
