"""Finds memory that keeps growing or is nearly full, on the host and on GPUs."""

import itertools

from dlnb.core.units import format_duration, format_size
from dlnb.profiler.findings.evidence import Evidence, Finding, Rated, cards
from dlnb.profiler.store.history import History
from dlnb.profiler.store.records import FORWARD

_PARTS = 5
_LEAST = 50e6  # Bytes. Less growth than this may only be allocators and caches filling up.
_KEEPS = "Something is kept from every step. Store loss.item() or tensor.detach() in place of a tensor with its graph"


def growth(evidence: Evidence) -> Rated | None:
    history = evidence.history
    places = [("Memory", "held", history.latest("free"))]
    for card in cards(history):
        used = history.latest(f"{card['key']}.allocated")
        room = card["memory"] - used if card["memory"] and used is not None else None
        places.append((f"Memory on {card['label']}", f"{card['key']}.allocated", room))
    last = history.steps.recent[-1] if history.steps.recent else None
    evaluates = bool(last and not last.steps and last.phases[FORWARD] > 0.2 * (last.end - last.start) > 0.3)
    found = []
    for place, name, room in places:
        length = evidence.end - evidence.start
        rate = _rate(history, name, evidence.start, evidence.end)
        rate = rate or _rate(history, name, evidence.end - length / 3, evidence.end)
        trains = evidence.trains and bool(rate)
        rate = rate or (_rate(history, name, last.start, last.end) if evaluates and last else 0)
        left = room / rate if rate and room is not None else None
        # Work without steps may be loading data, so it gets a finding only if memory will soon run out.
        if not rate or not (trains or evaluates or (left is not None and left < 2 * length)):
            continue
        words, advice = f"{place} grows by {format_size(rate)} a second", "Load or keep less at a time."
        if evaluates and not trains:
            advice = "If the loop keeps the model's outputs, run it under torch.no_grad(), and keep only what you need."
        if trains:
            words += f", or {format_size(rate * length / evidence.total.steps)} a step"
            advice = f"{_KEEPS}, and look for lists and caches that only grow."
        if left is not None:
            words += f". At this rate, the free {format_size(room or 0)} runs out in {format_duration(left)}"
        weight = 0.1 if left is None or left > 86400 else 3
        found.append(Rated(weight, Finding("memory-growth", f"{words}.", f"{advice} Then memory won't run out.")))
    return max(found, key=lambda rated: rated.weight, default=None)


def _rate(history: History, name: str, start: float, end: float) -> float:
    """The growth in bytes a second, or 0 unless the lowest level rises in every fifth of the time."""
    length = (end - start) / _PARTS
    if length < 0.3:
        return 0
    lows: dict[int, float] = {}  # The lowest levels, so that the peak inside each step doesn't count.
    for sample in history.samples(name, start, end):
        part = min(_PARTS - 1, int(((sample.start + sample.end) / 2 - start) / length))
        lows[part] = min(lows.get(part, float("inf")), sample.range(name)[0])
    rises = [after - before for before, after in itertools.pairwise(lows.values())]
    if len(rises) < _PARTS - 1 or sum(rises) < _LEAST or min(rises) < 0.4 * sum(rises) / len(rises):
        return 0
    return sum(rises) / len(rises) / length


def near_limit(evidence: Evidence) -> Rated | None:
    history, limit = evidence.history, evidence.facts.get("limit")
    if history.seconds < 1 and history.status not in ("killed", "cut off"):
        return None
    free, peak = history.lowest("free"), history.highest("memory") or 0
    if limit and free is not None and free < 0.1 * limit and peak > 0.1 * limit:
        words = f"Only {format_size(free)} of {format_size(limit)} was free at the worst moment, and this work held "
        words += f"up to {format_size(peak)}."
        advice = "Use a smaller batch or fewer loader workers, delete large variables, or map data from disk."
        if peak < 0.5 * limit:
            advice = "Shut down other kernels and programs, which hold most of it."
        return Rated(2, Finding("near-memory-limit", words, f"{advice} At the limit, the system kills the process."))
    for card in cards(history):
        held, total = history.highest(f"{card['key']}.allocated") or 0, card["memory"]
        if total and held > 0.9 * total:
            words = f"torch held up to {format_size(held)} of the {format_size(total)} on {card['label']}."
            advice = "A larger batch may fail. Use a smaller batch with gradient accumulation, bf16, or %gpipe."
            return Rated(1, Finding("near-memory-limit", words, advice))
    return None
