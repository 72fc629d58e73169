"""The distributed engine on this machine's processes."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import psutil
import torch
from torch import nn

import dlnb
from benchmarks import torch_1f1b
from benchmarks.models import workloads
from benchmarks.speed import DEVICES, STEPS
from benchmarks.timing import Stopwatch, in_turn, print_table, ratios, spread

_LINE: dict[str, Any] = {"loss": "cross_entropy", "engine": "distributed", "progress": False}


def scripted() -> None:
    def ours(model: nn.Module) -> float:
        model.load_state_dict(work.make().state_dict())  # As the script does. A trained one has slow, tiny numbers.
        data = Stopwatch(work.batch, 4 * STEPS)
        layout = {"balance": work.balance, "devices": DEVICES, "chunks": 4, "schedule": "1f1b", "recompute": "never"}
        dlnb.fit(model, data, **layout, **_LINE)
        return data.seconds_per_step

    rows = []
    with torch_1f1b.processes(DEVICES) as script:
        for name, work in workloads().items():
            times = in_turn({"script": partial(script, name, 4, 4 * STEPS), "dlnb": partial(ours, work.make())}, 7)
            steps = [f"{1000 * statistics.median(each):.0f} ms" for each in times.values()]
            rows.append([name, *steps, spread(ratios(*times.values()))])
    print_table(["Model", "Script", "dlnb", "dlnb's speed"], rows)


def _in_a_new_process(*words: object, **env: str) -> list[float]:
    command = [sys.executable, "-m", "benchmarks.processes", *map(str, words)]
    return list(map(float, subprocess.check_output(command, env=os.environ | env).split()))


def _first_step(name: str) -> None:
    work = workloads()[name]
    model, start = work.make(), time.perf_counter()
    dlnb.fit(model, [work.batch], stages=2, callbacks=[lambda *_: print(time.perf_counter() - start)], **_LINE)


def first_step() -> None:
    times = in_turn({name: lambda name=name: _in_a_new_process("first", name)[0] for name in workloads()}, 3)  # type: ignore[misc]
    print_table(
        ["Model", "From the call to the first step's end"], [[n, spread(t, "{:.1f} s")] for n, t in times.items()]
    )


def _peak(process: psutil.Process) -> int:
    with open(f"/proc/{process.pid}/status") as status:  # noqa: PTH123
        return next(1024 * int(line.split()[1]) for line in status if line.startswith("VmHWM"))


def _memory(stages: str, width: str) -> None:
    """Prints the largest rank's peak, and the notebook's above its level with the model."""
    size = int(width)
    model = nn.Sequential(*(nn.Linear(size, size) for _ in range(24)))
    data, notebook = [(torch.randn(32, size), torch.randint(size, (32,)))] * 3, psutil.Process()

    def look(run: Any, logs: dict[str, float]) -> None:
        if logs["step"] == len(data):
            print(max(map(_peak, notebook.children(recursive=True))), _peak(notebook) - before)

    before = notebook.memory_info().rss
    dlnb.fit(model, data, stages=int(stages), devices="cpu", chunks=4, callbacks=[look], **_LINE)
    print(_peak(notebook) - before)


def rank_memory() -> None:
    def rows() -> Iterator[list[object]]:
        measure = partial(_in_a_new_process, "memory", MALLOC_MMAP_THRESHOLD_="65536")
        empty, alone = measure(1, 8), 0.0
        for stages in (1, 2, 4, 8):
            rank, training, ending = measure(stages, 2048)
            alone = alone or rank - empty[0]
            sizes = [
                f"{size / 1e6:,.0f} MB" for size in (rank, rank - empty[0], training - empty[1], ending - empty[2])
            ]
            yield [stages, *sizes[:2], f"{(rank - empty[0]) / alone:.2f}", *sizes[2:]]

    header = [
        "Stages",
        "Largest rank",
        "Above the baseline",
        "Relative to one stage",
        "Notebook, training",
        "Notebook, at the end",
    ]
    print_table(header, rows())


if __name__ == "__main__":
    {"first": _first_step, "memory": _memory}[sys.argv[1]](*sys.argv[2:])  # type: ignore[operator]
