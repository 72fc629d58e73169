"""What dlnb adds to the plain loop: before the first step, in every step, and between two stages."""

import statistics
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import dlnb
from benchmarks.models import Workload, workloads
from benchmarks.planning import Sleeper
from benchmarks.speed import by_hand, ours
from benchmarks.timing import Stopwatch, in_turn, print_table, ratios, spread


class _Residual(nn.Module):
    """A model that is no Sequential."""

    def __init__(self, layers: list[nn.Module]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = x + layer(x)
        return x


def _tiny() -> list[nn.Module]:
    return [nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 16), nn.GELU()) for _ in range(100)]


def start_up() -> None:
    def first_step(work: Workload, **options: Any) -> float:
        model, start = work.make(), time.perf_counter()
        dlnb.fit(model, [work.batch], loss="cross_entropy", progress=False, **options)
        return time.perf_counter() - start

    def rows() -> Iterator[list[object]]:
        for name, work in workloads().items():
            layouts = {"none": {}, "stages": {"stages": 2}, "memory": {"memory": "100MB"}}
            contenders = {key: partial(first_step, work, **options) for key, options in layouts.items()}
            times = in_turn({"plain": partial(by_hand, work), **contenders}, rounds=5)
            plain, *others = map(statistics.median, times.values())
            yield [name, f"{plain:.2f} s", *(f"{seconds:.2f} s, {seconds / plain:.1f} steps" for seconds in others)]

    print_table(["To the end of step 1", "A plain step", "No flags", "`stages=2`", '`memory="100MB"`'], rows())


def tiny_layers() -> None:
    batch, rows = (torch.randn(8, 16), torch.randint(16, (8,))), []
    models: dict[str, Any] = {
        "Sequential": lambda: nn.Sequential(*(part for layer in _tiny() for part in layer.children())),
        "its own forward": lambda: _Residual(_tiny()),
    }
    for name, make in models.items():
        work = Workload(make, batch, [])
        times = in_turn({"plain": partial(by_hand, work, steps=40), "dlnb": partial(ours, work, make(), steps=40)}, 15)
        rows.append([name, f"{1000 * statistics.median(times['plain']):.1f} ms", spread(ratios(*times.values()))])
    print_table(["300 tiny layers", "A plain step", "dlnb against the plain loop"], rows)


def overlap() -> None:
    def step(stages: int) -> float:
        model = _Residual([Sleeper(not number) for number in range(4)])
        data = Stopwatch((torch.randn(8, 4), torch.randn(8, 4)), steps=2, warm_up=1)
        dlnb.fit(model, data, loss="mse", devices="cpu", progress=False, stages=stages, chunks=8)
        return data.seconds_per_step

    times = in_turn({stages: partial(step, stages) for stages in (1, 2)}, rounds=3)
    print_table(["Layers that sleep, 8 chunks", "Against one stage"], [["Two stages", spread(ratios(*times.values()))]])
