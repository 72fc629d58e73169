"""How long a run is, and when it validates, saves and steps the learning-rate scheduler."""

from dataclasses import dataclass
from typing import Any

from dlnb.core.checks import whole, whole_or_none
from dlnb.core.errors import BadValue, one_of
from dlnb.core.units import parse_duration


@dataclass(frozen=True)
class Every:
    """An interval of `steps` steps or of `seconds` seconds. With neither, the interval is one epoch."""

    steps: int | None = None
    seconds: float | None = None

    @classmethod
    def of(cls, name: str, value: Any) -> "Every":
        if not isinstance(value, str):
            return cls(steps=whole(name, value))
        if value == "epoch":
            return cls()
        if value.isdecimal():
            return cls(steps=whole(name, int(value)))
        try:
            return cls(seconds=parse_duration(value))
        except BadValue:
            raise BadValue(f"`{name}` is a number of steps, epoch, or a duration like 10m; got {value!r}.") from None

    @property
    def epoch(self) -> bool:
        return self.steps is None and self.seconds is None

    def due(self, step: int, seconds_since: float) -> bool:
        if self.steps is not None:
            return step % self.steps == 0
        return self.seconds is not None and seconds_since >= self.seconds


@dataclass(frozen=True)
class Intervals:
    epochs: int | None
    steps: int | None
    val_every: Every
    save_every: Every
    lr_every: str

    @classmethod
    def of(cls, epochs: Any, steps: Any, val_every: Any, save_every: Any, lr_every: Any) -> "Intervals":
        return cls(
            1 if epochs is None and steps is None else whole_or_none("epochs", epochs),
            whole_or_none("steps", steps),
            Every.of("val_every", val_every),
            Every.of("save_every", save_every),
            one_of("lr_every", lr_every, ("step", "epoch", "val")),
        )

    def total_steps(self, epoch_length: int | None) -> int | None:
        by_epochs = self.epochs * epoch_length if self.epochs and epoch_length else None
        return min(filter(None, [self.steps, by_epochs]), default=None)
