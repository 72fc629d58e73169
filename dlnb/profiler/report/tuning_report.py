"""Describes what `tune` has tried, and ends with the lines to paste."""

import re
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
        where = ", or where its comments say" * bool(re.search("# (In|Give|On|Call) ", best["code"]))
        lead = "Faster still, with fewer bits" if number else "Best combination"
        yield " ".join(filter(None, [f"{lead}: {gain}. {result}", best["note"], f"Paste this before the loop{where}:"]))
        yield code(best["code"].splitlines())
    if not state["best"] and any(map(_is_noisy, trials)):
        yield "The machine was too noisy to tell whether anything helps. Try again when nothing else runs."
    elif not state["best"] and any("speedup" in each for each in trials):
        yield "Nothing that was tried helps, beyond the noise."


def _row(trial: dict[str, Any]) -> list[str]:
    if "speedup" not in trial:
        return [trial["change"], "", "", trial["note"]]
    is_slower = trial["interval"][1] < 1
    gain = f"{trial['speedup']:.2f}x as fast" if trial["helps"] else "slower" if is_slower else "not clearly faster"
    gain = "too noisy to tell" if _is_noisy(trial) else gain
    return [trial["change"], gain, _interval(trial), f"{'The same.' * trial['same_result']} {trial['note']}".strip()]


def _is_noisy(trial: dict[str, Any]) -> bool:
    return "interval" in trial and not trial["helps"] and trial["interval"][1] > 1.3


def _interval(trial: dict[str, Any]) -> str:
    return "{:.2f} to {:.2f}".format(*trial["interval"])
