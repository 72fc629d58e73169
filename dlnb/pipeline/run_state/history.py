"""Records a run's loss, learning rate and validations, step by step."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from dlnb.core.events import Restored


@dataclass
class History:
    losses: list[float] = field(default_factory=list)
    lrs: list[float] = field(default_factory=list)
    epochs: list[int] = field(default_factory=list)
    validations: dict[int, dict[str, float]] = field(default_factory=dict)  # By step.

    @property
    def step(self) -> int:
        return len(self.losses)

    def add(self, epoch: int, loss: float, lr: float) -> None:
        self.epochs.append(epoch)
        self.lrs.append(lr)
        self.losses.append(loss)  # Last, so that a reader in another thread sees whole steps.

    def records(self) -> list[dict[str, float]]:
        steps = enumerate(zip(self.epochs, self.losses, self.lrs, strict=False), 1)
        return [
            {"step": step, "epoch": epoch, "loss": loss, "lr": lr, **self.validations.get(step, {})}
            for step, (epoch, loss, lr) in steps
        ]

    def metrics_at(self, step: int) -> dict[str, float]:
        """The loss of `step`, and the metrics of its validation."""
        return {"loss": self.losses[step - 1], **self.validations.get(step, {})}

    def restored(self) -> Restored:
        return Restored(list(self.losses), list(self.lrs), list(self.epochs), dict(self.validations))

    def replace_with(self, other: "History") -> None:
        """Works in place, since the `Run` refers to this object."""
        vars(self).update(vars(other))

    def piece(self, start: int, stop: int) -> dict[str, Any]:
        """The steps after `start` and up to `stop`, as a checkpoint stores them."""
        metrics = defaultdict(list)
        for step in range(start + 1, stop + 1):
            for name, value in self.validations.get(step, {}).items():
                metrics[name].append((step, value))
        floats = partial(torch.tensor, dtype=torch.float64, device="cpu")
        return {
            "losses": floats(self.losses[start:stop]),
            "lrs": floats(self.lrs[start:stop]),
            "epochs": torch.tensor(self.epochs[start:stop], dtype=torch.int64, device="cpu"),
            "measures": {name: floats(rows) for name, rows in metrics.items()},
        }

    @classmethod
    def from_pieces(cls, pieces: list[dict[str, Any]]) -> "History":
        history = cls()
        for piece in pieces:
            history.losses += piece["losses"].tolist()
            history.lrs += piece["lrs"].tolist()
            history.epochs += piece["epochs"].tolist()
            for name, rows in piece["measures"].items():
                for step, value in rows.tolist():
                    history.validations.setdefault(int(step), {})[name] = value
        history.validations = dict(sorted(history.validations.items()))
        return history
