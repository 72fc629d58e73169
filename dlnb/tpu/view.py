"""Shows a check and its reports, and a converted model's training."""

import math
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from dlnb.core import events
from dlnb.core.errors import Notice, one_line
from dlnb.core.interrupts import interrupt_safe
from dlnb.core.units import format_duration, format_size, plural
from dlnb.ui.content.training import TrainingBoard
from dlnb.ui.drawing import markup
from dlnb.ui.drawing.board import BLUE, GREY, RED, Board
from dlnb.ui.live.live_view import Live

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from dlnb.tpu.report import Report


class CheckBoard(Board):
    def __init__(self, model: str) -> None:
        self._model, self._status, self._doing = model, "running", "Starting"
        self._reports: list[Report] = []
        self._start = time.monotonic()

    def apply(self, event: "str | Report | events.Ended") -> None:
        """A string says what the check is doing now."""
        if isinstance(event, str):
            self._doing = event
        elif isinstance(event, events.Ended):
            self._status = event.status
        else:
            self._reports.append(event)

    def top(self) -> str:
        if self._status == "finished":
            return _html(self._reports)
        return markup.heading("tpu", self._status, self._model) + markup.small(self._progress())

    def figure(self) -> "Figure":
        from dlnb.ui.drawing import figure

        return figure.blank(1)

    def bottom(self) -> str:
        return ""

    def bar(self) -> tuple[str, int, int | None, str]:
        return "tpu", len(self._reports), None, self._doing

    def text(self) -> str:
        return text(self._reports) if self._status == "finished" else f"tpu {self._status}: {self._progress()}"

    def _progress(self) -> str:
        return f"{self._doing}, after {time.monotonic() - self._start:.0f} s"


def checking(model: str, progress: Any) -> AbstractContextManager[Live]:
    return _open(Live(CheckBoard(model), progress), [])


class Notes:
    """Says each note only once, in the open view. With no view, a note that affects the result becomes a warning."""

    def __init__(self) -> None:
        self.emit: events.Emit | None = None
        self._said: set[str] = set()

    def add(self, words: str, warning: bool) -> None:
        if words not in self._said:
            self._said.add(words)
            if self.emit:
                self.emit(events.Noted(words, warning))
            elif warning:
                warnings.warn(words, Notice, stacklevel=2)


@interrupt_safe
def training(started: events.Started, verbose: Any, notes: Notes) -> Iterator[events.Emit]:
    live = Live(TrainingBoard(), verbose if verbose == "plain" else bool(verbose))
    notes.emit = live.emit if verbose else None
    try:
        with _open(live, [started]):
            yield live.emit
    finally:
        notes.emit = None


@interrupt_safe
def _open(live: Live, first: list[Any]) -> Iterator[Live]:
    status, words, start = "finished", "", time.monotonic()
    try:
        live.open(first)
        yield live
    except KeyboardInterrupt:
        status = "interrupted"
        raise
    except BaseException as error:
        status, words = "failed", one_line(error)
        raise
    finally:
        live.emit(events.Ended(status, time.monotonic() - start, words))
        live.close()


def verdict(report: "Report") -> str:
    if report.fits is not None:
        return "compiles and fits" if report.fits else "doesn't fit"
    return "is not checked" if report.compiles is None else "doesn't compile"


def bundle(reports: Sequence["Report"], shown: Live | None, plain: str) -> dict[str, str]:
    if shown and shown.is_in_this_cell:
        return {"text/plain": plain}
    return {"text/plain": plain, "text/html": markup.result(_html(reports))}


def memory(reports: Sequence["Report"]) -> "Figure":
    from dlnb.ui.drawing import figure

    used = [min(each.memory_bytes or 0, each.capacity_bytes) for each in reports]
    unknown = [each.capacity_bytes if each.memory_bytes is None else 0 for each in reports]
    free = [each.capacity_bytes - sum(sizes) for each, *sizes in zip(reports, used, unknown, strict=True)]
    parts = [
        ("used", BLUE, used),
        ("free", "#85858540", free),
        ("missing", RED, [max(0, (each.memory_bytes or 0) - each.capacity_bytes) for each in reports]),
    ]
    parts = [part for part in (*parts, ("use unknown", "none", unknown)) if any(part[2])]
    rows = [each.target if each.fits is not None else f"{each.target} {verdict(each)}" for each in reports]
    drawn = figure.stacked("memory of one device", rows, parts, "B")
    if any(unknown):  # Only the capacity is known, so its bar is hatched.
        (axes,) = drawn.axes
        for bar in axes.containers[-1]:
            bar.set(hatch="//", edgecolor=GREY, linewidth=0.6 * bool(bar.get_width()))
        figure.legend(axes, list(axes.containers))
    return drawn


def text(reports: Sequence["Report"]) -> str:
    lines = []
    for report in reports:
        lines.append(f"tpu: {report.model} {verdict(report)} on {report.target}, in batches of {report.batch_size:,}")
        lines += filter(None, [", ".join(f"{name} {value}" for name, value in _figures(report).items()), report.reason])
        lines += [f"{each.kind}: {each.evidence}\n  {each.advice}" for each in report.findings]
    return "\n".join(lines)


def _figures(report: "Report") -> dict[str, str]:
    found = {}
    if report.memory_bytes is not None:
        found["memory per device"] = f"{format_size(report.memory_bytes)} of {format_size(report.capacity_bytes)}"
    if report.flops is not None and report.step_seconds is not None:
        power = min(5, int(math.log10(max(report.flops, 1) * 1.0005)) // 3)
        found["a step"] = f"{report.flops / 1000**power:.3g} {' kMGTP'[power].strip()}FLOP"
        found["step time, lower bound"] = format_duration(report.step_seconds)
    if report.compiles is None:
        found = {f"{name}, estimated": value for name, value in found.items()}
    return found | ({"largest batch": f"{report.largest_batch:,}"} if report.largest_batch else {})


def _html(reports: Sequence["Report"]) -> str:
    first = reports[0]
    about = f"{first.model}, in batches of {first.batch_size:,}"
    if len(reports) == 1:
        about += f" on {first.target} ({plural(first.devices, 'device')})"
        status = "not checked" if first.compiles is None else verdict(first)
        parts = [markup.heading("tpu", status, about)]
        if first.memory_bytes is not None:
            parts += [markup.progress(first.memory_bytes / first.capacity_bytes, status)]
        parts += [markup.figures(_figures(first).items())]
    else:
        names = list(dict.fromkeys(name for each in reports for name in _figures(each)))
        rows = [[each.target, verdict(each), *(_figures(each).get(name, "") for name in names)] for each in reports]
        parts = [markup.heading("tpu", "finished", about), markup.table(["target", "verdict", *names], rows)]
    parts += [markup.note(reason, warning=True) for reason in dict.fromkeys(each.reason for each in reports) if reason]
    for found in dict.fromkeys(each for report in reports for each in report.findings):
        on = [report.target for report in reports if found in report.findings]
        where = f"On {', '.join(on)}: " if len(on) < len(reports) else ""
        parts.append(markup.finding(found.kind, where + found.evidence, found.advice))
    return "".join(parts)


def remark(words: str) -> dict[str, str]:
    return {"text/plain": words, "text/html": markup.result(markup.small(words))}
