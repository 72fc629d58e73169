"""Builds, checks, trains, saves, resumes and loads 1.2 GB of state in 150 MB. Prints Linux's record of the peak."""

import sys
from pathlib import Path

import torch
from torch import nn

import dlnb


def status(key):
    return next(1024 * int(row.split()[1]) for row in Path("/proc/self/status").read_text().splitlines() if key in row)


def train(layers, width, memory, folder):
    data = [(torch.randn(64, width), torch.randint(width, (64,)))]
    options = {"loss": "cross_entropy", "lr": 1e-4, "clip": 1, "val": data, "best": "min:val_loss", "check": True}
    for steps in (2, 3):
        with dlnb.on_disk(folder):
            model = nn.Sequential(*(nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width)) for _ in range(layers)))
        run = dlnb.fit(
            model, data, steps=steps, memory=memory, save=folder, resume=True, devices="cpu", progress=False, **options
        )
    dlnb.load(folder, model)
    return run.losses


if __name__ == "__main__":
    train(6, 256, "3MB", Path(sys.argv[1], "small"))  # So that imports and the libraries' code are not counted.
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    losses = train(18, 2048, "150MB", Path(sys.argv[1], "large"))
    print(status("VmHWM") - before, losses[0], losses[-1])
