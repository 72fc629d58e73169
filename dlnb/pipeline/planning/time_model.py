"""Predicts a plan's step time, from its blocks' costs and the schedule that the engine will follow."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np

from dlnb.core.events import Span, idle_share
from dlnb.machine.cores import usable_cores
from dlnb.pipeline.planning.costs import Costs
from dlnb.pipeline.planning.memory_model import Weights
from dlnb.pipeline.plans import schedule
from dlnb.pipeline.plans.plan import Plan, ranges, recomputes
from dlnb.pipeline.plans.schedule import Schedule, Task
from dlnb.pipeline.plans.topology import Link, Topology

_STEP = 2e-4  # Seconds of the engine's overhead for each step.
_TASK = 6e-5  # Seconds of the engine's overhead for each task.
_HALVING = 1.08  # A backward pass in two halves takes this much longer.
_BANDWIDTH = 1e10  # Bytes a second between two devices.
_ROUND_TRIP = 3e-3  # Seconds for a step's commands to reach the ranks, and for their reports to come back.
_MESSAGE = 3e-4  # Seconds for a rank to pack or unpack the values that pass between two stages.


def simulate(tasks: Schedule, stages: int, seconds: Callable[[Task], tuple[float, float]]) -> list[Span]:
    """When each task runs. `seconds(task)` is the task's work before it needs its input, and its work after that."""
    ends: dict[Task, float] = {}
    clocks, turns, spans = [0.0] * len(tasks), [0] * len(tasks), []
    while len(ends) < sum(map(len, tasks)):
        before = len(ends)
        for lane, queue in enumerate(tasks):
            while turns[lane] < len(queue):
                action, stage, chunk = task = queue[turns[lane]]
                source = stage + {"forward": -1, "backward": 1, "weights": stages}[action]
                ready = ends.get(Task(action, source, chunk)) if 0 <= source < stages else 0.0
                if ready is None:
                    break
                early, late = seconds(task)
                if early:
                    spans.append(Span(stage, "recompute", chunk, clocks[lane], clocks[lane] + early))
                start = max(clocks[lane] + early, ready)
                ends[task] = clocks[lane] = start + late
                spans.append(Span(stage, action, chunk, start, start + late))
                turns[lane] += 1
        assert len(ends) > before, "The schedule deadlocks."
    return spans


def slowness_and_links(
    topology: Topology, pipelines: Sequence[Sequence[int]], stages: int
) -> tuple[list[float], list[Link]]:
    """Each stage's slowness and the link after each stage but the last: the worst among the replicas."""
    ranks = [[pipeline[stage % len(pipeline)] for pipeline in pipelines] for stage in range(stages)]
    links = [[topology.link_among(*pair) for pair in zip(*neighbours, strict=True)] for neighbours in pairwise(ranks)]
    slowness = [max(topology.ranks[rank].slowness for rank in each) for each in ranks]
    return slowness, [min(each, key=lambda link: link.bandwidth) for each in links]


def _update_seconds(plan: Plan, weights: Weights, topology: Topology, slowness: list[float]) -> float:
    """The seconds that the slowest rank takes to all-reduce its gradients and update its weights."""
    held = [dict[int, int]() for _ in range(plan.lanes)]
    for stage, part in enumerate(ranges(plan.balance)):
        held[stage % plan.lanes] |= {k: size for k, size in weights.in_blocks(part).items() if k in weights.trained}
    total, found = sum({key: size for each in held for key, size in each.items()}.values()), []
    for lane, own in enumerate(held):
        sizes = Counter[tuple[int, ...]]()
        for key, size in own.items():
            sizes[tuple(rank for n, rank in enumerate(plan.ranks) if key in held[n % plan.lanes])] += size
        seconds = sum(
            topology.link_among(*ranks).seconds(2 * size * (1 - 1 / len(ranks))) for ranks, size in sizes.items()
        )
        found.append(seconds + weights.update.seconds * slowness[lane] * sum(own.values()) / (total or 1))
    return max(found)


