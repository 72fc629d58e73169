"""Seconds for a step, ours beside the peers'."""

import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import torchgpipe

import dlnb
from benchmarks import torch_1f1b
from benchmarks.models import Workload, workloads
from benchmarks.timing import Stopwatch, in_turn, print_table, ratios, spread

DEVICES = ["cuda:0", "cuda:1"] if torch.cuda.device_count() > 1 else ["cpu", "cpu"]
STEPS = 4 if DEVICES[0] == "cpu" else 100


def by_hand(work: Workload, accumulate: int = 1, gpipe: dict[str, Any] | None = None, steps: int = STEPS) -> float:
    """The plain loop; with `accumulate` pieces of each batch; or around torchgpipe."""
    model, last = work.make().to(DEVICES[0]), DEVICES[1 if gpipe else 0]
    if gpipe:
        model = torchgpipe.GPipe(model, work.balance, devices=DEVICES, **gpipe)
    optimizer, data = torch.optim.AdamW(model.parameters()), Stopwatch(work.batch, steps)
    for inputs, target in data:
        optimizer.zero_grad()
        for x, y in zip(inputs.chunk(accumulate), target.chunk(accumulate), strict=True):
            loss = F.cross_entropy(model(x.to(DEVICES[0])), y.to(last)) / accumulate
            loss.backward()
        optimizer.step()
        loss.item()
    return data.seconds_per_step


def ours(work: Workload, model: torch.nn.Module, steps: int = STEPS, **layout: Any) -> float:
    """With one `model` for all rounds, its plan is made once."""
    data = Stopwatch(work.batch, steps)
    dlnb.fit(model, data, loss="cross_entropy", progress=False, **layout)
    return data.seconds_per_step


def _best(settings: dict[str, Callable[[], float]]) -> tuple[str, Callable[[], float]]:
    """Chosen in rounds of their own, so that the reported ones don't favour a lucky setting."""
    times = in_turn(settings, rounds=5) if len(settings) > 1 else dict.fromkeys(settings, (0.0,))
    name = min(times, key=lambda name: statistics.median(times[name]))
    return name, settings[name]


def speed() -> None:
    rows, gains = [], dict[str, list[float]]()
    with torch_1f1b.processes(DEVICES) as in_processes:
        for name, work in workloads().items():
            two = partial(ours, work, work.make(), balance=work.balance, devices=DEVICES, recompute="never")
            pieces = (2, 4, 8)
            settings = {
                "plain loop": {"": partial(by_hand, work)},
                "gradient accumulation": {f"{n} chunks": partial(by_hand, work, n) for n in pieces},
                "torchgpipe": {
                    f"{n} chunks": partial(by_hand, work, gpipe={"chunks": n, "checkpoint": "never"}) for n in pieces
                },
                "torch's 1F1B": {f"{n} chunks": partial(in_processes, name, n, STEPS) for n in pieces},
                "dlnb, two stages": {
                    f"{n} chunks, {schedule}": partial(two, chunks=n, schedule=schedule)
                    for n in pieces
                    for schedule in ("1f1b", "zero-bubble")
                },
                "dlnb, auto": {"": partial(ours, work, work.make())},
            }
            chosen = {contender: _best(options) for contender, options in settings.items()}
            times = in_turn({contender: run for contender, (_, run) in chosen.items()}, rounds=9)
            plan = dlnb.plan(settings["dlnb, auto"][""].args[1], [work.batch], loss="cross_entropy")
            for contender, (setting, _) in chosen.items():
                setting = str(plan).replace(" ·", ",") if contender == "dlnb, auto" else setting
                step = f"{1000 * statistics.median(times[contender]):.0f} ms"
                rows.append([name, contender, setting, step, spread(ratios(times["plain loop"], times[contender]))])
            for label, peer, own in [
                ("Two stages against torchgpipe", "torchgpipe", "dlnb, two stages"),
                ("Two stages against torch's 1F1B", "torch's 1F1B", "dlnb, two stages"),
                ("auto against the plain loop", "plain loop", "dlnb, auto"),
            ]:
                gains.setdefault(label, []).append(statistics.median(ratios(times[peer], times[own])))
    summary = [
        [label, *(f"{x:.2f}x" for x in (*each, statistics.geometric_mean(each)))] for label, each in gains.items()
    ]
    print_table(["", *workloads(), "Geometric mean"], summary)
    print_table(["Model", "Contender", "Best setting", "Step", "Against the plain loop"], rows)


def same_split() -> None:
    def rows() -> Iterator[list[object]]:
        for name, work in workloads().items():
            cells = []
            for mode in ("never", "except_last"):
                layout = {"balance": work.balance, "devices": DEVICES, "chunks": 4, "recompute": mode}
                peer = partial(by_hand, work, gpipe={"chunks": 4, "checkpoint": mode})
                times = in_turn({"peer": peer, "dlnb": partial(ours, work, work.make(), **layout)}, rounds=7)
                cells.append(spread(ratios(*times.values())))
            yield [name, *cells]

    print_table(["Against torchgpipe, both in 4 chunks", "No recomputation", "`except_last`"], rows())
