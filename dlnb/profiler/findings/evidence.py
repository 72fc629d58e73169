"""Selects the part of a history that the rules read, and defines what a rule returns."""

import functools
import textwrap
from dataclasses import dataclass
from typing import Any, NamedTuple

from dlnb.core.units import format_duration
from dlnb.profiler.store.history import History
from dlnb.profiler.store.records import NO_STEPS, OTHER, Steps

CODE = "    "  # How a line to paste begins.
_WARM_UP = 3  # Steps.
_ENOUGH_STEPS, _ENOUGH_SECONDS = 5, 1.0


@dataclass(frozen=True)
class Finding:
    """A problem that was found: its `kind`, the `evidence` in numbers, and `advice` with the most it could gain."""

    kind: str
    evidence: str
    advice: str


class Rated(NamedTuple):
    weight: float  # The share of the time that is lost. A weight of 1 or more means that the run may crash.
    finding: Finding


class Evidence:
    """The steps after the warm-up. If there are too few, `trains` is False, and the whole history is read."""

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
        # Steps under Keras have phases only on its torch backend.
        self.has_phases = self.facts.get("backend", "torch") == "torch" or self.total.phases[OTHER] < self.total.seconds

    def share(self, *phases: int) -> float:
        return sum(self.total.phases[phase] for phase in phases) / (self.total.seconds or 1)

    def per_step(self, seconds: float) -> str:
        return format_duration(seconds / self.total.steps)

    def mean(self, name: str) -> float | None:
        return self.history.mean(name, self.start, self.end)

    def costliest_line(self, *phases: int) -> str:
        """A sentence on the user's line in which most of these phases' time goes, if one stands out."""
        lines = self.history.lines()
        return _most_of({line: sum(lines[line][phase] for phase in phases) for line in lines}, "Of that")

    def costliest_line_in_workers(self) -> str:
        return _most_of(self.history.worker_lines(), "Of the workers' time in your code")

    def others(self) -> float | None:
        """How many cores other programs kept busy."""
        samples, own = self.history.samples("runnable", self.start, self.end), self.mean("cpu")
        seconds = sum(each.end - each.start for each in samples)
        if own is None or not seconds:
            return None
        busy = (
            sum(v for name, v in each.values.items() if name.startswith("core")) * (each.end - each.start)
            for each in samples
        )
        return max(0.0, sum(busy) / seconds - own)

    def gpus_in_use(self) -> list[dict[str, Any]]:
        highest = self.history.highest
        return [
            card for card in cards(self.history) if any(highest(f"{card['key']}.{x}") for x in ("allocated", "own"))
        ]


def _most_of(seconds: dict[tuple[str, str], float], whole: str) -> str:
    total = sum(seconds.values())
    if total < 0.2 or (share := max(seconds.values()) / total) < 0.3:
        return ""
    place, text = max(seconds, key=seconds.__getitem__)
    return f" {whole}, {share:.0%} is at {place}: `{text}`."


def code(lines: list[str]) -> str:
    """Lines to paste, as part of a finding's advice."""
    return textwrap.indent("\n".join(lines), CODE)


def cards(history: History) -> list[dict[str, Any]]:
    """The GPUs that CUDA shows to this process, each with a `label` such as cuda:0."""
    numbers = history.facts.get("visible") or {}
    labels = {key: f"GPU {key[3:]}" if number is None else f"cuda:{number}" for key, number in numbers.items()}
    return [card | {"label": labels[card["key"]]} for card in history.facts.get("cards", ()) if card["key"] in labels]


def slowdown(kind: str, share: float, words: str, advice: str) -> Rated:
    """A finding that costs this share of the time. Its advice ends with the speed-up from winning all of it back."""
    factor = 1 / max(1 - share, 0.01)
    gain = f"At most {factor:.{0 if factor >= 10 else 1 if factor >= 1.25 else 2}f}x as fast."
    return Rated(share, Finding(kind, words, f"{advice} {gain}"))
