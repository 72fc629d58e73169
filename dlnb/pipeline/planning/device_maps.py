"""How many stages there may be, and on which devices and in which lanes they would run."""

from dataclasses import dataclass

import torch

from dlnb.core.errors import BadValue, suggest
from dlnb.core.units import plural
from dlnb.pipeline.common import devices
from dlnb.pipeline.plans.options import PlanOptions
from dlnb.pipeline.plans.topology import Topology
from dlnb.pipeline.runtime.stage_threads import threads_each
from dlnb.pipeline.split.blocks import Blocks
from dlnb.pipeline.split.export.traced_blocks import TracedBlocks


@dataclass(frozen=True)
class Arrangement:
    slots: tuple[int, ...]  # For each stage, its place among the given devices. Each has a budget of its own.
    devices: tuple[torch.device, ...]
    lanes: int
    threads: int  # For a stage on the CPU.
    pipelines: tuple[tuple[int, ...], ...] = ()  # Among processes: each replica's ranks. `devices` are the trials'.

    @classmethod
    def of(cls, given: tuple[torch.device, ...], stages: int, interleaved: bool) -> "Arrangement":
        lanes = min(stages, len(given) if len(given) > 1 else max(2, -(-stages // 2))) if interleaved else stages
        slots = tuple(stage % lanes * min(len(given), lanes) // lanes for stage in range(stages))
        chosen = tuple(given[slot] for slot in slots)
        return cls(slots, chosen, lanes, threads_each(chosen[:lanes]))

    @classmethod
    def among(cls, topology: Topology, stages: int, side_by_side: bool) -> "Arrangement":
        """Neighbouring ranks have the best links. They go to a pipeline's stages, or to a stage's replicas."""
        lanes = min(stages, len(topology.seats))
        count = len(topology.seats) // lanes
        pipelines = tuple(
            tuple(lane * count + replica if side_by_side else replica * lanes + lane for lane in range(lanes))
            for replica in range(count)
        )
        slots = tuple(pipelines[0][stage % lanes] for stage in range(stages))
        own = [torch.device(seat.device if topology.local else "cpu") for seat in topology.seats]
        threads = threads_each(own[: lanes * count] if topology.local else [])
        return cls(slots, tuple(own[slot] for slot in slots), lanes, threads, pipelines)


def given_devices(plan_options: PlanOptions) -> tuple[torch.device, ...]:
    return plan_options.devices or devices.available()


def wanted_stages(plan_options: PlanOptions) -> int:
    """The most that the call asks for, or that its devices invite."""
    count = len(plan_options.topology.seats if plan_options.topology else given_devices(plan_options))
    if plan_options.topology and count == 1:
        return 1
    if plan_options.starts:
        return len(plan_options.starts) + 1
    return plan_options.stages or (2 * max(2, count) if plan_options.schedule == "interleaved" else count)


def processes(plan_options: PlanOptions, count: int, on_cpu: bool) -> int:
    """How many to start for `count` devices. Some share a device if there are more stages."""
    stages = len(plan_options.starts) + 1 if plan_options.starts else plan_options.stages
    if stages is None:
        return max(count, 1 + on_cpu)
    interleaved = plan_options.schedule == "interleaved" or (not plan_options.schedule and stages > count > 1)
    return max(count, Arrangement.of((devices.CPU,) * count, stages, interleaved).lanes)


def options(blocks: Blocks, plan_options: PlanOptions) -> list[Arrangement]:
    """The one with the most devices comes first."""
    given, most = given_devices(plan_options), min(wanted_stages(plan_options), len(blocks))
    counts = [most]
    if plan_options.topology:
        if not plan_options.stages and plan_options.schedule != "interleaved":
            counts += [count for count in range(most - 1, 0, -1) if len(plan_options.topology.seats) % count == 0]
        ways = (Arrangement.among(plan_options.topology, count, way) for count in counts for way in (False, True))
        return list(dict.fromkeys(ways))
    if not plan_options.stages and plan_options.schedule != "interleaved":
        if plan_options.devices is None and len(given) > 1:
            counts += [2**power for power in range(most.bit_length()) if 2**power < most]
        elif given == (devices.CPU,) and len(blocks) > 1 and torch.get_num_threads() > 1:
            counts.append(2)
    found = [Arrangement.of(given, count, plan_options.schedule == "interleaved") for count in counts]
    if not plan_options.schedule and most > len(given) > 1:
        found.append(Arrangement.of(given, most, True))
    return found


def balance(blocks: Blocks, plan_options: PlanOptions) -> tuple[int, ...] | None:
    """The given balance as numbers of blocks. Refuses stages that these blocks can't make."""
    layers = plural(len(blocks), "layer")
    if blocks.why_unsplit:
        if (plan_options.stages or 1) > 1 or plan_options.starts:
            raise BadValue(f"This model can't be cut into stages: {blocks.why_unsplit}. Use `stages=1`.")
        return None
    if plan_options.starts:
        return _by_names(blocks, plan_options.starts)
    if plan_options.balance and sum(plan_options.balance) != len(blocks):
        listed = f": {_listed(blocks)}" if blocks.traced else ""
        raise BadValue(
            f"`balance` adds up to {sum(plan_options.balance)}, and the model has {layers}{listed}. Give the number of "
            "layers in each stage, or the names of those that begin stages, or leave it out to balance by time."
        )
    if (plan_options.stages or 1) > len(blocks):
        raise BadValue(f"`stages` is {plan_options.stages}, and the model has only {layers}. Use fewer.")
    return plan_options.balance


def check_names(model: torch.nn.Module, names: tuple[str, ...]) -> None:
    known = [name for name, _ in model.named_modules(remove_duplicate=False) if name]
    for name in names:
        if name not in known:
            ending = [each for each in known if each.endswith(f".{name}")]
            raise BadValue(f"`balance` names {name}, and the model has no such module.{suggest(name, ending or known)}")


def _by_names(blocks: Blocks, names: tuple[str, ...]) -> tuple[int, ...]:
    """The first stage's name may be left out."""
    edges = [0]
    for name in names:
        start = (
            blocks.start_of(name) if isinstance(blocks, TracedBlocks) else [b.name for b in blocks.items].index(name)
        )
        if start is None:
            raise BadValue(f"`balance` names {name}, which the model never calls. Its layers are {_listed(blocks)}.")
        if start > edges[-1]:
            edges.append(start)
        elif start or name != names[0]:
            raise BadValue(
                f"`balance` names {name}, which doesn't begin after the stage before it. "
                f"In the order of their calls, the layers are {_listed(blocks)}."
            )
    return tuple(stop - start for start, stop in zip(edges, [*edges[1:], len(blocks)], strict=True))


def _listed(blocks: Blocks) -> str:
    names = [block.name for block in blocks.items]
    return ", ".join(names if len(names) <= 12 else [*names[:8], "…", *names[-3:]])
