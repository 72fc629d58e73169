"""Peak resident memory on the CPU. Each contender runs in a new process, whose allocator returns what is freed."""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from typing import Any

import psutil
import torch
import torch.nn.functional as F
import torchgpipe
from torch import nn

import dlnb
from benchmarks.timing import print_table

_BUDGET = 300_000_000


def _transformer(layers: int) -> nn.Sequential:
    blocks = [nn.TransformerEncoderLayer(128, 4, 512, batch_first=True) for _ in range(layers)]
    return nn.Sequential(nn.Embedding(1000, 128), *blocks, nn.Linear(128, 1), nn.Flatten())


def _train(contender: str, model: nn.Sequential, data: Any, layout: dict[str, Any]) -> str:
    if contender == "dlnb":
        return str(dlnb.fit(model, data, loss="cross_entropy", devices="cpu", progress=False, **layout).plan)
    if contender == "torchgpipe":
        model = torchgpipe.GPipe(model, devices=["cpu", "cpu"], **layout)
    optimizer, pieces = torch.optim.AdamW(model.parameters()), layout.get("accumulate", 1)
    for inputs, target in data:
        optimizer.zero_grad()
        for x, y in zip(inputs.chunk(pieces), target.chunk(pieces), strict=True):
            (F.cross_entropy(model(x), y) / pieces).backward()
        optimizer.step()
    return ""


def _child(contender: str, layers: int, rows: int, layout: dict[str, Any]) -> None:
    """Prints the peak over a step above the level before it, and the peak of all above the level without a model."""
    batch = torch.randint(1000, (rows, 128)), torch.randint(128, (rows,))
    warm_up = {"balance": [2, 2], "chunks": 2} if contender in ("dlnb", "torchgpipe") else {}
    _train(contender, _transformer(1), [(batch[0][:4], batch[1][:4])], warm_up)  # Pages in torch's code.
    process, done, samples, marks = psutil.Process(), threading.Event(), [], []
    samples.append(process.memory_info().rss)

    def sample() -> None:
        while not done.wait(0.0005):
            samples.append(process.memory_info().rss)

    def data() -> Iterator[Any]:
        yield batch
        marks.append(len(samples))
        samples.append(process.memory_info().rss)
        yield batch

    threading.Thread(target=sample, daemon=True).start()
    try:
        plan = _train(contender, _transformer(layers), data(), layout)
    except dlnb.Error:
        print(json.dumps({"total": float("inf")}))
        return
    done.set()
    print(
        json.dumps(
            {"step": max(samples[marks[0] :]) - samples[marks[0]], "total": max(samples) - samples[0], "plan": plan}
        )
    )


def _measure(*arguments: Any) -> dict[str, Any]:
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}
    command = [sys.executable, "-m", "benchmarks.memory", json.dumps(arguments)]
    return json.loads(subprocess.check_output(command, env=environment))


def memory() -> None:
    two = {"balance": [5, 6], "chunks": 16}
    contenders = {
        "plain loop": ("plain", {}),
        "gradient accumulation": ("plain", {"accumulate": 16}),
        "torchgpipe, `always`": ("torchgpipe", two | {"checkpoint": "always"}),
        "dlnb, two stages, `always`": ("dlnb", two | {"recompute": "always", "schedule": "1f1b"}),
        "dlnb, one stage, `always`": ("dlnb", {"stages": 1, "chunks": 16, "recompute": "always"}),
    }
    peaks = {name: _measure(kind, 8, 192, layout)["step"] for name, (kind, layout) in contenders.items()}
    peers = peaks["plain loop"], peaks["torchgpipe, `always`"]
    rows = [[name, f"{peak / 1e6:.0f} MB", *(f"{peak / peer:.3f}" for peer in peers)] for name, peak in peaks.items()]
    print_table(["Contender", "A step's peak", "Share of the plain loop's", "Share of torchgpipe's"], rows)


def largest() -> None:
    """Halves the range of depths until it knows the deepest model that trains within the budget without offloading."""
    rows = []
    for name, kind, layout, high in [
        ("plain loop", "plain", {}, 16),
        ("dlnb", "dlnb", {"memory": _BUDGET, "offload": False}, 128),
    ]:
        low, found = 0, {"total": 0, "plan": ""}
        while high - low > max(1, low // 8):
            middle = (low + high) // 2
            result = _measure(kind, middle, 16, layout)
            low, high, found = (middle, high, result) if result["total"] <= _BUDGET else (low, middle, found)
        weights = sum(map(torch.numel, _transformer(low).parameters()))
        rows.append(
            [name, low, f"{weights / 1e6:.1f}M", f"{found['total'] / 1e6:.0f} MB", found["plan"].replace(" ·", ",")]
        )
    print_table([f"Within {_BUDGET / 1e6:.0f} MB", "Layers", "Parameters", "Peak", "Plan"], rows)


if __name__ == "__main__":
    _child(*json.loads(sys.argv[1]))
