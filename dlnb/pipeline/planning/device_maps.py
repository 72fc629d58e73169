"""Lists the numbers of stages that the planner considers, and the devices or ranks that the stages would run on."""

from dataclasses import dataclass

import torch

from dlnb.core.errors import BadValue, suggest
from dlnb.core.units import plural
from dlnb.pipeline.common import devices
from dlnb.pipeline.plans.options import PlanOptions
from dlnb.pipeline.plans.plan import ranges
from dlnb.pipeline.plans.topology import Topology
from dlnb.pipeline.split.blocks import Blocks
from dlnb.pipeline.split.called_blocks import CalledBlocks


@dataclass(frozen=True)
class DeviceMap:
    slots: tuple[int, ...]  # For each stage, an index into the given devices. Each index has its own memory budget.
    devices: tuple[torch.device, ...]
    lanes: int
    threads: int  # torch's number of threads for a stage on the CPU.
    # In a distributed run, each replica's ranks. `devices` are then those that trials run on.
    pipelines: tuple[tuple[int, ...], ...] = ()

    @classmethod
    def of(cls, given: tuple[torch.device, ...], stages: int, interleaved: bool) -> "DeviceMap":
        lanes = min(stages, len(given) if len(given) > 1 else max(2, -(-stages // 2))) if interleaved else stages
        slots = tuple(stage % lanes * min(len(given), lanes) // lanes for stage in range(stages))
        chosen = tuple(given[slot] for slot in slots)
        return cls(slots, chosen, lanes, devices.threads_each(chosen[:lanes]))

    @classmethod
    def among(cls, topology: Topology, stages: int, replicas_adjacent: bool) -> "DeviceMap":
        """Neighbouring ranks have the best links. They get consecutive stages, or else the replicas of one stage."""
        lanes = min(stages, len(topology.ranks))
        count = len(topology.ranks) // lanes
        pipelines = tuple(
            tuple(lane * count + replica if replicas_adjacent else replica * lanes + lane for lane in range(lanes))
            for replica in range(count)
        )
        slots = tuple(pipelines[0][stage % lanes] for stage in range(stages))
        own = [torch.device(rank.device if topology.local else "cpu") for rank in topology.ranks]
        threads = devices.threads_each(own[: lanes * count] if topology.local else [])
        return cls(slots, tuple(own[slot] for slot in slots), lanes, threads, pipelines)


def given_devices(fixed: PlanOptions) -> tuple[torch.device, ...]:
    return fixed.devices or devices.available()


def wanted_stages(fixed: PlanOptions) -> int:
    """The most stages to consider: the number that the user asked for, or else that the devices suggest."""
    count = len(fixed.topology.ranks if fixed.topology else given_devices(fixed))
    if fixed.topology and count == 1:
        return 1
    if fixed.starts:
        return len(fixed.starts) + 1
    return fixed.stages or (2 * max(2, count) if fixed.schedule == "interleaved" else count)


def processes(fixed: PlanOptions, count: int, on_cpu: bool) -> int:
    """How many processes to start for `count` devices. Some share a device if there are more stages than devices."""
    stages = len(fixed.starts) + 1 if fixed.starts else fixed.stages
    if stages is None:
        return max(count, 1 + on_cpu)
    interleaved = fixed.schedule == "interleaved" or (not fixed.schedule and stages > count > 1)
    return max(count, DeviceMap.of((devices.CPU,) * count, stages, interleaved).lanes)


def options(blocks: Blocks, fixed: PlanOptions) -> list[DeviceMap]:
    """The device maps to consider. The map with the most devices comes first."""
    given, most = given_devices(fixed), min(wanted_stages(fixed), len(blocks))
    counts = [most]
    if fixed.topology:
        if not fixed.stages and fixed.schedule != "interleaved":
            counts += [count for count in range(most - 1, 0, -1) if len(fixed.topology.ranks) % count == 0]
        ways = (DeviceMap.among(fixed.topology, count, way) for count in counts for way in (False, True))
        return list(dict.fromkeys(ways))
    if not fixed.stages and fixed.schedule != "interleaved" and fixed.devices is None:
        counts += [2**power for power in range(most.bit_length()) if 2**power < most]
    found = [DeviceMap.of(given, count, fixed.schedule == "interleaved") for count in counts]
    if not fixed.schedule and most > len(given) > 1:
        found.append(DeviceMap.of(given, most, True))
    return found


def balance(blocks: Blocks, fixed: PlanOptions) -> tuple[int, ...] | None:
    """The given balance as numbers of blocks. Refuses stages that these blocks can't make."""
    layers = plural(len(blocks), "layer")
    if blocks.why_unsplit:
        if (fixed.stages or 1) > 1 or fixed.starts:
            raise BadValue(f"This model can't be cut into stages: {blocks.why_unsplit}. Use `stages=1`.")
        return None
    if fixed.starts:
        return _by_names(blocks, fixed.starts)
    if fixed.balance and sum(fixed.balance) != len(blocks):
        if isinstance(blocks, CalledBlocks) and sum(fixed.balance) == len(blocks.calls):
            # As in processes, a layer counts once for each call. It runs in the stage of its first call.
            return _by_names(blocks, tuple(blocks.calls[part.start] for part in ranges(fixed.balance)))
        listed = "" if blocks.are_children else f": {_listed(blocks)}"
        raise BadValue(
            f"`balance` adds up to {sum(fixed.balance)}, and the model has {layers}{listed}. Give the number of "
            "layers in each stage, or the names of those that begin stages, or leave it out to balance by time."
        )
    if (fixed.stages or 1) > len(blocks):
        raise BadValue(f"`stages` is {fixed.stages}, and the model has only {layers}. Use fewer.")
    return fixed.balance


def check_names(model: torch.nn.Module, names: tuple[str, ...]) -> None:
    known = [name for name, _ in model.named_modules(remove_duplicate=False) if name]
    for name in names:
        if name not in known:
            ending = [each for each in known if each.endswith(f".{name}")]
            raise BadValue(f"`balance` names {name}, and the model has no such module.{suggest(name, ending or known)}")


def _by_names(blocks: Blocks, names: tuple[str, ...]) -> tuple[int, ...]:
    """The balance in which stages begin at the modules `names`. The name for the first stage may be left out."""
    edges = [0]
    for name in names:
        if (start := blocks.start_of(name)) is None:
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
