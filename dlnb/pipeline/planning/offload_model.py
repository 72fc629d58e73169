"""Predicts the memory of a plan that offloads, and the bytes that it moves in a step."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from dlnb.pipeline.common import pages
from dlnb.pipeline.common.devices import CPU
from dlnb.pipeline.offload import piecewise
from dlnb.pipeline.offload.tiers import Tiers, offloadable
from dlnb.pipeline.planning.costs import Costs
from dlnb.pipeline.planning.memory_model import Weights, graph_bytes
from dlnb.pipeline.plans import schedule
from dlnb.pipeline.plans.plan import Offload, Plan, ranges
from dlnb.pipeline.split.blocks import Blocks

_COPYING = 8e9  # Bytes a second in both directions together, between RAM and a GPU or the system's cache of a file.
IN_A_SLICE = 8  # How many tensors of a slice's size its update holds.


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
            everything, everything, everything, self.window([slice(0, len(self.keys))], everything), self.slice_bytes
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
            offload=Offload(weights, state | weights, inputs, self.window(parts, weights), self.slice_bytes),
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

    def window(self, parts: list[slice], offloaded: frozenset[int]) -> int:
        sizes = [
            sum(self.sizes[index][key] for key in keys) * (index in offloaded) for index, keys in enumerate(self.keys)
        ]
        return sum(max(sizes[part]) for part in parts)


def memory(plan: Plan, costs: Costs, weights: Weights, able: Offloadable, whole: bool) -> list[int]:
    """The bytes that each stage needs. Its peak comes at one block, with that block's weights and activations."""
    assert plan.offload
    held = schedule.held(schedule.build(plan.schedule, plan.stages, plan.chunks, plan.lanes))
    away, stateless = able.chosen(plan.offload.weights), able.chosen(plan.offload.state)
    state, needs = weights.update.state, []
    for stage, part in enumerate(ranges(plan.balance)):
        sizes, on_gpu = weights.in_blocks(part), torch.device(plan.devices[stage]) != CPU
        trained = {key: size for key, size in sizes.items() if key in weights.trained}
        fixed: float = sum(size for key, size in sizes.items() if key not in away)
        fixed += sum(size * ((key not in away) + state * (key not in stateless)) for key, size in trained.items())
        activations = _activations(plan, costs, stage, held[stage], whole)
        in_use = _weights_in_use(plan, weights, away, stage, held[stage], bool(costs.logits[-1]))
        passes = max(map(operator.add, activations, in_use))
        largest, staying = max(trained.values(), default=0), [trained[key] for key in trained.keys() - stateless]
        updating = weights.update.workspace(max(staying, default=0), sum(staying), "cuda" if on_gpu else "cpu")
        if not able.in_slices:  # A weight, its gradient, its state, and the optimizer's own temporaries.
            updating = max(updating, (5 + state) * largest)
        slices = IN_A_SLICE * min(able.slice_bytes, largest)
        read_ahead = 0 if on_gpu else 2 * min(pages.PIECE, max(sizes.values(), default=0))
        needs.append(int(fixed + slices + read_ahead + max(passes, updating)))
    return needs


def _activations(plan: Plan, costs: Costs, stage: int, held: int, whole: bool) -> Iterator[float]:
    """For each block of a stage that holds `held` chunks, the bytes of activations in its backward pass."""
    assert plan.offload
    part, is_breadth_first = ranges(plan.balance)[stage], plan.schedule == schedule.BREADTH_FIRST
    first_kept = part.start + sum(plan.segments[stage]) * (plan.recompute == "always")
    earlier = held * costs.fixed[part].sum()
    for index in range(part.start, part.stop):
        is_last = index == sum(plan.balance) - 1
        own = graph_bytes(costs, slice(index, index + 1)) + 2 * max(costs.largest[index], is_last * costs.largest[-1])
        # Under breadth-first, each waiting chunk holds the block's input and its gradient.
        own += (2 * held if is_breadth_first else 1) * max(costs.inputs[index : index + 2])
        if is_last:
            own += costs.saved[-1] * (plan.chunks if whole or is_breadth_first else 1)
            own += 3 * plan.chunks * costs.inputs[-1] * whole
            own += (held + 3) * costs.logits[-1] * (plan.recompute != "always")
        yield earlier + own
        if index >= first_kept:
            earlier += held * (costs.saved[index] + (index == first_kept) * costs.inputs[index])
        elif index not in plan.offload.inputs:
            earlier += held * costs.inputs[index]


def _weights_in_use(
    plan: Plan, weights: Weights, away: set[int], stage: int, held: int, has_lazy_logits: bool
) -> Iterator[float]:
    """For each block of a stage, the bytes of offloaded weights and of gradients while it runs."""
    part, on_gpu = ranges(plan.balance)[stage], torch.device(plan.devices[stage]) != CPU
    last_use = {key: index for index, sizes in enumerate(weights.sizes) for key in sizes}
    offloaded = [sum(size for key, size in sizes.items() if key in away) for sizes in weights.sizes]
    tied: dict[int, int] = {}  # Their gradients from later blocks wait for those from earlier ones.
    for index in range(part.start, part.stop):
        trained = {key: size for key, size in weights.sizes[index].items() if key in weights.trained}
        tied = {key: size for key, size in (tied | trained).items() if last_use[key] > index}
        # A GPU holds a gradient while it leaves. Under autocast, a head makes one for each slice of its logits.
        copies = 1 + on_gpu + 0.5 * (has_lazy_logits and index == len(offloaded) - 1)
        size = offloaded[index] + copies * max(trained.values(), default=0) + held * sum(tied.values())
        if plan.schedule == schedule.BREADTH_FIRST:
            size += sum(trained[key] for key in trained.keys() & away)
        neighbours = [offloaded[near] for near in (index - 1, index + 1) if part.start <= near < part.stop]
        yield size + on_gpu * max(neighbours, default=0)  # A GPU has the next block's weights on their way.


def with_traffic(
    plan: Plan, costs: Costs, weights: Weights, able: Offloadable, tiers: Tiers, computing: float
) -> Offload:
    """The plan's `offload`, with the bytes in each tier and the wait in a step of `computing` seconds."""
    assert plan.offload
    sizes, offload, on_cpu = weights.in_blocks(slice(None)), plan.offload, set(plan.devices) == {"cpu"}
    away, stateless = able.chosen(offload.weights), able.chosen(offload.state)
    frozen = sum(sizes[key] for key in away - weights.trained)
    trained = sum(sizes[key] for key in away & weights.trained)
    state = weights.update.state * sum(sizes[key] for key in stateless & weights.trained)
    inputs = plan.chunks * float(sum(costs.inputs[index] for index in offload.inputs)) * (plan.recompute == "always")
    best = able.keeps_best * sum(size for key, size in sizes.items() if key in weights.trained)
    total = frozen + 2 * trained + state + inputs + best
    in_ram = 0 if on_cpu else min(total, tiers.host_room)
    passes = 1 if plan.schedule == schedule.BREADTH_FIRST else plan.chunks
    read = 2 * passes * (frozen + trained) + passes * trained + state + inputs
    written = (passes + 1) * trained + state + inputs
    on_disk = (total - in_ram) / (total or 1)
    disk_seconds = on_disk * (read + written) / tiers.disk.speed if on_disk else 0.0
    waiting = max(disk_seconds - computing, (read + written) / _COPYING)
    return replace(
        offload, in_ram=int(in_ram), on_disk=int(total - in_ram), written=int(on_disk * written), waiting=waiting
    )
