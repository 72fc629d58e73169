"""A run's numbers, step by step."""

from dataclasses import dataclass, field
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

    def restored(self) -> Restored:
        return Restored(list(self.losses), list(self.lrs), list(self.epochs), dict(self.validations))

    def become(self, other: "History") -> None:
        """In place, since the run holds this one."""
        vars(self).update(vars(other))

    def state(self) -> dict[str, Any]:
        return {
            "losses": torch.tensor(self.losses, dtype=torch.float64, device="cpu"),
            "lrs": torch.tensor(self.lrs, dtype=torch.float64, device="cpu"),
            "epochs": torch.tensor(self.epochs, dtype=torch.int64, device="cpu"),
            "validations": self.validations,
        }

    @classmethod
    def of(cls, state: dict[str, Any]) -> "History":
        return cls(state["losses"].tolist(), state["lrs"].tolist(), state["epochs"].tolist(), state["validations"])
