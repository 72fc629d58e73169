"""Puts what holds memory into words."""

from typing import Any

from dlnb.core.units import format_size
from dlnb.profiler.memory.snapshot import HOST
from dlnb.profiler.store.history import History

Row = dict[str, Any]


def name(row: Row) -> str:
    """Such as "`losses` in train()", or "weights of `model`"."""
    own = row["name"] if row["name"].startswith("the ") else f"`{row['name']}`"
    own += f" in {row['scope']}" if row["scope"].endswith(")") else ""
    return own if row["kind"] == "variable" else f"{row['kind']} of {own}"


def with_contents(row: Row) -> str:
    return f"{name(row)}, {row['contents']}," if row["contents"] else name(row)


def place(device: str) -> str:
    return "RAM" if device == HOST else device


def largest_first(rows: list[Row]) -> list[tuple[int, str, Row]]:
    """Each holder's bytes and its description, with all activations as one holder."""
    rows = sorted(rows, key=lambda row: -row["bytes"])
    found = [
        (
            row["bytes"],
            f"{name(row)} {format_size(row['bytes'])}" + f" ({row['contents']})" * bool(row["contents"]),
            row,
        )
        for row in rows
        if row["kind"] != "activations"
    ]
    if layers := [row for row in rows if row["kind"] == "activations"]:
        size, named = sum(row["bytes"] for row in layers), [row for row in layers if not row["name"].startswith("the ")]
        inside = ", ".join(f"`{row['name']}` {format_size(row['bytes'])}" for row in named[:3])
        found.append((size, f"activations {format_size(size)}" + f" ({inside})" * bool(inside), layers[0]))
    return sorted(found, key=lambda each: -each[0])


def at_the_end(history: History) -> dict[str, Any] | None:
    """What was known of the memory when it ran out, or when the process was killed."""
    if history.status not in ("killed", "cut off"):
        return history.facts.get("out_of_memory")
    since = history.marks[-1].time if history.marks else history.start
    loops = [each for each in history.loops.values() if each.end > since]
    looked = [each for each in history.loops.values() if "memory" in each.values]
    found: dict[str, Any] = {"holders": [], "model": "", "layer": "", "has_optimizer": True, "time": since}
    found |= looked[-1].values["memory"] if looked else {}
    growing = {(row["name"], row["scope"]): row for row in looked[-1].values["growing"]} if looked else {}
    rows = [row | growing.get((row["name"], row["scope"]), {}) for row in found["holders"] if row["device"] == HOST]
    at, before = loops[-1].values["at"] if loops else [], history.samples("held", found["time"] - 1, found["time"])
    later = max((each.range("held")[1] for each in history.samples("held", found["time"], history.end)), default=0)
    taken = round(later - before[-1].values["held"]) if before else 0
    if taken > 0.1 * sum(row["bytes"] for row in rows):
        rows = _with_what_came_later(rows, taken, at[2] if at else "")
    known = {"holders": rows, "device": HOST, "asked": 0, "free": history.latest("free") or 0, "at": at[:2]}
    cell = f"cell {history.marks[-1].label}" if history.marks and history.marks[-1].label else ""
    return found | known | {"batch": loops[-1].values["batch"] if loops else {}, "is_kill": True, "cell": cell}


def _with_what_came_later(rows: list[Row], taken: int, phase: str) -> list[Row]:
    """Memory that the process took after the last snapshot goes to what was growing, or to the phase that ran."""
    if growing := [row for row in rows if row.get("gains", {}).get("bytes", 0) > 0.2 * taken]:
        return [row | {"bytes": row["bytes"] + taken, "contents": ""} if row is growing[0] else row for row in rows]
    kind = {"forward": "activations", "backward": "gradients", "optimizer": "optimizer state"}.get(phase, "variable")
    own = {"scope": "", "kind": kind, "device": HOST, "bytes": taken, "contents": "", "graphs": 0, "keepers": []}
    names = {"activations": "the last pass", "gradients": "the last pass", "optimizer state": "the last step"}
    return [*rows, own | {"name": names.get(kind, "the last line's own work"), "is_used": True}]
