"""The oracle, which is the loop that users write by hand, and small models and data to train with it."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dlnb

DEFAULTS = {"loss": "cross_entropy", "devices": "cpu", "progress": False}  # The `engine` fixture adds its own.
both_engines = pytest.mark.usefixtures("engine")


def fit(model, data, **options):
    return dlnb.fit(model, data, **DEFAULTS | options)


LAYOUTS = [
    {"stages": 1, "chunks": 3, "recompute": "never", "schedule": "1f1b"},
    {"stages": 2, "chunks": 1, "recompute": "always", "schedule": "gpipe"},
    {"stages": 2, "chunks": 4, "recompute": "never", "schedule": "gpipe"},
    {"stages": 3, "chunks": 4, "recompute": "except_last", "schedule": "gpipe"},
    {"stages": 2, "chunks": 3, "recompute": "never", "schedule": "1f1b"},
    {"stages": 3, "chunks": 5, "recompute": "always", "schedule": "1f1b"},
    {"stages": 3, "chunks": 3, "recompute": "always", "schedule": "interleaved"},
    {"stages": 3, "chunks": 4, "recompute": "never", "schedule": "zero-bubble"},
]
# A run in processes costs as much as ten in threads, so there a test takes only these, unless marked `all_layouts`.
# `make test-quick` also takes only these.
FEW_LAYOUTS = [LAYOUTS[3], LAYOUTS[4], LAYOUTS[7]]
every_layout = pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: "-".join(map(str, layout.values())))


class Log(list):
    """A list that keeps what a trial adds to it. dlnb would put a plain list back."""


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, value):
        return self.function(value)


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x[:, None].expand(-1, 3, -1))[0][:, -1]


def mlp(*middle, outputs=4, seed=1):
    """Five layers, or with `middle` more, in float64."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        layers = nn.Linear(6, 8), nn.Tanh(), *middle, nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, outputs)
    return nn.Sequential(*layers).double()


def batches(*sizes, seed=2):
    generator = torch.Generator().manual_seed(seed)
    return [
        (torch.randn(rows, 6, generator=generator).double(), torch.randint(4, (rows,), generator=generator))
        for rows in sizes or (11, 11, 11)
    ]


def sgd(model):
    # With momentum and decay, a gradient of the wrong scale, or zero in place of None, shows.
    return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.05, momentum=0.9, weight_decay=0.01)


def plain_loop(model, data, loss, optimizer, epochs=1, clip=None, scheduler=None, lr_every="step"):
    losses = []
    for _ in range(epochs):
        for *inputs, target in data:
            optimizer.zero_grad()
            value = loss(model(*map(torch.clone, inputs)), target)
            value.backward()
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
            losses.append(value.item())
            if scheduler and lr_every == "step":
                scheduler.step()
        if scheduler and lr_every == "epoch":
            scheduler.step()
    return losses


def assert_same(actual, expected, tolerance=1e-9):
    """Every tensor of two models, two optimizers, or two lists of numbers."""
    if isinstance(actual, torch.optim.Optimizer):
        assert_same(*([group["lr"] for group in each.param_groups] for each in (actual, expected)), tolerance)
        actual, expected = actual.state_dict()["state"], expected.state_dict()["state"]
    elif isinstance(actual, nn.Module):
        actual, expected = actual.state_dict(), expected.state_dict()
        assert list(actual) == list(expected)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, check_device=False)


def assert_trains_like_the_plain_loop(model, data, loss=F.cross_entropy, optimizer=sgd, scheduler=None, **options):
    reference = copy.deepcopy(model)
    theirs, ours = optimizer(reference), optimizer(model)
    loop = {name: options[name] for name in ("epochs", "clip", "lr_every") if name in options}
    losses = plain_loop(reference, data, loss, theirs, scheduler=scheduler and scheduler(theirs), **loop)
    run = fit(model, data, loss=loss, optimizer=ours, lr_scheduler=scheduler, **options)
    assert run.status == "finished"
    assert_same(run.losses, losses)
    assert_same(model, reference)
    assert_same(ours, theirs)
    return run


class Tripwire(nn.Module):
    """Passes its input on, and calls `action` once, when training has taken `after` steps."""

    def __init__(self, after, action):
        super().__init__()
        self.after, self.action = after, action
        self.spent = [dlnb.last_run()]  # Runs that it must not fire in. Trials come before a run exists.

    def forward(self, value):
        run = dlnb.last_run()
        if run not in self.spent and run.status == "running" and len(run.losses) == self.after:
            self.spent.append(run)
            self.after = None
            result = self.action(value)
            return value if result is None else result
        return value
