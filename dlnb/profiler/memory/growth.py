"""Compares a loop's snapshots, to find the variables that keep growing."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

from dlnb.profiler.memory.snapshot import Holder, Snapshot

_KEPT, _LEAST_POINTS = 12, 3
_LISTED = 4
# What a variable has to gain before it is worth recording. The rules ask for more.
_WORTH_IT = {"bytes": 1e6, "graphs": 10, "objects": 10}


class _Level(NamedTuple):
    bytes: float
    graphs: float
    objects: float


_EMPTY = _Level(0, 0, 0)


class Growth:
    def __init__(self) -> None:
        self._points: list[tuple[float, dict[tuple[str, str], _Level]]] = []
        self.has_risen = True  # Whether anything was clearly larger at the last look than at the one before.

    def add(self, time: float, snapshot: Snapshot, row: Callable[[Holder], dict[str, Any]]) -> list[dict[str, Any]]:
        """Returns a row for each variable that has grown at every look, in the whole loop or lately."""
        holders: dict[tuple[str, str], list[Holder]] = {}
        for each in snapshot.holders.values():
            # Activations and gradients come and go within a step.
            if each.kind not in ("activations", "gradients") and not each.is_bounded:
                holders.setdefault((each.name, each.scope), []).append(each)
        levels = {key: _level(parts) for key, parts in holders.items()}
        levels = {key: level for key, level in levels.items() if level.bytes > 1000}
        if len(self._points) >= _KEPT:
            del self._points[1 : _KEPT // 2 + 1 : 2]
        before = self._points[-1][1] if self._points else {}
        rises = (zip(level, before.get(key, _EMPTY), _WORTH_IT.values(), strict=True) for key, level in levels.items())
        self.has_risen = not before or any(now - then > least / 4 for each in rises for now, then, least in each)
        self._points.append((time, levels))
        found = []
        for key in levels:
            for points in (self._points, self._points[-4:]):
                if gains := _steady_gains([each.get(key, _EMPTY) for _, each in points]):
                    largest = max(holders[key], key=lambda each: each.sizes.total())
                    found.append((gains, largest, round(time - points[0][0], 3)))
                    break
        found.sort(key=lambda each: -each[0]["bytes"])
        return [row(holder) | {"gains": gains, "seconds": seconds} for gains, holder, seconds in found[:_LISTED]]


def _level(parts: list[Holder]) -> _Level:
    graphs, objects = (sum(each.counts[name] for each in parts) for name in ("graph", "object"))
    return _Level(sum(each.sizes.total() for each in parts), graphs, objects)


def _steady_gains(levels: list[_Level]) -> dict[str, int]:
    gains, is_steady = {}, False
    for name, values in zip(_Level._fields, zip(*levels, strict=True), strict=True):
        gains[name] = round(values[-1] - values[0])
        rises = all(before < after for before, after in itertools.pairwise(values))
        is_steady |= rises and gains[name] >= _WORTH_IT[name]
    return gains if is_steady and len(levels) >= _LEAST_POINTS else {}
