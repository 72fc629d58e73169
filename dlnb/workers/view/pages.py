"""Formats a cluster's status, or a list of clusters, as text and as HTML."""

import time
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from dlnb.core.lines import format_table
from dlnb.core.units import format_dollars, format_moment, format_size, format_span, plural
from dlnb.ui.drawing import markup

if TYPE_CHECKING:
    from dlnb.workers.cluster_status import ClusterStatus, WorkerStatus

_COLUMNS = ("name", "state", "workers", "per hour", "spent", "ends by")
_DISKS = "stopped disks"


def what(status: "ClusterStatus") -> str:
    record = status.record
    if not record.cloud:
        return plural(len(record.places), "local worker" if record.provider == "local" else "SSH host")
    order = record.cloud.order
    kind = f"{order.count} \N{MULTIPLICATION SIGN} {order.type}{' spot' * order.spot}" if order.count else "none"
    return f"{kind} in {record.cloud.region}"


def summary(status: "ClusterStatus") -> str:
    cost = f", {format_dollars(status.hourly)} an hour" if status.hourly else ""
    cost += f", {_disks(status)} for disks" if status.monthly else ""
    return f"<cluster {status.record.name}: {what(status)}, {status.state}{cost}>"


def page(status: "ClusterStatus", state: str | None = None) -> str:
    parts = [markup.heading(status.record.name, state or status.state, what(status))]
    if status.record.cloud:
        parts.append(markup.figures(_money(status)))
    if status.workers:
        header = ("worker", "host", "state", "CPU", "memory", "GPU")
        parts.append(markup.table(header, (_row(index, each) for index, each in enumerate(status.workers))))
    parts += [markup.note(each.why, True) for each in status.workers if each.why]
    if status.jobs:
        parts.append(markup.table(("job", "what", "status"), [list(map(str, job)) for job in status.jobs[-8:]]))
    if status.has_detached_run:
        parts.append(markup.small(f"dlnb.last_run({status.record.name!r}) shows the running or last %gpipe job."))
    if status.holds:
        numbers = ", ".join(map(str, status.holds))
        parts.append(markup.note(f"Results of job {numbers} are only on the workers. job.wait() fetches them.", True))
    if status.holds_files:
        parts.append(markup.small("Files that calls write stay on the workers until cluster.get or terminate."))
    if status.warned:
        parts.append(markup.note(f"Work is being stopped, since {status.warned}.", True))
    return markup.result("".join(parts))


def _money(status: "ClusterStatus") -> list[tuple[str, str]]:
    if status.is_over:
        return [("spent", _spent(status))] if status.state == "terminated" else []
    items = [("per hour", format_dollars(status.hourly))] * bool(status.running)
    items += [(_DISKS, _disks(status))] * bool(status.stopped)
    items.append(("spent so far", _spent(status)))
    if status.idle_for is not None:
        items.append(("idle", f"{format_span(status.idle_for)} of {format_span(status.record.ec2.idle)}"))
    left = f"{format_moment(status.deadline)}, in {format_span(status.deadline - time.time())}"
    return [*items, ("ends by", left)] if status.deadline and status.running else items


def _disks(status: "ClusterStatus") -> str:
    return "price unknown" if status.monthly is None else f"{format_dollars(status.monthly)} a month"


def _spent(status: "ClusterStatus") -> str:
    is_bound = status.spent is not None and any(each.instance.why or each.instance.ran for each in status.workers)
    return "at most " * is_bound + format_dollars(status.spent)


def _row(index: int, worker: "WorkerStatus") -> list[str]:
    place, use = worker.place, worker.use
    cpu, memory = (plural(place.cpus, "core"), format_size(place.memory)) if place.cpus else ("", "")
    models = Counter(each["name"] for each in place.gpus)
    gpu = ", ".join(f"{count} \N{MULTIPLICATION SIGN} {name}" for name, count in models.items())
    if use and place.cpus:
        cpu, memory = f"{use['cpu']:.0%} of {cpu}", f"{format_size(use['memory'])} of {memory}"
        busy, held = ([each[name] for each in use["gpus"] if each[name] is not None] for name in ("use", "memory"))
        gpu += (f", {sum(busy) / len(busy):.0%} busy" if busy else "") + (f", {format_size(sum(held))}" if held else "")
    return [str(index), place.host or "this machine", worker.state, cpu, memory, gpu or ("none" if place.cpus else "")]


def listing(statuses: Sequence["ClusterStatus"], doubt: str = "") -> tuple[str, str]:
    """The table of clusters, as text and as HTML. `doubt` says why the list may be incomplete."""
    if not statuses:
        words = f"This machine knows of no cluster. {doubt}" if doubt else "No cluster is up."
        return words, markup.result(markup.small(words))
    header, rows = [*_COLUMNS], [_line(each) for each in statuses]
    if any(each.stopped for each in statuses):
        header.append(_DISKS)
        rows = [[*row, _disks(each) if each.stopped else ""] for row, each in zip(rows, statuses, strict=True)]
    hints = [
        f"{each.record.name} keeps its results on its disks. Terminating it fetches them first, and ends the cost."
        for each in statuses
        if each.stopped and each.record.exists_here
    ] + [doubt] * bool(doubt)
    html = markup.table(header, rows) + "".join(map(markup.small, hints))
    return "\n".join([*format_table([header, *rows]), *hints]), markup.result(html)


def _line(status: "ClusterStatus") -> list[str]:
    cloud = status.record.cloud
    money = ["", "", ""]
    if cloud and cloud.order.count and not status.is_over:
        end = format_moment(status.deadline) if status.deadline else "unknown"
        money = [format_dollars(status.hourly), _spent(status), end if status.running else ""]
    return [status.record.name, status.state, what(status), *money]
