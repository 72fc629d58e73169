"""Summarises a history: its figures, warnings and tables, and all of that as plain text."""

import textwrap
from collections.abc import Callable
from typing import Any

from dlnb.core.units import format_count, format_duration, format_size, plural
from dlnb.profiler.findings import holders
from dlnb.profiler.findings.evidence import Finding, cards
from dlnb.profiler.report import code_tables, tuning_report
from dlnb.profiler.report.table import Table
from dlnb.profiler.store import origin
from dlnb.profiler.store.history import History
from dlnb.profiler.store.records import CPU_PART, OPERATORS_PART, OTHER, PHASES, STEPS_PART

_UNAVAILABLE = "unavailable"


def peak_memory(history: History) -> int | None:
    peaks = [peak for name in ("memory", "peak") if (peak := history.highest(name)) is not None]
    return round(max(peaks)) if peaks else None


def subtitle(history: History) -> str:
    """What was recorded, by whom and when."""
    title = history.facts.get("title", "")
    parts = ["" if title == history.facts.get("script") else title, origin.in_words(history.facts)]
    return " · ".join(filter(None, parts))


def figures(history: History) -> list[tuple[str, str]]:
    total, live = history.total, history.status == "running"
    found = [("time", format_duration(history.seconds))]
    if total.steps and total.seconds:
        found += [("steps", f"{total.steps:,}"), ("step", format_duration(total.seconds / total.steps))]
        found += [("steps/s", format_count(total.steps / total.seconds))]
        found += [("samples/s", format_count(total.rows / total.seconds))] * bool(total.rows)
    cpu, peak, limit = history.mean("cpu"), peak_memory(history), history.facts.get("limit")
    if cpu is not None or CPU_PART in history.facts.get("unavailable", ()) or "no_sampler" in history.facts:
        cores = plural(history.facts.get("cores", 1), "core")
        found.append(("CPU", _UNAVAILABLE if cpu is None else f"{cpu:.1f} of {cores}"))
    if cpu is not None and (others := sum(history.by_core()) - cpu) > 0.25 * len(history.by_core()) > 0:
        found.append(("other programs", f"{others:.1f} cores"))
    if peak is not None or not live:
        of = f" of {format_size(limit)}" if limit else ""
        found.append(("peak memory", _UNAVAILABLE if peak is None else format_size(peak) + of))
    return found


def phases(history: History) -> list[tuple[str, float, str]]:
    """Each phase's name, its share of the time, and that share in words. Empty if the steps have no phases."""
    total, steps = history.total, history.total.steps or 1
    if total.phases[OTHER] >= total.seconds:
        return []
    return [
        (name, seconds / total.seconds, f"{seconds / total.seconds:.0%}, {format_duration(seconds / steps)}")
        for name, seconds in zip(PHASES, total.phases, strict=True)
    ]


def verdict(history: History, findings: list[Finding]) -> str:
    """The sentence to show in place of findings, if there are none."""
    if findings:
        return ""
    if history.total.steps:
        return "No finding so far." if history.status == "running" else "No finding."
    return "" if history.status == "running" else "No finding, and no training step was seen."


def warnings(history: History) -> list[str]:
    facts, found = history.facts, []
    if facts.get("unclaimed"):
        found.append("This recording doesn't name its notebook. It is the latest from an ended kernel in this folder.")
    if history.status in ("killed", "cut off"):
        held, free = history.latest("memory"), history.latest("free")
        state = ""
        if held and free is not None:
            state = f" It held {format_size(held)} then, with {format_size(free)} free."
        how = "The process was killed" if history.status == "killed" else "The recording breaks off"
        last = holders.at_the_end(history) or {}
        state += f" It was last seen at {last['at'][0]}: {last['at'][1]}" if last.get("at") else ""
        found.append(f"{how} after {format_duration(history.seconds)}.{state}")
    if facts.get("beside_a_run"):
        found.append(
            "A run was training in the background. Its steps are left out here, but its CPU and memory count. "
            "To see its steps, run %dperf alone on a line."
        )
    if "no_sampler" in facts:
        found.append(f"CPU, memory and GPU readings are unavailable: the sampler's process {facts['no_sampler']}.")
    if "unsaved" in facts:
        found.append(f"The recording can't stream to {facts['unsaved']}. Set DLNB_HOME to a folder with room.")
    return found


def notes(history: History) -> list[str]:
    facts = history.facts
    failed = facts.get("unavailable", {}) | facts.get("unhooked", {})
    failed |= {"torch's GPU memory": facts["no_torch_memory"]} if "no_torch_memory" in facts else {}
    failed |= {"Lines of code": facts["no_lines"]} if "no_lines" in facts else {}
    for values in (*(each.values for each in history.loops.values()), facts, facts.get("out_of_memory", {})):
        failed |= {"What holds the memory": values["no_snapshot"]} if "no_snapshot" in values else {}
    found = [f"{name}: {_UNAVAILABLE} ({reason})." for name, reason in failed.items()]
    if facts.get("no_gpu"):
        found.append(f"GPU: {_UNAVAILABLE}, since {facts['no_gpu']}.")
    elif facts.get("cards") and facts.get("visible") == {}:
        found.append("GPU: CUDA_VISIBLE_DEVICES shows none.")
    lacks_ops = facts.get("asked_ops") and "ops" not in facts and history.status != "running"
    if lacks_ops and STEPS_PART not in failed and OPERATORS_PART not in failed:
        found.append("No operators were timed, since no torch loop reached its third step.")
    return found


