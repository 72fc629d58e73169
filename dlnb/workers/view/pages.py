"""A cluster, and a list of them, as text and as HTML."""

import time
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from dlnb.core.lines import columns
from dlnb.core.units import format_dollars, format_moment, format_size, format_span, plural
from dlnb.ui import markup

if TYPE_CHECKING:
    from dlnb.workers.cluster_status import Condition, WorkerCondition

_COLUMNS = ("name", "state", "workers", "per hour", "spent", "ends by")
_DISKS = "stopped disks"


def what(condition: "Condition") -> str:
    record = condition.record
    if not record.cloud:
        return plural(len(record.places), "local worker" if record.provider == "local" else "SSH host")
    order = record.cloud.order
    kind = f"{order.count} \N{MULTIPLICATION SIGN} {order.type}{' spot' * order.spot}" if order.count else "none"
    return f"{kind} in {record.cloud.region}"


def summary(condition: "Condition") -> str:
    cost = f", {format_dollars(condition.hourly)} an hour" if condition.hourly else ""
    cost += f", {_disks(condition)} for disks" if condition.monthly else ""
    return f"<cluster {condition.record.name}: {what(condition)}, {condition.state}{cost}>"


def page(condition: "Condition", state: str | None = None) -> str:
    parts = [markup.heading(condition.record.name, state or condition.state, what(condition))]
    if condition.record.cloud:
        parts.append(markup.figures(_money(condition)))
    if condition.workers:
        header = ("worker", "host", "state", "CPU", "memory", "GPU")
        parts.append(markup.table(header, (_row(index, each) for index, each in enumerate(condition.workers))))
    parts += [markup.note(each.why, True) for each in condition.workers if each.why]
    if condition.jobs:
        parts.append(markup.table(("job", "what", "status"), [list(map(str, job)) for job in condition.jobs[-8:]]))
    if any(title == "%gpipe" for _, title, _ in condition.jobs):
        parts.append(markup.small(f"dlnb.last_run({condition.record.name!r}) shows the running or last %gpipe job."))
    if condition.holds:
        numbers = ", ".join(map(str, condition.holds))
        parts.append(markup.note(f"Results of job {numbers} are only on the workers. job.wait() fetches them.", True))
    if condition.holds_files:
        parts.append(markup.small("Files that calls write stay on the workers until cluster.get or terminate."))
    if condition.warned:
        parts.append(markup.note(f"Work is being stopped, since {condition.warned}.", True))
    return markup.result("".join(parts))


def _money(condition: "Condition") -> list[tuple[str, str]]:
    if condition.is_over:
        return [("spent", _spent(condition))] if condition.state == "terminated" else []
    items = [("per hour", format_dollars(condition.hourly))] * bool(condition.running)
    items += [(_DISKS, _disks(condition))] * bool(condition.stopped)
    items.append(("spent so far", _spent(condition)))
    if condition.idle_for is not None:
        items.append(("idle", f"{format_span(condition.idle_for)} of {format_span(condition.record.ec2.idle)}"))
    left = f"{format_moment(condition.deadline)}, in {format_span(condition.deadline - time.time())}"
    return [*items, ("ends by", left)] if condition.deadline and condition.running else items


def _disks(condition: "Condition") -> str:
    return "price unknown" if condition.monthly is None else f"{format_dollars(condition.monthly)} a month"


def _spent(condition: "Condition") -> str:
    is_bound = condition.spent is not None and any(each.instance.why or each.instance.ran for each in condition.workers)
    return "at most " * is_bound + format_dollars(condition.spent)


def _row(index: int, worker: "WorkerCondition") -> list[str]:
    place, use = worker.place, worker.use
    cpu, memory = (plural(place.cpus, "core"), format_size(place.memory)) if place.cpus else ("", "")
    models = Counter(each["name"] for each in place.gpus)
    gpu = ", ".join(f"{count} \N{MULTIPLICATION SIGN} {name}" for name, count in models.items())
    if use and place.cpus:
        cpu, memory = f"{use['cpu']:.0%} of {cpu}", f"{format_size(use['memory'])} of {memory}"
        busy, held = ([each[name] for each in use["gpus"] if each[name] is not None] for name in ("use", "memory"))
        gpu += (f", {sum(busy) / len(busy):.0%} busy" if busy else "") + (f", {format_size(sum(held))}" if held else "")
    return [str(index), place.host or "this machine", worker.state, cpu, memory, gpu or ("none" if place.cpus else "")]


def listing(conditions: Sequence["Condition"]) -> tuple[str, str]:
    """As text and as HTML."""
    if not conditions:
        return "No cluster is up.", markup.result(markup.small("No cluster is up."))
    header, rows = [*_COLUMNS], [_line(each) for each in conditions]
    if any(each.stopped for each in conditions):
        header.append(_DISKS)
        rows = [[*row, _disks(each) if each.stopped else ""] for row, each in zip(rows, conditions, strict=True)]
    hints = [
        f"{each.record.name} keeps its results on its disks. Terminating it fetches them first, and ends the cost."
        for each in conditions
        if each.stopped and each.record.is_kept
    ]
    html = markup.table(header, rows) + "".join(map(markup.small, hints))
    return "\n".join([*columns([header, *rows]), *hints]), markup.result(html)


def _line(condition: "Condition") -> list[str]:
    cloud = condition.record.cloud
    money = ["", "", ""]
    if cloud and cloud.order.count and not condition.is_over:
        end = format_moment(condition.deadline) if condition.deadline else "unknown"
        money = [format_dollars(condition.hourly), _spent(condition), end if condition.running else ""]
    return [condition.record.name, condition.state, what(condition), *money]
