"""The part of a history that findings are drawn from, and what a rule gives back."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

from dlnb.core.units import format_duration
from dlnb.profiler.store.history import History
from dlnb.profiler.store.records import NO_STEPS, Steps

_WARM_UP = 3  # Steps.
_ENOUGH_STEPS, _ENOUGH_SECONDS = 5, 1.0


@dataclass(frozen=True)
class Finding:
    """What holds the work back: its `kind`, the `evidence` in numbers, and `advice` with its greatest gain."""

    kind: str
    evidence: str
    advice: str


class Rated(NamedTuple):
    weight: float  # The share of the time that is lost. From 1 up, the run itself is at stake.
    finding: Finding


class Evidence:
    """The steps after the warm-up, or the whole history if it has too few."""

    def __init__(self, history: History) -> None:
        self.history, self.facts = history, history.facts
        self.cores: int = history.facts.get("cores", 1)
        self.steps: list[Steps] = []
        seen = 0
        for record in history.steps:
            if seen >= _WARM_UP and record.steps:
                self.steps.append(record)
            seen += record.steps
        self.total = functools.reduce(Steps.merged, self.steps, NO_STEPS)
        self.trains = self.total.steps >= _ENOUGH_STEPS and self.total.seconds >= _ENOUGH_SECONDS
        self.start, self.end = (
            (self.steps[0].start, self.steps[-1].end) if self.trains else (history.start, history.end)
        )
        self.is_split = history.facts.get("backend", "torch") == "torch" or self.total.phases[-1] < self.total.seconds

    def share(self, *phases: int) -> float:
        return sum(self.total.phases[phase] for phase in phases) / (self.total.seconds or 1)

    def per_step(self, seconds: float) -> str:
        return format_duration(seconds / self.total.steps)

    def mean(self, name: str) -> float | None:
        return self.history.mean(name, self.start, self.end)

    def gpus_in_use(self) -> list[dict[str, Any]]:
        highest = self.history.highest
        return [
            card for card in cards(self.history) if any(highest(f"{card['key']}.{x}") for x in ("allocated", "own"))
        ]


def cards(history: History) -> list[dict[str, Any]]:
    """Those that CUDA shows, each with a `label`."""
    numbers = history.facts.get("visible")
    shown = [card for card in history.facts.get("cards", ()) if numbers is not None and card["key"] in numbers]
    return [
        card | {"label": f"GPU {card['key'][3:]}" if (number := numbers[card["key"]]) is None else f"cuda:{number}"}  # type: ignore[index]
        for card in shown
    ]


def gain(share: float) -> str:
    """Of removing that share of the time."""
    factor = 1 / max(1 - share, 0.01)
    return f"At most {factor:.{0 if factor >= 10 else 1 if factor >= 1.25 else 2}f}x as fast."
