"""Cells with a planted cause of running out of memory, or of a leak. Each runs in a kernel that has run SETUP."""

from typing import NamedTuple

SETUP = """
%load_ext dlnb
%xmode minimal
import ctypes, gc, resource, time
import numpy as np, psutil, torch
import torch.nn.functional as F
from torch import nn
import dlnb

ctypes.CDLL(None).mallopt(-3, 2**17)  # Freed tensors go back to the system, so that a limit means what it says.
torch.set_num_threads(1)

def limit(room=None):
    gc.collect()
    size = psutil.Process().memory_info().data + room if room else resource.RLIM_INFINITY
    resource.setrlimit(resource.RLIMIT_DATA, (int(size), resource.RLIM_INFINITY))

class Block(nn.Module):
    def __init__(self, width, wide):
        super().__init__()
        self.mix = nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, wide), nn.GELU(), nn.Linear(wide, width))

    def forward(self, x):
        return x + self.mlp(self.mix(x))

class Net(nn.Module):
    def __init__(self, depth=2, width=16, wide=64):
        super().__init__()
        self.layers = nn.Sequential(*(Block(width, wide) for _ in range(depth)))

    def forward(self, x):
        return self.layers(x)

def during(seconds, pause=0.01):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        time.sleep(pause)
        yield

def step(model, opt, x):
    opt.zero_grad()
    loss = model(x).square().mean()
    loss.backward()
    opt.step()
    return loss

warm = Net()
with dlnb.profile(progress="plain"), dlnb.pipelined(warm, progress=False):  # Under a limit, an import could fail.
    time.sleep(0.4)
    step(warm, torch.optim.Adam(warm.parameters()), torch.randn(8, 16))
del warm
"""
SMALL = "model = Net(); opt = torch.optim.Adam(model.parameters())\n"
DEEP = "model = Net(12, 16, 2048); opt = torch.optim.Adam(model.parameters())\n"


class Fault(NamedTuple):
    before: list[str]  # Cells that run first. They may fail.
    cell: str
    holder: str  # How the finding's list of holders, or its first sentence, has to begin.


RUNNING_OUT = {
    "activations": Fault(
        [DEEP + "limit(400e6)"],
        "for _ in range(2):\n    step(model, opt, torch.randn(3000, 16))",
        "activations",
    ),
    "one long batch": Fault(
        [DEEP + "limit(400e6)"],
        "for rows in [100, 120, 100, 90, 3000]:\n    step(model, opt, torch.randn(rows, 16))",
        "activations",
    ),
    "optimizer state": Fault(
        ["model = Net(12, 16, 2**16); opt = torch.optim.Adam(model.parameters(), amsgrad=True)\nlimit(380e6)"],
        "step(model, opt, torch.randn(2, 16))",
        "optimizer state of `opt`",
    ),
    "a forgotten variable": Fault(
        [DEEP + "limit(600e6)\nfeatures = torch.ones(110_000_000)\nalso = features[:5]"],
        "step(model, opt, torch.randn(1500, 16))",
        "`features`",
    ),
    "an earlier model": Fault(
        [DEEP + "limit(600e6)\nold = nn.Linear(10_500, 10_500); old_opt = torch.optim.SGD(old.parameters())"],
        "step(model, opt, torch.randn(1500, 16))",
        "weights of `old`",
    ),
    "an output of a cell": Fault(
        [DEEP + "limit(600e6)", "torch.ones(110_000_000)"],
        "step(model, opt, torch.randn(1500, 16))",
        "`Out[",
    ),
    "the last traceback": Fault(
        [DEEP + "limit(600e6)\ndef load():\n    rows = np.ones(55_000_000)\n    raise KeyError\nload()"],
        "step(model, opt, torch.randn(1500, 16))",
        "the last traceback",
    ),
    "a sum of losses in a function": Fault(
        [DEEP + "limit(400e6)"],
        "def evaluate():\n    total = 0\n    for _ in range(999):\n        total += model(torch.randn(60, 16)).sum()\n"
        "evaluate()",
        "`total` in evaluate()",
    ),
}

LEAKS = {
    "losses with their graphs": Fault(
        [SMALL],
        "losses = []\nfor _ in during(3, 0.002):\n    losses.append(step(model, opt, torch.randn(8, 16)))",
        "`losses`, ",
    ),
    "a hook from an earlier cell": Fault(
        [
            SMALL + "seen = {'mlp': []}\n"
            "hook = model.layers[0].mlp[1].register_forward_hook(lambda _, x, y: seen['mlp'].append(y.detach()))"
        ],
        "for _ in during(3):\n    step(model, opt, torch.randn(4000, 16))",
        "`seen['mlp']`",
    ),
    "slices of outputs, with no optimizer": Fault(
        [SMALL],
        "firsts = []\nwith torch.no_grad():\n    for _ in during(3):\n"
        "        firsts.append(model(torch.randn(16_000, 16))[0])",
        "`firsts`",
    ),
    "a cache in a data set, without torch": Fault(
        [
            "class Pictures:\n    def __init__(self):\n        self.cache = {}\n    def __getitem__(self, index):\n"
            "        self.cache[index] = np.ones(200_000)\n        return self.cache[index]\ndata = Pictures()"
        ],
        "for index, _ in enumerate(during(3.5)):\n    data[index]",
        "`data.cache`",
    ),
    "a hidden state that is not detached": Fault(
        ["rnn = nn.GRUCell(64, 64)"],
        "def run():\n    hidden = None\n    for _ in during(3):\n"
        "        hidden = rnn(torch.randn(600, 64), hidden)\nrun()",
        "`hidden` in run()",
    ),
    "a sum of losses with their graphs": Fault(
        [SMALL],
        "total = 0\nfor _ in during(3, 0.002):\n    total += step(model, opt, torch.randn(8, 16))",
        "`total`, ",
    ),
    "after a higher peak": Fault(
        [
            SMALL + "ctypes.CDLL(None).mallopt(-3, 2**25); ctypes.CDLL(None).mallopt(-1, 2**30)\n"
            "peak = [torch.ones(250_000) for _ in range(700)]; del peak"
        ],
        "kept = []\nfor _ in during(3):\n    step(model, opt, torch.randn(8, 16))\n"
        "    kept.append(torch.ones(250_000))",
        "`kept`",
    ),
}


def names_the_holder(kind, evidence, fault):
    listed = evidence.partition("Held by: ")[2] if kind == "out-of-memory" else evidence
    return listed.startswith(fault.holder)
