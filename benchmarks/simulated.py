"""The planner's choice and forecast for a 7B model on many GPUs. Nothing is measured: the costs are assumptions."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import nn

from benchmarks.timing import print_table
from dlnb.pipeline.loss.objective import Objective
from dlnb.pipeline.optim.optimizer_cost import OptimizerCost
from dlnb.pipeline.planning import device_maps
from dlnb.pipeline.planning.layer_behaviour import LayerBehaviour
from dlnb.pipeline.planning.memory_model import Weights
from dlnb.pipeline.planning.planning_cache import TrialResults
from dlnb.pipeline.planning.search import Search
from dlnb.pipeline.plans.options import PlanOptions
from dlnb.pipeline.plans.plan import Plan
from dlnb.pipeline.plans.topology import Link, RankInfo, Topology
from dlnb.pipeline.split.blocks import children

_LAYERS, _WIDTH, _INNER, _WORDS, _TOKENS, _ROWS = 32, 4096, 11008, 32000, 2048, 512
_PACE, _ROOM, _MEMORY_SPEED = 156e12, 76 * 10**9, 1.5e12  # FLOP/s, bytes and bytes/s of one GPU.
_INSIDE = Link(10e-6, 200e9)
_COUNTS = [_WORDS * _WIDTH, *[4 * _WIDTH**2 + 3 * _WIDTH * _INNER] * _LAYERS, _WORDS * _WIDTH]


def _costs(rows: int) -> np.ndarray:
    """In the order of Costs' fields."""
    tokens = rows * _TOKENS
    hidden, logits = tokens * _WIDTH, tokens * _WORDS

    def block(flops: float, inputs: float, saved: float, largest: float) -> tuple[float, ...]:
        return flops / _PACE, 2 * flops / _PACE, 0, inputs, saved, 0, 0, largest, 0, 0

    # Autocast leaves the residual stream in float32, and each chunk's graph keeps a bf16 copy of the weights.
    flops = 2 * tokens * _COUNTS[1] + 2 * hidden * _TOKENS
    layer = block(flops, 4 * hidden, 48 * hidden + 2 * _COUNTS[1], 2 * tokens * _INNER)
    head = block(2 * logits * _WIDTH, 4 * hidden, 2 * hidden + 2 * _COUNTS[-1], 2 * logits)
    first, loss = block(0, 8 * tokens, 0, 4 * hidden), block(0, 2 * logits, 4 * logits, 4 * logits)
    return np.array([first, *[layer] * _LAYERS, head, loss]).T


def _plan(gpus: int, between: Link) -> Plan:
    ranks = tuple(RankInfo("", f"cuda:{rank % 8}", str(rank), _ROOM) for rank in range(gpus))
    topology = Topology(ranks, tuple(_INSIDE if rank % 8 else between for rank in range(1, gpus)), local=False)
    plan_options = PlanOptions(None, None, (), None, None, None, None, None, torch.bfloat16, False, topology=topology)
    options = device_maps.options(children(nn.Sequential(*(nn.Identity() for _ in _COUNTS))), plan_options)
    findings = TrialResults(LayerBehaviour(), Objective(nn.CrossEntropyLoss(), splits=True))
    findings.profile.points = {each.threads: {rows: _costs(rows) for rows in (1, 2, 4)} for each in options}
    update = OptimizerCost(state=2, seconds=28 * sum(_COUNTS) / _MEMORY_SPEED)
    weights = Weights([{n: 4 * count} for n, count in enumerate(_COUNTS)], frozenset(range(len(_COUNTS))), update)
    return (
        Search(findings, weights, plan_options, options, None, _ROWS, {torch.device("cpu"): 1 << 50}, print).best().plan
    )


def simulated() -> None:
    def rows() -> Iterator[list[object]]:
        for gpus, gigabits in [(8, 100), *((gpus, speed) for speed in (100, 25) for gpus in (16, 32, 64))]:
            plan = _plan(gpus, Link(50e-6, gigabits * 1e9 / 8))
            assert plan.forecast
            seconds, ideal = plan.forecast.seconds, _costs(_ROWS)[:2].sum() / gpus
            plan_options = str(plan).replace(" ·", ",")
            link = f"{gigabits} Gbit/s" if gpus > 8 else ""
            yield [
                gpus,
                link,
                plan_options,
                f"{seconds:.1f} s",
                f"{_ROWS * _TOKENS / seconds:,.0f}",
                f"{ideal / seconds:.0%}",
            ]

    print_table(["GPUs", "Between machines", "Plan", "Step", "Tokens/s", "Of perfect scaling"], rows())
