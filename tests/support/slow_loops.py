"""Parts for training cells, and a way to paste what `--tune` advises."""

import re
import textwrap

SETUP = """
%load_ext dlnb
import time
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset
import dlnb

torch.manual_seed(0)

class Rows(Dataset):
    def __init__(self, count, width, wait=0.0, work=0):
        self.x, self.y, self.wait, self.work = torch.randn(count, width), torch.randint(4, (count,)), wait, work

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        if self.wait:
            time.sleep(self.wait)
        sum(range(self.work))
        return self.x[index], self.y[index]

def mlp(width, depth):
    layers = (each for _ in range(depth) for each in (nn.Linear(width, width), nn.ReLU()))
    return nn.Sequential(*layers, nn.Linear(width, 4))

def tensors(count, *shape):
    return [(torch.randn(*shape), torch.randint(4, shape[:1])) for _ in range(count)]
"""
LOOP = """for epoch in range({epochs}):
    for x, y in loader:
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        opt.step()
        opt.zero_grad()
"""


def pasted(code, cell):
    """The lines to run before `cell`, and `cell` with the lines replaced that the advice names."""
    before, *edits = re.split(r"# In place of cell \[\d+\], line (\d+)(?: to (\d+))?:\n", code)
    lines = cell.splitlines()
    for first, last, new in reversed(list(zip(edits[::3], edits[1::3], edits[2::3], strict=True))):
        start, end = int(first) - 2, int(last or first) - 1  # The magic is line 1.
        lines[start:end] = textwrap.indent(new, re.match(" *", lines[start])[0]).splitlines()
    return before, "\n".join(lines)
