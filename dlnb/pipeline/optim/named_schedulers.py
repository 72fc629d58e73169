"""The learning-rate schedules that `lr_scheduler` takes by name, with `warmup`."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from dlnb.core import checks
from dlnb.core.errors import BadValue, one_of

# The share of the learning rate, by the share of the steps after the warm-up that are done.
_DECAYS: dict[str, Callable[[float], float]] = {
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "linear": lambda done: 1 - done,
    "constant": lambda _: 1,
}


@dataclass(frozen=True)
class NamedScheduler:
    name: str
    warmup: float  # Steps, or below 1 a share of all steps.

    @classmethod
    def of(cls, scheduler: Any, warmup: Any, lr_every: str) -> "NamedScheduler | None":
        """None if `lr_scheduler` is the user's own."""
        if not isinstance(scheduler, str) and warmup is None:
            return None
        if not isinstance(scheduler, str | None):
            raise BadValue('`warmup` is for a scheduler that is given by name, such as `lr_scheduler="cosine"`.')
        if lr_every != "step":
            raise BadValue("A scheduler that is given by name steps at every step. Leave `lr_every` out.")
        if (warmup := checks.positive("warmup", warmup, or_zero=True) or 0) >= 1:
            warmup = checks.whole("warmup", warmup)
        return cls(one_of("lr_scheduler", scheduler or "constant", _DECAYS), warmup)

    def make(self, optimizer: Optimizer, total: int | None) -> LambdaLR:
        if total is None and (self.name != "constant" or 0 < self.warmup < 1):
            raise BadValue("This schedule needs the run's number of steps, and `data` has no length. Give `steps`.")
        warmup = math.ceil(self.warmup * (total or 0)) if self.warmup < 1 else self.warmup

        def share(step: int) -> float:
            if step < warmup:
                return step / warmup
            return _DECAYS[self.name](min(1, (step - warmup) / max(1, (total or 0) - warmup)))

        return LambdaLR(optimizer, share)
