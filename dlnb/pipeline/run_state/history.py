"""Records a run's loss, learning rate and validations, step by step."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from dlnb.core.events import Restored


@dataclass
class History:
    losses: list[float] = field(default_factory=list)
    lrs: list[float] = field(default_factory=list)
    epochs: list[int] = field(default_factory=list)
    validations: dict[int, dict[str, float]] = field(default_factory=dict)  # By step.
    # By name, a value for each step: the gradient's norm, and each group's learning rate. NaN where there is none.
    details: dict[str, list[float]] = field(default_factory=dict)

    @property
    def step(self) -> int:
        return len(self.losses)

    def add(self, epoch: int, loss: float, lr: float, details: dict[str, float] | None = None) -> None:
        self._add_details({name: [value] for name, value in (details or {}).items()}, 1)
        self.epochs.append(epoch)
        self.lrs.append(lr)
        self.losses.append(loss)  # Last, so that a reader in another thread sees whole steps.

    def records(self) -> list[dict[str, float]]:
        steps = enumerate(zip(self.epochs, self.losses, self.lrs, strict=False), 1)
        return [
            {"step": step, "epoch": epoch, "loss": loss, "lr": lr}
            | self.details_at(step)
            | self.validations.get(step, {})
            for step, (epoch, loss, lr) in steps
        ]

    def details_at(self, step: int) -> dict[str, float]:
        return {name: row[step - 1] for name, row in list(self.details.items()) if not math.isnan(row[step - 1])}

    def metrics_at(self, step: int) -> dict[str, float]:
        """The loss of `step`, and the metrics of its validation."""
        return {"loss": self.losses[step - 1], **self.validations.get(step, {})}

    def restored(self) -> Restored:
        details = {name: list(row) for name, row in self.details.items()}
        return Restored(list(self.losses), list(self.lrs), list(self.epochs), dict(self.validations), details)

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
            "details": {name: floats(row[start:stop]) for name, row in self.details.items()},
            "measures": {name: floats(rows) for name, rows in metrics.items()},
        }

    @classmethod
    def from_pieces(cls, pieces: list[dict[str, Any]]) -> "History":
        history = cls()
        for piece in pieces:
            details = {name: row.tolist() for name, row in piece.get("details", {}).items()}
            history._add_details(details, len(piece["losses"]))
            history.losses += piece["losses"].tolist()
            history.lrs += piece["lrs"].tolist()
            history.epochs += piece["epochs"].tolist()
            for name, rows in piece["measures"].items():
                for step, value in rows.tolist():
                    history.validations.setdefault(int(step), {})[name] = value
        history.validations = dict(sorted(history.validations.items()))
        return history

    def _add_details(self, rows: dict[str, list[float]], steps: int) -> None:
        for name in self.details | rows:
            if name not in self.details:
                self.details[name] = [math.nan] * self.step
            # Always the same NaN, so that equal histories compare equal.
            self.details[name] += [
                math.nan if math.isnan(each) else each for each in rows.get(name, [math.nan] * steps)
            ]


def details_of(optimizer: Optimizer, norm: float = math.nan) -> dict[str, float]:
    """`lr` is the first group's rate. The groups get names of their own if there are several."""
    groups = optimizer.param_groups if len(optimizer.param_groups) > 1 else []
    rates = {f"lr_{number}": float(group.get("lr") or 0) for number, group in enumerate(groups)}
    return ({"grad_norm": norm} if math.isfinite(norm) else {}) | rates
