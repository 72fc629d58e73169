"""Whether a save costs more as a run gets longer."""

import tempfile
import time

import psutil
import torch
from torch import nn

import dlnb
from benchmarks.timing import print_table, ratios, spread


def _cost(steps: int) -> tuple[float, float]:
    """The CPU time of a run that validates at each step and saves at every tenth, and the bytes that it writes."""
    process, batches = psutil.Process(), [(torch.randn(8, 4), torch.randn(8, 1))]
    with tempfile.TemporaryDirectory() as folder:
        options = {"steps": steps, "val": batches, "val_every": 1, "save": folder, "save_every": 10}
        seconds, written = time.process_time(), process.io_counters().write_chars
        dlnb.fit(nn.Linear(4, 1), batches, loss="mse", stages=1, devices="cpu", progress=False, **options)
        return time.process_time() - seconds, process.io_counters().write_chars - written


def saving() -> None:
    _cost(20)
    rounds = [ratios(_cost(5000), _cost(500)) for _ in range(3)]
    growth = [spread(column, "{:.1f}x") for column in zip(*rounds, strict=True)]
    print_table(["Steps", "CPU time", "Bytes written"], [["10x", *growth]])
