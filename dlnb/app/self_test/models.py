"""The small models that the cases train, and the plain loop that they are compared with."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

Batches = list[tuple[Tensor, Tensor]]
CLASSES, RATE = 8, 0.1


def mlp(width: int = 64, depth: int = 4, dropout: float = 0.2) -> nn.Sequential:
    blocks = (nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Dropout(dropout)) for _ in range(depth))
    return nn.Sequential(*blocks, nn.Linear(width, CLASSES))


class Checkpointed(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.inner = mlp(depth=2)[:-1]

    def forward(self, x: Tensor) -> Any:
        return checkpoint(self.inner, x, use_reentrant=False)


class Recurrent(nn.Module):
    """On a GPU, cuDNN draws the dropout between its layers from a state of its own."""

    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(16, 16, num_layers=2, dropout=0.3, batch_first=True)

    def forward(self, x: Tensor) -> Any:
        return self.lstm(x.unflatten(1, (4, 16)))[0].flatten(1)


def batches(rows: int = 16, width: int = 64, count: int = 3) -> Batches:
    generator = torch.Generator().manual_seed(1)
    shapes = [(rows, width)] * count
    return [
        (torch.randn(each, generator=generator), torch.randint(CLASSES, each[:1], generator=generator))
        for each in shapes
    ]


def plain_loop(model: nn.Module, data: Any, device: torch.device, dtype: torch.dtype | None = None) -> None:
    optimizer = torch.optim.SGD(model.to(device).parameters(), RATE)
    scaler = torch.amp.GradScaler(device.type, 1024, enabled=dtype == torch.float16)
    for x, y in data:
        with torch.autocast(device.type, dtype, dtype is not None):
            loss = nn.functional.cross_entropy(model(x.to(device)), y.to(device))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


def updates(build: Callable[[], nn.Module], train: Callable[[nn.Module], object]) -> list[Tensor]:
    """What `train` changes in each weight. Under SGD, that is the sum of its gradients."""
    torch.manual_seed(0)
    model = build()
    before = [each.detach().clone() for each in model.parameters()]
    train(model)
    return [after.detach().cpu() - each for after, each in zip(model.parameters(), before, strict=True)]
