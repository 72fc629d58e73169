"""Predicts the memory of a plan that offloads, and the bytes that it moves in a step."""

from collections import Counter
from dataclasses import dataclass, replace

import torch

from dlnb.pipeline.common.devices import CPU
from dlnb.pipeline.offload import piecewise
from dlnb.pipeline.offload.tiers import Tiers, offloadable
from dlnb.pipeline.planning.costs import Costs
from dlnb.pipeline.planning.memory_model import Weights, graph_bytes
from dlnb.pipeline.plans import schedule
from dlnb.pipeline.plans.plan import Offload, Plan, ranges
from dlnb.pipeline.split.blocks import Blocks
from dlnb.pipeline.storage import pages

_COPYING = 8e9  # Bytes a second, between RAM and a GPU or the system's cache of a file.
_IN_A_SLICE = 8  # How many tensors of a slice's size its update holds.


@dataclass(frozen=True)
class Offloadable:
    keys: list[frozenset[int]]  # For each block, the ids of the weights that can be offloaded.
    slice_bytes: int  # The bytes of a weight that are updated at once.
    in_slices: bool  # Otherwise the optimizer needs each weight whole.
    keeps_best: bool
    sizes: list[dict[int, int]]  # As in `Weights`.

    @classmethod
    def of(cls, blocks: Blocks, tiers: Tiers, device: torch.device, keeps_best: bool) -> "Offloadable":
        keys = [frozenset(map(id, offloadable(block, device))) for block in blocks.items]
        size = min(pages.PIECE // 4 if device == CPU else 2 * pages.PIECE, (tiers.budget.memory or 2**40) // 64)
        return cls(
            keys, size, piecewise.works_in_slices(tiers.train_state.optimizer), keeps_best, Weights.sizes_of(blocks)
        )

    def for_trials(self) -> Offload:
        """Everything is offloaded, and one block runs at a time."""
        everything = frozenset(range(len(self.keys)))
        return Offload(
            everything, everything, everything, self._window([slice(0, len(self.keys))], everything), self.slice_bytes
        )

    def plan_keeping(self, plan: Plan, staying: set[tuple[str, int]]) -> Plan:
        """`staying` has pairs such as ("state", 3), for the optimizer state of block 3."""
        indices, parts = range(len(self.keys)), ranges(plan.balance)
        weights, state, inputs, recomputed = (
            frozenset(index for index in indices if (kind, index) not in staying)
            for kind in ("weights", "state", "inputs", "activations")
        )
        segments = tuple((1,) * len(recomputed.intersection(indices[part])) for part in parts)
        return replace(
            plan,
            segments=segments,
            offload=Offload(weights, state | weights, inputs, self._window(parts, weights), self.slice_bytes),
        )

    def chosen(self, indices: frozenset[int]) -> set[int]:
        """The ids of the weights that are offloaded with those blocks. A tied weight needs all its blocks to agree."""
        refused = {
            key
            for index, sizes in enumerate(self.sizes)
            for key in sizes
            if index not in indices or key not in self.keys[index]
        }
        return {key for index in indices for key in self.keys[index]} - refused

    def _window(self, parts: list[slice], offloaded: frozenset[int]) -> int:
        sizes = [
            sum(self.sizes[index][key] for key in keys) * (index in offloaded) for index, keys in enumerate(self.keys)
        ]
        return sum(max(sizes[part]) for part in parts)


def memory(
    plan: Plan, costs: Costs, weights: Weights, able: Offloadable, whole: bool
) -> tuple[list[int], list[int], float]:
    """As `memory_model.memory`. The peak comes at one block, with that block's weights, gradients and activations.

    All of the need counts as activations here, since any part of it can be made smaller.
    """
    assert plan.offload
    held = schedule.held(schedule.build(plan.schedule, plan.stages, plan.chunks, plan.lanes))
    away, stateless, state = able.chosen(plan.offload.weights), able.chosen(plan.offload.state), weights.update.state
    uses, is_breadth_first = (
        Counter(key for sizes in weights.sizes for key in sizes),
        plan.schedule == schedule.BREADTH_FIRST,
    )
    last_use, needs = {key: index for index, sizes in enumerate(weights.sizes) for key in sizes}, []
    for stage, part in enumerate(ranges(plan.balance)):
        sizes, on_gpu, count = weights.in_blocks(part), torch.device(plan.devices[stage]) != CPU, held[stage]
        trained = {key: size for key, size in sizes.items() if key in weights.trained}
        fixed: float = sum(size for key, size in sizes.items() if key not in away)
        fixed += sum(size * ((key not in away) + state * (key not in stateless)) for key, size in trained.items())
        tied = {key: size for key, size in trained.items() if uses[key] > 1}
        recomputed = part.start + sum(plan.segments[stage]) if plan.recompute == "always" else part.start
        kept, peaks = count * costs.fixed[part].sum(), []
        for index in range(part.start, part.stop):
            own, graph = weights.sizes[index], graph_bytes(costs, slice(index, index + 1))
            is_last = index == len(weights.sizes) - 1
            working = graph + 2 * max(costs.largest[index], is_last * costs.largest[-1])
            # Each waiting chunk holds a block's input, and in the backward pass its gradient.
            working += (2 * count if is_breadth_first else 1) * max(costs.inputs[index], costs.inputs[index + 1])
            if is_last:
                working += (
                    costs.saved[-1] * (plan.chunks if whole or is_breadth_first else 1)
                    + 3 * plan.chunks * costs.inputs[-1] * whole
                )
                working += (count + 3) * costs.logits[-1] * (plan.recompute != "always")
            gradients = [size for key, size in own.items() if key in trained]
            # A GPU holds a gradient while it leaves. Under autocast, a head makes one for each slice of its logits.
            moving: float = max(gradients, default=0) * (1 + on_gpu + 0.5 * bool(is_last and costs.logits[-1]))
            # A tied weight's gradient from a later block waits for that from its first.
            moving += count * sum(size for key, size in tied.items() if last_use[key] > index)
            moving += sum(size for key, size in own.items() if key in away and key in trained) * is_breadth_first
            for near in range(max(part.start, index - on_gpu), min(part.stop, index + 1 + on_gpu)):  # A GPU prefetches.
                moving += sum(size for key, size in weights.sizes[near].items() if key in away) * (
                    1 if near == index else 0.5
                )
            peaks.append(kept + working + moving)
            if index >= recomputed:
                kept += count * (costs.saved[index] + (index == recomputed) * costs.inputs[index])
            elif index not in plan.offload.inputs:
                kept += count * costs.inputs[index]
        largest = max(trained.values(), default=0)
        staying = [size for key, size in trained.items() if key not in stateless]
        updating = weights.update.workspace(max(staying, default=0), sum(staying), "cuda" if on_gpu else "cpu")
        updating = updating if able.in_slices else max(updating, (5 + state) * largest)
        slices = _IN_A_SLICE * min(able.slice_bytes, largest) + (
            0 if on_gpu else 2 * min(pages.PIECE, max(sizes.values(), default=0))
        )
        needs.append(int(fixed + slices + max(*peaks, updating)))
    return needs, needs, max(needs)


def with_traffic(
    plan: Plan, costs: Costs, weights: Weights, able: Offloadable, tiers: Tiers, computing: float
) -> Offload:
    """The plan's `offload`, with the bytes in each tier and the wait in a step of `computing` seconds."""
    assert plan.offload
    sizes, offload = weights.in_blocks(slice(None)), plan.offload
    away, stateless = able.chosen(offload.weights), able.chosen(offload.state)
    frozen = sum(sizes[key] for key in away - weights.trained)
    trained, state = (
        sum(sizes[key] for key in away & weights.trained),
        weights.update.state * sum(sizes[key] for key in stateless & weights.trained),
    )
    inputs = plan.chunks * float(sum(costs.inputs[index] for index in offload.inputs)) * (plan.recompute == "always")
    best = able.keeps_best * sum(size for key, size in sizes.items() if key in weights.trained)
    total = frozen + 2 * trained + state + inputs + best
    in_ram = min(total, tiers.host_room) if set(plan.devices) != {"cpu"} else 0
    passes = 1 if plan.schedule == schedule.BREADTH_FIRST else plan.chunks
    read, written = (
        2 * passes * (frozen + trained) + passes * trained + state + inputs,
        (passes + 1) * trained + state + inputs,
    )
    share = (total - in_ram) / (total or 1)
    on_disk = share * (read + written) / tiers.disk.speed if share else 0.0
    waiting = max(on_disk - computing, (read + written) / _COPYING / (1 if set(plan.devices) == {"cpu"} else 2))
    return replace(
        offload, in_ram=int(in_ram), on_disk=int(total - in_ram), written=int(share * written), waiting=waiting
    )
