"""Models that are too large for `TIGHT`, with their gradients and their optimizer's state."""

import torch
from torch import nn

from dlnb.pipeline.common import pages

WIDTH = 64
TIGHT = {"memory": "600kB"}


class Layer(nn.Module):
    def __init__(self, *middle):
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(WIDTH, WIDTH), *middle, nn.Tanh(), nn.Linear(WIDTH, WIDTH))

    def forward(self, x):
        return x + self.inner(x)


class Deep(nn.Module):
    """Its layers have 64 kB of weights each. `between(model, x)` is the model's own code after each."""

    def __init__(self, layers=8, middle=tuple, between=lambda _, x: x):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.between = nn.Linear(6, WIDTH), between
        self.layers, self.head = nn.ModuleList(Layer(*middle()) for _ in range(layers)), nn.Linear(WIDTH, 4)
        self.double()

    def forward(self, x):
        x = self.first(x)
        for layer in self.layers:
            x = self.between(self, layer(x))
        return self.head(x)


def adamw(model):
    return torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 1e-3, eps=1e-4)


def in_files(tensors):
    return sum(each.nbytes for each in tensors if pages.mapping_of(each))
