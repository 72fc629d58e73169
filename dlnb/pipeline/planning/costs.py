"""Each block's time and memory, measured one block at a time on part of a batch."""

import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dlnb.pipeline.common import autograd_graphs
from dlnb.pipeline.common.devices import synchronize
from dlnb.pipeline.common.trees import map_tensors, tensors
from dlnb.pipeline.data.batch import Batch
from dlnb.pipeline.loss import builtin_losses
from dlnb.pipeline.loss.objective import Objective
from dlnb.pipeline.planning.probe import Probe
from dlnb.pipeline.rng.per_chunk import PrivateGenerators, RngMode
from dlnb.pipeline.runtime.stage_threads import compute_threads
from dlnb.pipeline.split.blocks import Block, Values, protected


class Costs(NamedTuple):
    """For one chunk. Each is an array with an entry for every block, and a last one for the loss."""

    forward: np.ndarray  # Seconds.
    backward: np.ndarray
    cpu: np.ndarray  # Seconds of all cores together. A layer that waits takes none.
    inputs: np.ndarray  # Bytes.
    saved: np.ndarray  # For the backward pass, but for what the block before has saved too.
    overlap: np.ndarray  # What it has.
    loose: np.ndarray  # Outputs that are not saved.
    largest: np.ndarray  # One tensor.


@dataclass
class Profile:
    """Measurements by the number of threads and of rows."""

    points: dict[int, dict[int, np.ndarray]] = field(default_factory=dict)

    def has(self, threads: int, rows: int) -> bool:
        return rows in self.points.get(threads, {})

    def at(self, threads: int, rows: int) -> Costs:
        """Along a line between the nearest measurements."""
        points = self.points[threads]
        sizes = sorted(points)
        if len(sizes) == 1 or rows in points:
            nearest = rows if rows in points else sizes[0]
            return Costs(*points[nearest] * rows / nearest)
        high = next((size for size in sizes[1:] if size > rows), sizes[-1])
        low = sizes[sizes.index(high) - 1]
        slope = np.maximum(0, points[high] - points[low]) / (high - low)
        return Costs(*np.maximum(0, points[high] + slope * (rows - high)))

    def add(
        self, probe: Probe, objective: Objective, guards: Sequence[RngMode], chunk: Batch, threads: int, adds: bool
    ) -> None:
        """With `adds`, gradients are added to those of earlier chunks. The first pass warms up."""
        with compute_threads(threads):
            began = time.perf_counter()
            passes = [_measure(probe, objective, guards, chunk, adds) for _ in range(2)]
            if adds or time.perf_counter() - began < 0.1:
                passes.append(_measure(probe, objective, guards, chunk, adds))
        typical = np.median(passes, axis=0) if len(passes) > 2 else np.min(passes, axis=0)
        typical[Costs._fields.index("cpu")] *= threads
        self.points.setdefault(threads, {})[chunk.rows] = typical


def _measure(probe: Probe, objective: Objective, guards: Sequence[RngMode], chunk: Batch, adds: bool) -> np.ndarray:
    values, counted, rows = probe.start(chunk), list[bool](), []
    for block in probe.blocks:
        with probe.seeded(block):
            cost, values, counted = _block(probe, block, guards[block.index], values, counted, adds)
        rows.append(cost)
    output, device = values["output"], probe.device(block)
    size = autograd_graphs.size(tensors(output))
    if not builtin_losses.is_stock(objective.loss):  # The user's own is not called before the first step.
        extra = 0 if objective.is_own else size
        return np.array([*rows, (0, 0, 0, size, 2 * extra, 0, 0, extra)], dtype=float).T

    def score(_: object, values: Values) -> Values:
        return {"output": objective(values["output"], map_tensors(lambda tensor: tensor.to(device), chunk.target))}

    loss = Block(block.index, "", "loss", torch.nn.Module(), score)
    try:
        rows.append(_block(probe, loss, RngMode.NONE, {"output": output}, [], False)[0])
    except Exception:  # The first step will report it, with its place.
        rows.append((0, 0, 0, size, size, 0, 0, size))
    return np.array(rows, dtype=float).T


def _block(
    probe: Probe, block: Block, guard: RngMode, values: Values, counted: list[bool], adds: bool
) -> tuple[tuple[float, ...], Values, list[bool]]:
    """`counted` says which of the inputs an earlier block has saved."""
    device, weights = probe.device(block), list(block.module.parameters())
    inputs = protected(probe.enter(block, values))
    earlier = [tensor for tensor, saved in zip(tensors(inputs), counted, strict=False) if saved]
    for weight in weights:
        weight.grad = torch.zeros_like(weight) if adds and weight.requires_grad else None

    def clock() -> np.ndarray:
        synchronize([device])
        return np.array([time.perf_counter(), time.thread_time()])

    start = clock()
    with PrivateGenerators(0) if guard is RngMode.PRIVATE else nullcontext():
        outputs = probe.call(block, inputs)
    forward = clock() - start
    made: list[Tensor] = tensors(outputs)
    saved = list(autograd_graphs.saved(made))
    kept = set(map(autograd_graphs.storage, [*saved, *earlier]))
    new = autograd_graphs.size(saved, [*weights, *earlier])
    largest = max((autograd_graphs.size([tensor], weights) for tensor in (*saved, *made)), default=0)
    sizes = (
        autograd_graphs.size(tensors(inputs)),
        new,
        autograd_graphs.size(saved, weights) - new,
        autograd_graphs.size(made, saved),
        largest,
    )
    del saved
    roots = [tensor for tensor in made if tensor.requires_grad]
    if len(scalars := [root for root in roots if not root.dim()]) == 1 and "output" in outputs:
        roots = scalars  # The model's own loss.
    gradients = list(map(torch.ones_like, roots))
    start = clock()
    probe.backward(block, roots, gradients)
    backward = clock() - start
    cost = forward[0], backward[0], forward[1] + backward[1], *sizes
    return cost, probe.enter(block, outputs), [autograd_graphs.storage(tensor) in kept for tensor in made]
