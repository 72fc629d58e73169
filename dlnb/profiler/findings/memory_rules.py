"""Finds memory that keeps growing or is nearly full, on the host and on GPUs."""

import itertools

from dlnb.core.units import format_duration, format_size
from dlnb.profiler.findings import holders
from dlnb.profiler.findings.evidence import Evidence, Finding, Rated, cards
from dlnb.profiler.memory.snapshot import HOST
from dlnb.profiler.store.history import History
from dlnb.profiler.store.records import FORWARD

_PARTS = 5
_LEAST = 50e6  # Bytes. Less growth than this may only be allocators and caches filling up.
_MANY_GRAPHS = 100  # Keeping so many graphs is a mistake, however small they are.
_LONG_GRAPH = 2e6  # Bytes. So is a single graph that gains this much, as a sum of losses does.
_KEEPS = "Something is kept from every step. Store loss.item() or tensor.detach() in place of a tensor with its graph"


def growth(evidence: Evidence) -> Rated | None:
    history, length = evidence.history, evidence.end - evidence.start
    rooms: dict[str, tuple[str, float | None]] = {HOST: ("held", history.latest("free"))}
    for card in cards(history):
        used = history.latest(f"{card['key']}.allocated")
        rooms[card["label"]] = f"{card['key']}.allocated", card["memory"] - used if card["memory"] and used else None
    growing = [row for loop in history.loops.values() for row in loop.values.get("growing", ())]
    rooms |= {row["device"]: ("", None) for row in growing if row["device"] not in rooms}
    last = history.steps.recent[-1] if history.steps.recent else None
    evaluates = bool(last and not last.steps and last.phases[FORWARD] > 0.2 * (last.end - last.start) > 0.3)
    found = []
    for device, (name, room) in rooms.items():
        rate = _rate(history, name, evidence.start, evidence.end)
        rate = rate or _rate(history, name, evidence.end - length / 3, evidence.end)
        trains = evidence.trains and bool(rate)
        rate = rate or (_rate(history, name, last.start, last.end) if evaluates and last else 0)
        rows = [row for row in growing if row["device"] == device]
        # The process need not grow with the variable, if it reuses memory that an earlier peak has left it.
        named = _culprit(rows, rate, evidence.trains or evaluates)
        if named and not rate:
            rate = named["gains"]["bytes"] / named["seconds"]
        left = room / rate if rate and room is not None else None
        # Work without steps may be loading data, so it gets a finding only if memory will soon run out.
        if not rate or not (named or trains or evaluates or (left is not None and left < 2 * length)):
            continue
        words = f"Memory{f' on {device}' * (device != HOST)} grows by {format_size(rate)} a second"
        advice = "Load or keep less at a time."
        if evaluates and not trains:
            advice = "If the loop keeps the model's outputs, run it under torch.no_grad(), and keep only what you need."
        if trains:
            words += f", or {format_size(rate * length / evidence.total.steps)} a step"
            advice = f"{_KEEPS}, and look for lists and caches that only grow."
        if left is not None:
            words += f". At this rate, the free {format_size(room or 0)} runs out in {format_duration(left)}"
        if named:
            holds = f"{holders.with_contents(named)} holds {format_size(named['bytes'])} and keeps growing."
            words, advice = f"{holds[0].upper()}{holds[1:]} {words}", how_to_stop(named)
        weight = 0.1 if left is None or left > 86400 else 3
        found.append(Rated(weight, Finding("memory-growth", f"{words}.", advice)))
    return max(found, key=lambda rated: rated.weight, default=None)


def how_to_stop(row: holders.Row) -> str:
    where = f"It grows at {row['line'][0]}: `{row['line'][1]}`. " if row.get("line") else ""
    if row["graphs"]:
        return f"{where}Keep x.item() or x.detach() in place of x. If the code doesn't train, use torch.no_grad()."
    if row["device"] != HOST:
        return f"{where}Keep only what you need of each tensor, and move that to RAM with .cpu()."
    return f"{where}Keep only what you need, or write it to a file. A slice keeps its whole tensor unless it is cloned."


def _culprit(rows: list[holders.Row], rate: float, runs_model: bool) -> holders.Row | None:
    """The variable whose growth matters by itself, or best explains the process's."""
    for row in sorted(rows, key=lambda row: -row["gains"]["bytes"]):
        gains, seconds = row["gains"], row["seconds"]
        is_large = gains["bytes"] >= _LEAST if runs_model else gains["bytes"] >= 2 * _LEAST and seconds >= 1.5
        keeps_graphs = gains["graphs"] >= _MANY_GRAPHS or (row["graphs"] == 1 and gains["bytes"] >= _LONG_GRAPH)
        if is_large or keeps_graphs or (rate and gains["bytes"] > rate * seconds / 5):
            return row
    # The memory of objects that are neither tensors nor arrays can't be measured, nor all that a graph leaves behind.
    return next(
        (row for row in rows if rate and runs_model and (row["gains"]["graphs"] or row["gains"]["objects"])), None
    )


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


def near_limit(history: History) -> Rated | None:
    limit = history.facts.get("limit")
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
