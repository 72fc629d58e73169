"""Divides a history into its cells and their loops, so that no finding mixes two of them."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from dlnb.profiler.findings.evidence import Evidence
from dlnb.profiler.store.history import History
from dlnb.profiler.store.records import LOOP_FACTS, Loop

_LONG = 1.0  # Seconds. A shorter cell or loop is too short for a finding of its own.
_MOST = 20  # Only the latest cells and loops are read.


class Part(NamedTuple):
    evidence: Evidence
    where: str  # Such as "cell [3], line 7". Empty if there is only one part.
    share: float  # Of its cell's time.


def of(history: History) -> list[Part]:
    cells = list(_cells(history))
    found = [part for label, cell in cells for part in _loops(cell, label)]
    return found[-_MOST:] if len(found) > 1 or history.marks else [part._replace(where="") for part in found]


def _cells(history: History) -> Iterator[tuple[str, History]]:
    # A run in the background belongs to no cell.
    if not history.marks or history.facts.get("background"):
        yield "", history
        return
    starts = [(history.start, ""), *history.marks, (math.inf, "")]
    spans = [(start, end, label) for (start, label), (end, _) in itertools.pairwise(starts)]
    for start, end, label in [each for each in spans if min(each[1], history.end) - each[0] >= _LONG][-_MOST:]:
        loops = [each for each in history.loops.values() if start <= each.start + 0.01 < end]
        if loops:  # The kernel was idle from there to the next cell.
            yield f"cell {label}" * bool(label), history.part(start, loops[-1].end + 0.01, _facts(history, loops))
        elif not history.loops:
            yield f"cell {label}" * bool(label), history.part(start, end, history.facts)


def _loops(cell: History, label: str) -> list[Part]:
    whole = Evidence(cell)
    long = [each for each in cell.loops.values() if each.end - each.start >= _LONG]
    if len(long) < 2:
        return [Part(whole, long[0].place if long else label, 1)]
    parts = []
    for loop in [each for each in long if not each.text.startswith(("import ", "from "))][-_MOST:]:
        evidence = Evidence(cell.part(loop.start, loop.end, _facts(cell, [loop])))
        parts.append(Part(evidence, loop.place, (loop.end - loop.start) / (cell.seconds or 1)))
    # Loops that each have too few steps may have enough together.
    return parts if any(each.evidence.trains for each in parts) or not whole.trains else [Part(whole, label, 1)]


def _facts(history: History, loops: list[Loop]) -> dict[str, Any]:
    found = {name: value for name, value in history.facts.items() if name not in LOOP_FACTS}
    if "ranks" in found:  # Their facts come from another thread, and from other machines.
        return history.facts
    return found | {name: value for loop in loops for name, value in loop.values["facts"].items()}
