"""Describes what `tune` has tried, and ends with the lines to paste."""

from collections.abc import Iterator
from typing import Any

from dlnb.core.units import format_duration
from dlnb.profiler.findings.evidence import code
from dlnb.profiler.report.table import Table
from dlnb.profiler.store.history import History


def is_running(history: History) -> bool:
    return bool(history.facts.get("tuning", {}).get("trying"))


def pieces(history: History) -> Iterator[Table | str]:
    if not (state := history.facts.get("tuning")):
        return
    if "skipped" in state:
        yield f"No change was tried, since {state['skipped']}."
        return
    if trials := state["trials"]:
        yield Table(["change", "a step is", "99% interval", "result"], list(map(_row, trials)))
    if state["trying"]:
        limit = format_duration(state["seconds"])
        yield f"Trying {state['trying']}. The trials end within {limit}, or when you interrupt the cell."
        return
    if any("no time" in each["note"] for each in trials):
        yield f"For more time, give --tune={max(3, round(3 * state['seconds'] / 60))}min."
    for number, best in enumerate(state["best"]):
        result = "The result stays the same." if best["same_result"] else "The result changes."
        gain = f"{best['speedup']:.2f}x as fast ({_interval(best)})"
        lead = "Faster still, with fewer bits" if number else "Best combination"
        yield " ".join(filter(None, [f"{lead}: {gain}. {result}", best["note"], "Paste this before the loop:"]))
        yield code(best["code"].splitlines())
    if not state["best"] and any("speedup" in each for each in trials):
        yield "Nothing that was tried helps, beyond the noise."


def _row(trial: dict[str, Any]) -> list[str]:
    if "speedup" not in trial:
        return [trial["change"], "", "", trial["note"]]
    is_slower = trial["interval"][1] < 1
    gain = f"{trial['speedup']:.2f}x as fast" if trial["helps"] else "slower" if is_slower else "not clearly faster"
    return [trial["change"], gain, _interval(trial), f"{'The same.' * trial['same_result']} {trial['note']}".strip()]


def _interval(trial: dict[str, Any]) -> str:
    return "{:.2f} to {:.2f}".format(*trial["interval"])
