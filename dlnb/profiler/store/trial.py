"""What trying one change found, as the user gets it."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Trial:
    """A change, or a combination of changes, that was timed against the loop as it is."""

    change: str
    speedup: float | None = None  # How many times as fast a training step was. None if it was skipped.
    interval: tuple[float, float] | None = None  # The true speedup lies in it, with a confidence of 99%.
    helps: bool = False  # Whether the gain is beyond the noise.
    same_result: bool | None = None  # Whether a step's outputs and gradients stay the same, but for rounding.
    code: str = ""  # The lines to paste.
    note: str = ""  # How the result differs, or why the change was skipped.


def stored(facts: dict[str, Any]) -> list[Trial]:
    state = facts.get("tuning", {})
    best = [each | {"change": f"best combination: {each['change']}"} for each in state.get("best", ())]
    rows = (*state.get("trials", ()), *best)
    return [Trial(**row | {"interval": tuple(row["interval"]) if "interval" in row else None}) for row in rows]
