"""Predicts a plan's memory, from its blocks' costs and the schedule that the engine will follow."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from dlnb.pipeline.common import autograd_graphs
from dlnb.pipeline.model import quantized
from dlnb.pipeline.optim.optimizer_cost import OptimizerCost
from dlnb.pipeline.planning.costs import Costs
from dlnb.pipeline.plans import schedule
from dlnb.pipeline.plans.partition import partition
from dlnb.pipeline.plans.plan import Plan, ranges
from dlnb.pipeline.split.blocks import Blocks


@dataclass(frozen=True)
class Weights:
    """The bytes of each block's weights and buffers, by the tensors' ids, since blocks may share tensors."""

    sizes: list[dict[int, int]]
    trained: frozenset[int]
    update: OptimizerCost
    has_tied: bool = False

    @classmethod
    def of(cls, blocks: Blocks, weights: Sequence[Tensor], update: OptimizerCost) -> "Weights":
        sizes = cls.sizes_of(blocks)
        uses = [
            id(weight) for _, weight in blocks.model.named_parameters(remove_duplicate=False) if weight.requires_grad
        ]
        return cls(
            sizes, frozenset(id(each) for each in weights if each.requires_grad), update, len(set(uses)) < len(uses)
        )

    @staticmethod
    def sizes_of(blocks: Blocks) -> list[dict[int, int]]:
        return [{id(tensor): _size(tensor) for tensor in block.tensors} for block in blocks.items]

    def in_backward(self, largest: float) -> float:
        """The bytes of gradients that wait to be added to others. A tied weight has one for each of two uses."""
        return largest * (1 + self.has_tied)

    def in_blocks(self, part: slice) -> dict[int, int]:
        return {key: size for block in self.sizes[part] for key, size in block.items()}

    def of_block(self, index: int) -> float:
        return sum(size * self._copies(key) for key, size in self.sizes[index].items())

    def of_stages(self, plan: Plan) -> list[tuple[float, float, float]]:
        """For each stage, in bytes: what it always holds, its largest trained weight, and all its trained weights."""
        found, owners = [], dict[int, str]()
        for part, device in zip(ranges(plan.balance), plan.devices, strict=True):
            sizes = self.in_blocks(part)
            # For a tied weight, a later stage holds its own gradient, and on another device also a copy of the weight.
            fixed = sum(
                size * ((key in self.trained) + (owners[key] != device))
                if key in owners and not plan.ranks
                else size * self._copies(key)
                for key, size in sizes.items()
            )
            trained = [size for key, size in sizes.items() if key in self.trained]
            found.append((fixed, max(trained, default=0.0), float(sum(trained))))
            owners = dict.fromkeys(sizes, device) | owners
        return found

    def _copies(self, key: int) -> float:
        return 2 + self.update.state if key in self.trained else 1


def _size(tensor: Tensor) -> int:
    return autograd_graphs.size([tensor, *quantized.scales([tensor])])


def segments(plan: Plan, costs: Costs) -> tuple[tuple[int, ...], ...]:
    """For each stage, the lengths of the segments that need the least memory when recomputed one at a time."""
    if plan.recompute != "always" or plan.schedule == "zero-bubble":
        return tuple((count,) for count in plan.balance)
    held = schedule.held(schedule.build(plan.schedule, plan.stages, plan.chunks, plan.lanes))
    found = []
    for stage, part in enumerate(ranges(plan.balance)):
        size = plan.balance[stage]
        counts = sorted({min(size, round(1.4**power)) for power in range(size.bit_length() * 2 + 2)})
        options = [partition(costs.saved[part], count) for count in counts]
        found.append(min(options, key=lambda sizes: _recomputed(costs, part, sizes, held[stage])))
    return tuple(found)


def memory(plan: Plan, costs: Costs, weights: Weights, whole: bool) -> tuple[list[int], list[int], float]:
    """For each stage, the most bytes that it holds, and those bytes plus the workspace that operations need.

    Last comes the most that any stage needs for activations, with that workspace.
    """
    held = schedule.held(schedule.build(plan.schedule, plan.stages, plan.chunks, plan.lanes))
    holds, needs, most = [], [], 0.0
    stages = zip(ranges(plan.balance), weights.of_stages(plan), strict=True)
    for stage, (part, (fixed, largest, trained)) in enumerate(stages):
        graph, inputs, count = graph_bytes(costs, part), costs.inputs[part.start], held[stage]
        # Under zero-bubble, chunks keep their graphs while they wait for the second half.
        waiting = stage if plan.schedule == "zero-bubble" else 0
        graphs_held = min(count, {"never": count, "except_last": waiting + 2, "always": waiting + 1}[plan.recompute])
        if plan.recompute == "always" and plan.schedule != "zero-bubble":
            activations = _recomputed(costs, part, plan.segments[stage], count)
        else:
            activations = graphs_held * graph + (count - graphs_held) * inputs
        activations += count * costs.fixed[part].sum()
        is_last, waiting_gradients = (
            stage == plan.stages - 1,
            weights.in_backward(largest) if plan.stages == 1 else largest,
        )
        working = 2 * max(costs.largest[part].max(), is_last * costs.largest[-1]) + waiting_gradients
        if is_last and plan.recompute != "always":  # The logits, their log-softmax, and the gradients of both.
            activations += count * costs.logits[-1]
            working = max(working, 3 * costs.logits[-1] + waiting_gradients)
        if is_last:
            activations += costs.saved[-1] * (plan.chunks if whole else 1)
            working += 3 * plan.chunks * costs.inputs[-1] if whole else 0
        if plan.schedule == "zero-bubble" and plan.ranks:
            working += graphs_held * graph / 2  # The gradients that wait with them.
        updating = weights.update.workspace(largest, trained, plan.devices[stage].partition(":")[0])
        holds.append(int(fixed + activations))
        needs.append(int(fixed + max(activations + working, updating)))
        most = max(most, activations + working)
    return holds, needs, most


def graph_bytes(costs: Costs, part: slice) -> float:
    """One chunk's activations in a run of blocks, with its inputs and outputs."""
    return float(costs.inputs[part.start] + costs.overlap[part.start] + costs.saved[part].sum() + costs.loose[part][-1])


def _recomputed(costs: Costs, stage: slice, sizes: tuple[int, ...], held: int) -> float:
    """The most bytes of `held` chunks, if the first blocks of `stage` are recomputed in segments of `sizes`."""
    parts = [slice(stage.start + part.start, stage.start + part.stop) for part in ranges(sizes)]
    inputs = np.cumsum([0, *(costs.inputs[part.start] for part in parts)])
    rest = slice(stage.start + sum(sizes), stage.stop)
    between = inputs[-1] + (graph_bytes(costs, rest) if rest.start < rest.stop else 0)
    peaks = [before + graph_bytes(costs, part) for before, part in zip(inputs, parts, strict=False)]
    return float((held - 1) * between + max([between, *peaks]))
