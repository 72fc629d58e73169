"""Writes the samples of the current checkpoint format: `python -m tests.samples.make`.

A released sample never changes.
"""

from pathlib import Path

import torch
from torch import nn

from dlnb.pipeline.checkpoints.save_load import VERSION
from tests.support.plain import fit

FOLDER = Path(__file__).parent


def train(steps, **options):
    """Shuffling, dropout, buffers, a frozen weight, a scheduler and best weights, the same on every machine."""
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Dropout(0.25), nn.Linear(4, 2)).double()
    model[0].bias = None  # BatchNorm leaves it a gradient of pure rounding, which Adam would magnify.
    for weight in model.parameters():
        weight.data = torch.arange(1.0, weight.numel() + 1).double().sin().view_as(weight)
    model[4].bias.requires_grad = False
    data = torch.arange(48).double().cos().view(16, 3), torch.arange(16) % 2
    scheduler = lambda optimizer: torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 9])  # noqa: E731
    options |= {"batch_size": 4, "seed": 1, "lr": 0.1, "lr_scheduler": scheduler, "val": data, "stages": 2}
    return model, fit(model, data, steps=steps, best="max:val_loss", chunks=1, **options)


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += self.training
        return x * (1 + self.calls / 100)


class Stateful:
    """Both the data and a callback."""

    def __init__(self):
        self.count = 0

    def __iter__(self):
        self.count += 1
        rows = (torch.arange(84).double() + self.count).cos().view(7, 4, 3)
        return ((x, torch.arange(4) % 2) for x in rows)

    def __call__(self, run, logs):
        self.count += 1
        run.optimizer.param_groups[0]["lr"] = 1 / (10 + self.count)

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def train_long(steps, **options):
    """What version 2 added: files for the history, a layer's counter, and the state of the data and of a callback."""
    model = nn.Sequential(Counter(), nn.Linear(3, 2)).double()
    for weight in model.parameters():
        weight.data = torch.arange(1.0, weight.numel() + 1).double().sin().view_as(weight)
    options |= {"optimizer": "sgd", "callbacks": [Stateful()], "val": list(Stateful()), "val_every": 20, "stages": 1}
    return model, fit(model, Stateful(), steps=steps, seed=1, chunks=1, **options)


if __name__ == "__main__":
    train(6, save=FOLDER / f"checkpoint-v{VERSION}")
    train_long(200, save=FOLDER / f"long-checkpoint-v{VERSION}")
    for lock in FOLDER.glob("*/.lock"):
        lock.unlink()