def time(
    plan: Plan, costs: Costs, weights: Weights, whole: bool, topology: Topology | None = None
) -> tuple[float, float, tuple[Span, ...]]:
    """A step's seconds, its idle share and its timeline. `plan.chunks` are one replica's.

    With `whole`, the loss needs all chunks' outputs.
    """
    parts, last = ranges(plan.balance), plan.stages - 1
    forward = [float(costs.forward[part].sum()) for part in parts]
    backward = [float(costs.backward[part].sum()) for part in parts]
    backward[last] += costs.forward[-1] + costs.backward[-1]
    last_segment = [float(costs.forward[parts[n]][-sum(sizes[-1:]) :].sum()) for n, sizes in enumerate(plan.segments)]
    recomputed = [float(costs.forward[parts[n]][: sum(sizes)].sum()) for n, sizes in enumerate(plan.segments)]
    hops = [_TASK + (len(set(plan.devices)) > 1) * costs.inputs[part.start] / _BANDWIDTH for part in parts]
    hops_back, update = hops, weights.update.seconds
    if topology:
        pipelines = [plan.ranks[first:][: plan.lanes] for first in range(0, len(plan.ranks), plan.lanes)]
        slowness, links = slowness_and_links(topology, pipelines, plan.stages)
        forward, backward, last_segment = np.multiply([forward, backward, last_segment], slowness).tolist()
        cuts = [_MESSAGE + link.seconds(costs.inputs[part.start]) for link, part in zip(links, parts[1:], strict=True)]
        hops, hops_back = [_TASK, *cuts], [*cuts, _TASK]
        update = _ROUND_TRIP + _update_seconds(plan, weights, topology, slowness)

    def seconds(task: Task) -> tuple[float, float]:
        stage = task.stage
        if task.action == "forward":
            return 0.0, hops[stage] + forward[stage]
        hop = _TASK if topology and task.action == "weights" else hops_back[stage]
        own = backward[stage]
        if plan.schedule == "zero-bubble":
            towards_inputs = _HALVING / 2 if stage else 0.0
            own *= towards_inputs if task.action == "backward" else towards_inputs or 1.0
        if task.action == "weights" or not recomputes(plan.recompute, task.chunk, plan.chunks):
            return 0.0, hop + own
        if not topology:
            return 0.0, hop + own + recomputed[stage]
        # A rank recomputes while it waits. The last one runs its last segment once, unless the loss needs all outputs.
        again = 0.0 if stage == last and not (whole and plan.schedule == "gpipe") else last_segment[stage]
        return again, hop + own + forward[stage] - last_segment[stage]

    tasks = schedule.build(plan.schedule, plan.stages, plan.chunks, plan.lanes)
    spans = simulate(tasks, plan.stages, seconds)
    if whole and plan.chunks > 1 and plan.schedule != "gpipe":
        extra = simulate(schedule.forward_only(tasks), plan.stages, seconds)
        shift = max(span.end for span in extra)
        spans = extra + [span._replace(start=span.start + shift, end=span.end + shift) for span in spans]
    length = max(span.end for span in spans)
    stretch = max(1.0, _contention_bound(plan, costs, spans) / length) if not topology or topology.local else 1.0
    timeline = tuple(span._replace(start=stretch * span.start, end=stretch * span.end) for span in spans)
    return _STEP + stretch * length + update, idle_share(timeline, plan.lanes), timeline


def _contention_bound(plan: Plan, costs: Costs, spans: list[Span]) -> float:
    """The least time that the work can take if stages share a GPU, the cores, or Python's GIL."""
    busy = Counter[str]()
    for span in spans:
        busy[plan.devices[span.stage]] += span.end - span.start  # type: ignore[assignment]
    on_cpu = sum(seconds for device, seconds in busy.items() if device.startswith("cpu"))
    cores_each = costs.cpu.sum() / max(1e-9, (costs.forward + costs.backward).sum())
    on_gpus = [seconds for device, seconds in busy.items() if not device.startswith("cpu")]
    on_cores = plan.replicas * on_cpu * cores_each / usable_cores() if plan.lanes * plan.replicas > 1 else 0.0
    launching = plan.chunks * costs.cpu.sum() if on_gpus and not (on_cpu or plan.ranks) else 0.0
    return float(max([on_cores, launching, *on_gpus]))
