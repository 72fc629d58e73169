"""The planner's choice and forecast for offloading from one GPU. Nothing is measured: the costs are assumptions."""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from benchmarks.timing import print_table
from dlnb.core.units import format_duration, format_size
from dlnb.pipeline.loss.objective import Objective
from dlnb.pipeline.optim.optimizer_cost import OptimizerCost
from dlnb.pipeline.planning.device_maps import DeviceMap
from dlnb.pipeline.planning.layer_behaviour import LayerBehaviour
from dlnb.pipeline.planning.memory_model import Weights
from dlnb.pipeline.planning.offload_model import Offloadable
from dlnb.pipeline.planning.offload_search import OffloadSearch
from dlnb.pipeline.planning.planning_cache import TrialResults
from dlnb.pipeline.plans.options import PlanOptions

_ROWS, _TOKENS, _WORDS = 16, 1024, 32000
_GPU = torch.device("cuda", 0)


class Machine(NamedTuple):
    memory: float  # Bytes.
    pace: float  # FLOP/s in half precision.
    ram: float  # Bytes for offloaded tensors.
    disk: float  # Bytes a second.


class Shape(NamedTuple):
    layers: int
    width: int
    inner: int
    keys: int  # The width of the keys and the values.


_MACHINES = {"T4": Machine(15e9, 20e12, 8e9, 0.2e9), "4090": Machine(23e9, 100e12, 45e9, 3e9)}
_SHAPES = {"1.1B": Shape(22, 2048, 5632, 256), "3B": Shape(26, 3200, 8640, 3200), "7B": Shape(32, 4096, 11008, 4096)}


def _forecast(machine: Machine, shape: Shape) -> list[object]:
    layers, width, inner, keys = shape
    counts = [[_WORDS * width], *[[width**2] * 2 + [width * keys] * 2 + [width * inner] * 3] * layers, [_WORDS * width]]
    sizes = [{10 * block + place: 4 * count for place, count in enumerate(each)} for block, each in enumerate(counts)]

    def costs(tokens: int) -> np.ndarray:
        """In the order of Costs' fields. Autocast keeps a half-precision copy of a block's weights."""
        hidden = tokens * width
        seconds = [2 * tokens * sum(each) / machine.pace * (block > 0) for block, each in enumerate(counts)]
        saved = [0, *[48 * hidden + 2 * sum(counts[1])] * layers, 4 * hidden]
        blocks = [
            (s, 2 * s, 0, 4 * hidden, kept, 0, 0, 2 * tokens * inner, 0, 0)
            for s, kept in zip(seconds, saved, strict=True)
        ]
        return np.array([*blocks, (0, 0, 0, 0, 0, 0, 0, 192e6, 0, 4 * tokens * _WORDS)]).T

    options = PlanOptions(None, None, (), None, None, None, (_GPU,), int(machine.memory), torch.float16, False)
    device_map = DeviceMap.of((_GPU,), 1, False)
    findings = TrialResults(LayerBehaviour(), Objective(nn.CrossEntropyLoss(), splits=True))
    findings.profile.points = {device_map.threads: {rows: costs(rows * _TOKENS) for rows in (1, 2, 4)}}
    weights = Weights(sizes, frozenset(key for each in sizes for key in each), OptimizerCost(state=2, seconds=0))
    able = Offloadable([frozenset(each) for each in sizes], 2**24, True, False, sizes)
    tiers: Any = SimpleNamespace(host_room=machine.ram, disk=SimpleNamespace(speed=machine.disk))
    free = {_GPU: int(machine.memory)}
    plan = (
        OffloadSearch(findings, weights, options, [device_map], None, _ROWS, free, print, tiers=tiers, offloadable=able)
        .best()
        .plan
    )
    assert plan.offload and plan.forecast
    seconds, places = plan.forecast.seconds, map(format_size, (plan.offload.in_ram, plan.offload.on_disk))
    return [
        *places,
        format_duration(seconds),
        f"{_ROWS * _TOKENS / seconds:,.0f}",
        f"{plan.offload.waiting / seconds:.0%}",
    ]


def simulated_offload() -> None:
    def rows() -> Iterator[list[object]]:
        for card, machine in _MACHINES.items():
            yield from ([card, name, *_forecast(machine, shape)] for name, shape in _SHAPES.items())

    print_table(["GPU", "Weights", "In RAM", "On disk", "A step", "Tokens/s", "Waiting"], rows())
