"""How many stages there may be, and on which devices and in which lanes they would run."""

from dataclasses import dataclass

import torch

from dlnb.core.errors import BadValue, suggest
from dlnb.core.units import plural
from dlnb.pipeline.common import devices
from dlnb.pipeline.plans.options import Layout
from dlnb.pipeline.plans.topology import Fleet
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
    def among(cls, fleet: Fleet, stages: int, side_by_side: bool) -> "Arrangement":
        """Neighbouring ranks have the best links. They go to a pipeline's stages, or to a stage's replicas."""
        lanes = min(stages, len(fleet.seats))
        count = len(fleet.seats) // lanes
        pipelines = tuple(
            tuple(lane * count + replica if side_by_side else replica * lanes + lane for lane in range(lanes))
            for replica in range(count)
        )
        slots = tuple(pipelines[0][stage % lanes] for stage in range(stages))
        own = [torch.device(seat.device if fleet.local else "cpu") for seat in fleet.seats]
        threads = threads_each(own[: lanes * count] if fleet.local else [])
        return cls(slots, tuple(own[slot] for slot in slots), lanes, threads, pipelines)


def given_devices(layout: Layout) -> tuple[torch.device, ...]:
    return layout.devices or devices.available()


def wanted_stages(layout: Layout) -> int:
    """The most that the call asks for, or that its devices invite."""
    count = len(layout.fleet.seats if layout.fleet else given_devices(layout))
    if layout.fleet and count == 1:
        return 1
    if layout.starts:
        return len(layout.starts) + 1
    return layout.stages or (2 * max(2, count) if layout.schedule == "interleaved" else count)


def processes(layout: Layout, count: int, on_cpu: bool) -> int:
    """How many to start for `count` devices. Some share a device if there are more stages."""
    stages = len(layout.starts) + 1 if layout.starts else layout.stages
    if stages is None:
        return max(count, 1 + on_cpu)
    interleaved = layout.schedule == "interleaved" or (not layout.schedule and stages > count > 1)
    return max(count, Arrangement.of((devices.CPU,) * count, stages, interleaved).lanes)


def options(blocks: Blocks, layout: Layout) -> list[Arrangement]:
    """The one with the most devices comes first."""
    given, most = given_devices(layout), min(wanted_stages(layout), len(blocks))
    counts = [most]
    if layout.fleet:
        if not layout.stages and layout.schedule != "interleaved":
            counts += [count for count in range(most - 1, 0, -1) if len(layout.fleet.seats) % count == 0]
        ways = (Arrangement.among(layout.fleet, count, way) for count in counts for way in (False, True))
        return list(dict.fromkeys(ways))
    if not layout.stages and layout.schedule != "interleaved":
        if layout.devices is None and len(given) > 1:
            counts += [2**power for power in range(most.bit_length()) if 2**power < most]
        elif given == (devices.CPU,) and len(blocks) > 1 and torch.get_num_threads() > 1:
            counts.append(2)
    found = [Arrangement.of(given, count, layout.schedule == "interleaved") for count in counts]
    if not layout.schedule and most > len(given) > 1:
        found.append(Arrangement.of(given, most, True))
    return found


def balance(blocks: Blocks, layout: Layout) -> tuple[int, ...] | None:
    """The given balance as numbers of blocks. Refuses stages that these blocks can't make."""
    layers = plural(len(blocks), "layer")
    if blocks.why_unsplit:
        if (layout.stages or 1) > 1 or layout.starts:
            raise BadValue(f"This model can't be cut into stages: {blocks.why_unsplit}. Use `stages=1`.")
        return None
    if layout.starts:
        return _by_names(blocks, layout.starts)
    if layout.balance and sum(layout.balance) != len(blocks):
        listed = f": {_listed(blocks)}" if blocks.traced else ""
        raise BadValue(
            f"`balance` adds up to {sum(layout.balance)}, and the model has {layers}{listed}. Give the number of "
            "layers in each stage, or the names of those that begin stages, or leave it out to balance by time."
        )
    if (layout.stages or 1) > len(blocks):
        raise BadValue(f"`stages` is {layout.stages}, and the model has only {layers}. Use fewer.")
    return layout.balance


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