def tables(history: History) -> list[Table]:
    found = [*code_tables.memory(history), *code_tables.loops(history), *code_tables.lines(history)]
    found += [_gpus(history)] if cards(history) else []
    found += [_workers(history)] if history.facts.get("ranks") else []
    if len(stages := history.facts.get("stages") or []) > 1:
        rows = [[str(n), each["device"], format_duration(each["seconds"])] for n, each in enumerate(stages, 1)]
        found.append(Table(["stage", "device", "work in a step"], rows))
    if ops := history.facts.get("ops"):
        time = "GPU time" if ops["on_gpu"] else "time"
        for key, title, caption in [
            ("operators", "operator", f"From {plural(ops['steps'], 'step')} under torch.profiler."),
            ("modules", "module", "Forward passes, without the modules inside."),
        ]:
            rows = [[name, f"{round(calls, 1):,g}", format_duration(seconds)] for name, calls, seconds in ops[key]]
            found += [Table([title, "calls in a step", f"{time} in a step"], rows, caption)] * bool(rows)
    return found


def _workers(history: History) -> Table:
    places = history.facts["ranks"]  # Where each rank runs, by its key in the samples.

    def column(read: Callable[[str], float | None], name: str, form: Callable[[float], str]) -> list[str]:
        return ["" if (value := read(f"{key}.{name}")) is None else form(value) for key in places]

    found = {
        "rank": [key.removeprefix("rank") for key in places],
        "on": list(places.values()),
        "mean CPU": column(history.mean, "cpu", "{:.1f} cores".format),
        "peak memory": column(history.highest, "memory", format_size),
        "mean GPU": column(history.mean, "use", "{:.0%}".format),
        "peak GPU memory": column(history.highest, "gpu_memory", format_size),
    }
    totals = [history.facts.get("rank_steps", {}).get(key, [0]) for key in places]
    found["steps"] = [f"{steps:,}" if steps else "" for steps, *_ in totals]
    found["step"] = [format_duration(sum(spent) / steps) if steps else "" for steps, *spent in totals]
    found["waits for data"] = [f"{spent[0] / sum(spent):.0%}" if steps else "" for steps, *spent in totals]
    found = {title: cells for title, cells in found.items() if any(cells)}
    rows = list(map(list, zip(*found.values(), strict=True)))
    return Table(list(found), rows, "At the top, the steps are one rank's, and the other figures this kernel's.")


def _gpus(history: History) -> Table:
    level = history.latest if history.status == "running" else history.highest
    typical = history.latest if history.status == "running" else history.mean

    def row(card: dict[str, Any]) -> list[str]:
        def cell(read: Callable[[str], float | None], name: str, form: Callable[[float], str], none: str = "") -> str:
            value = read(f"{card['key']}.{name}")
            return form(value) if value is not None else none or _UNAVAILABLE

        total = f" of {format_size(card['memory'])}" if card["memory"] else ""
        slowed = {name: history.mean(f"{card['key']}.{name}") for name in ("hot", "braked", "capped")}
        reasons = [f"{name} {share:.0%}" for name, share in slowed.items() if share]
        return [
            f"{card['label']} {card['name']}",
            cell(typical, "use", "{:.0%}".format),
            "shared with RAM" if card["shared"] else cell(level, "memory", lambda size: format_size(size) + total),
            cell(level, "own", format_size, "unknown"),
            " / ".join(cell(level, name, format_size, "-") for name in ("allocated", "reserved")),
            cell(typical, "power", "{:.0f} W".format),
            cell(level, "temperature", "{:.0f} °C".format),
            _UNAVAILABLE if slowed["hot"] is None else ", ".join(reasons) or "no",
        ]

    header = ["GPU", "use", "memory", "this work's", "torch allocated / reserved", "power", "heat", "throttled"]
    return Table(header, list(map(row, cards(history))))


def brief(history: History) -> list[str]:
    peak = peak_memory(history)
    return [format_duration(history.seconds), *([] if peak is None else [f"peak {format_size(peak)}"])]


def one_line(history: History, findings: list[Finding]) -> str:
    shown = [f"{name} {value}" for name, value in figures(history) if name not in ("steps/s", "samples/s")]
    for card in cards(history):
        use = history.mean(f"{card['key']}.use")
        shown += [f"{card['label']} {use:.0%}"] if use else []
    return " · ".join([*shown, *(f"{finding.kind}: {finding.evidence}" for finding in findings[:1])])


def text(history: History, findings: list[Finding]) -> str:
    lines = [f"dperf {history.status}: {', '.join(f'{name} {value}' for name, value in figures(history))}"]
    lines += [f"Recorded by {words}."] if (words := origin.in_words(history.facts)) else []
    lines += warnings(history)
    lines += ["; ".join(f"{name} {words}" for name, _, words in shares)] if (shares := phases(history)) else []
    lines += [f"{finding.kind}: {finding.evidence}\n{textwrap.indent(finding.advice, '  ')}" for finding in findings]
    lines += filter(None, [verdict(history, findings)])
    for piece in tuning_report.pieces(history):
        lines += ["", *piece.lines()] if isinstance(piece, Table) else [piece]
    for table in tables(history):
        lines += ["", *table.lines()]
    return "\n".join([*lines, *notes(history)])
