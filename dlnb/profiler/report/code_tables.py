"""The tables about the user's own code: its costliest lines, its loops, and what held the memory at the end."""

import functools

from dlnb.core.units import format_duration, format_size
from dlnb.profiler.findings import holders
from dlnb.profiler.report.table import Table
from dlnb.profiler.store.history import History
from dlnb.profiler.store.records import DATA, NO_STEPS, PHASES, Steps

_LINES, _HOLDERS, _LOOPS = 5, 8, 8
_ENOUGH = 0.5  # Seconds. Less time has too few samples.


def lines(history: History) -> list[Table]:
    total = sum(each.end - each.start for each in history.loops.values())
    if total < _ENOUGH:
        return []
    rows = [
        [*line, f"{sum(seconds) / total:.0%}", PHASES[seconds.index(max(seconds))] * bool(history.total.seconds)]
        for line, seconds in sorted(history.lines().items(), key=lambda each: -sum(each[1]))[:_LINES]
        if sum(seconds) > 0.02 * total
    ]
    workers = sorted(history.worker_lines().items(), key=lambda each: -each[1])[:2]
    rows += [[*line, format_duration(spent), "loader workers"] for line, spent in workers if spent > 0.1 * total]
    caption = "Sampled. A line's time includes the libraries that it calls."
    return [Table(["costliest lines", "", "time", "mostly in" * bool(history.total.seconds)], rows, caption)] * bool(
        rows
    )


def loops(history: History) -> list[Table]:
    """Only if there are several, since the figures at the top then mix them."""
    rows, steps = [], [each for each in history.steps if each.steps]
    for loop in [each for each in history.loops.values() if each.end - each.start >= _ENOUGH][-_LOOPS:]:
        own = [each for each in steps if 2 * loop.start <= each.start + each.end < 2 * loop.end]
        total = functools.reduce(Steps.merged, own[1:], NO_STEPS)  # The first also has what came before the loop.
        if total.steps > 2 and total.seconds:
            figures = [format_duration(total.seconds / total.steps), f"{total.phases[DATA] / total.seconds:.0%}"]
            rows.append([loop.place, loop.text, f"{total.steps + own[0].steps:,}", *figures])
    return [Table(["loop", "", "steps", "step", "waits for data"], rows)] * (len(rows) > 1)


def memory(history: History) -> list[Table]:
    if not (found := holders.at_the_end(history)) or not found["holders"]:
        return []
    largest = sorted(found["holders"], key=lambda row: -row["bytes"])[:_HOLDERS]
    rows = [[holders.name(row).replace("`", ""), format_size(row["bytes"]), row["contents"]] for row in largest]
    caption = "As last seen before the process ended." * bool(found.get("is_kill"))
    return [Table([f"what held {holders.place(found['device'])}", "size", ""], rows, caption)]
