"""Shows a recording as live charts, and draws the badges and comparisons."""

import linecache
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from dlnb.core.units import plural
from dlnb.profiler.findings.evidence import Finding, cards
from dlnb.profiler.report import summary, tuning_report
from dlnb.profiler.report.table import Table
from dlnb.profiler.store.history import History
from dlnb.profiler.store.records import PHASES, Record, Sample, Steps
from dlnb.ui import notebook
from dlnb.ui.drawing import markup
from dlnb.ui.drawing.board import BLUE, GREEN, GREY, ORANGE, PURPLE, RED, Board, Chart, Line, TimeAxis
from dlnb.ui.drawing.series import Series
from dlnb.ui.live.live_view import Live
from dlnb.ui.live.slot import Footer
from dlnb.ui.live.stop_button import Background

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PHASES = dict(zip(PHASES, (RED, BLUE, ORANGE, GREEN, GREY), strict=True))
_COLOURS = (BLUE, ORANGE, GREEN, PURPLE, RED, GREY)
_IO_CURVES = {"read": "disk read", "written": "disk written", "received": "network in", "sent": "network out"}
_CURVES = {"cpu", "memory", "use", "allocated", "reserved", *_IO_CURVES}
_POINTS = 256


class View:
    def __init__(self, progress: Any) -> None:
        self.is_shown = bool(progress)
        self._live = Live(ProfileBoard(), progress, slower=4)

    def open(self, stop: Callable[[], None] | None = None) -> None:
        """A monitor passes `stop`, for its stop button, since interrupting a cell doesn't end it."""
        next_steps = [("This shows the recording, even if the kernel was killed:", "%dperf last")]
        background = Background(stop, "%dperf off stops it") if stop else None
        self._live.open([], background, listed=self.is_shown, next_steps=next_steps)

    def show(self, records: list[Record], findings: list[Finding] | None) -> None:
        self._live.emit((records, findings))

    def close(self) -> None:
        self._live.close()

    def figure(self) -> "Figure":
        return self._live.figure()

    def bundle(self) -> dict[str, str]:
        return self._live.bundle()


class ProfileBoard(Board):
    def __init__(self) -> None:
        self._history = History()
        self._findings: list[Finding] = []
        self._series: dict[str, Series] = defaultdict(lambda: Series(_POINTS))
        self._cpu_span = 0.0  # The seconds that the latest sample of the CPU covers.

    def apply(self, event: tuple[list[Record], list[Finding] | None]) -> None:
        records, findings = event
        self._findings = self._findings if findings is None else findings
        for record in records:
            self._history.add(record)
            if isinstance(record, Sample):
                self._add_sample(record)
            elif isinstance(record, Steps) and record.steps:
                mean = record.seconds / record.steps
                self._series["step"].add(record.end, mean, mean, max(mean, record.longest))
                for name, seconds in zip(PHASES, record.phases, strict=True):
                    self._series[name].add(record.end, seconds / record.steps)

    def _add_sample(self, sample: Sample) -> None:
        values = dict(sample.values)
        if "cpu" in values:
            before, self._cpu_span = self._cpu_span, sample.end - sample.start
            # The extra sample at a cell's end can be shorter than a tick of the CPU clock, and would then show 0.
            if self._cpu_span < before / 2:
                del values["cpu"]
        for name, value in values.items():
            if name.rpartition(".")[2] in _CURVES:
                self._series[name].add(sample.end, value, *sample.range(name))

    def top(self) -> str:
        history = self._history
        parts = [
            markup.heading(
                "dperf", "tuning" if tuning_report.is_running(history) else history.status, summary.subtitle(history)
            )
        ]
        parts += [markup.figures(summary.figures(history))]
        parts += [markup.note(text, warning=True) for text in summary.warnings(history)]
        parts += [
            markup.shares([(_PHASES[name], share, name, words) for name, share, words in summary.phases(history)])
        ]
        parts += [markup.finding(each.kind, each.evidence, each.advice) for each in self._findings]
        parts += [markup.note(verdict, warning=False)] if (verdict := summary.verdict(history, self._findings)) else []
        for piece in tuning_report.pieces(history):
            parts += [markup.table(piece.header, piece.rows) if isinstance(piece, Table) else markup.advice(piece)]
        return "".join(parts)

    def charts(self) -> list[Chart]:
        axis = TimeAxis(self._history.end, tuple(self._history.marks)[-100:])
        charts = []
        for title, unit, curves in self._layout():
            lines = tuple(Line(name, colour, self._series[key]) for key, name, colour in curves if key in self._series)
            charts += [Chart(title, "time", lines, percent=unit == "%", unit=unit, wide=True, axis=axis)] * bool(lines)
        return charts

    def figure(self) -> "Figure":
        from dlnb.ui.drawing import figure

        return figure.draw([chart for chart in self.charts() if self._history.seconds >= 0.3], None)

    def bottom(self) -> str:
        history = self._history
        by_core = history.by_core(latest=history.status == "running")
        parts = [markup.meters(f"{plural(len(by_core), 'core')}, with other programs", by_core)] if by_core else []
        for table in summary.tables(history):
            parts += [markup.table(table.header, table.rows), markup.small(table.caption) if table.caption else ""]
        return "".join(parts + [markup.small(text) for text in summary.notes(history)])

    def bar(self) -> tuple[str, int, int | None, str]:
        words = [f"{name} {value}" for name, value in summary.figures(self._history) if name in ("CPU", "peak memory")]
        return "dperf", self._history.total.steps, None, ", ".join(words + [each.kind for each in self._findings[:1]])

    def text(self) -> str:
        return summary.text(self._history, self._findings)

    def _layout(self) -> Iterator[tuple[str, str, list[tuple[str, str, str]]]]:
        """Each chart's title and unit, and the key, name and colour of its curves."""
        history, shown = self._history, cards(self._history)
        phases = [(name, name, colour) for name, colour in _PHASES.items()] if summary.phases(history) else []
        yield "step time", "s", [("step", "whole", PURPLE), *phases]
        yield "CPU, in cores", "", [("cpu", "CPU", BLUE)]
        yield "memory", "B", [("memory", "memory", GREEN)]
        first = zip(history.facts.get("ranks", ()), _COLOURS, strict=False)  # The table lists the other ranks too.
        ranks = [(key, key.replace("rank", "rank "), colour) for key, colour in first]
        for title, unit, name in [("CPU, in cores", "", "cpu"), ("memory", "B", "memory"), ("GPU use", "%", "use")]:
            yield f"workers' {title}", unit, [(f"{key}.{name}", label, colour) for key, label, colour in ranks]
        labelled = [(card["key"], card["label"], _COLOURS[n % len(_COLOURS)]) for n, card in enumerate(shown)]
        yield "GPU use", "%", [(f"{key}.use", label, colour) for key, label, colour in labelled]
        if len(shown) == 1:
            kinds = [("memory", "in use", BLUE), ("reserved", "reserved", ORANGE), ("allocated", "allocated", GREEN)]
            yield "GPU memory", "B", [(f"{shown[0]['key']}.{key}", name, colour) for key, name, colour in kinds]
        else:
            yield "GPU memory", "B", [(f"{key}.memory", label, colour) for key, label, colour in labelled]
        # The notebook's own traffic stays below this rate, and is not worth a chart.
        if any((history.highest(key) or 0) > 2e5 for key in _IO_CURVES):
            flows = zip(_IO_CURVES.items(), _COLOURS, strict=False)
            yield "disk, and the machine's network", "B/s", [(key, name, colour) for (key, name), colour in flows]


class Badge:
    """A cell's time, peak memory and worst finding. It is made before the cell runs, and shown after it."""

    def __init__(self) -> None:
        self._footer = Footer()

    def show(self, history: History, findings: list[Finding]) -> None:
        worst = findings[0] if findings else Finding("", "", "")
        html = markup.badge(
            summary.brief(history), worst.kind, f"{worst.evidence}\n{worst.advice}", worst.kind == "out-of-memory"
        )
        self._footer.show({"text/plain": f"dperf: {summary.one_line(history, findings)}", "text/html": html})


def cell_number(filename: str) -> int | None:
    """The number of the cell whose code IPython has compiled under this name."""
    describe = getattr(getattr(notebook.shell(), "compile", None), "format_code_name", None)  # Since IPython 8.
    number = re.search(r"In ?\[(\d+)\]|^<ipython-input-(\d+)", str((describe and describe(filename)) or filename))
    if number:
        return int(number[1] or number[2])
    return _cell_with_the_text_of(filename) if "ipykernel_" in filename and not describe else None


def _cell_with_the_text_of(filename: str) -> int | None:
    """IPython 7, which Colab has, keeps no record of a file's cell."""
    text, history = "".join(linecache.getlines(filename)).strip(), getattr(notebook.shell(), "history_manager", None)
    cells = enumerate(zip(history.input_hist_raw, history.input_hist_parsed, strict=False)) if text and history else ()
    found = [number for number, (typed, python) in cells if typed.rstrip().endswith(text) or python.strip() == text]
    return max(found, default=None)


def notebook_and_kernel() -> tuple[str, str]:
    """The notebook's path as VS Code or Jupyter's server tells it, and the kernel's name. Either may be empty."""
    path = os.environ.get("JPY_SESSION_NAME", "")  # A script that a cell starts inherits it.
    if not notebook.in_notebook():
        return path, ""
    return str(notebook.shell().user_ns.get("__vsc_ipynb_file__", path)), notebook.connection_file()


def comparison(headline: str, table: Table) -> str:
    return markup.result(markup.figures([("after", headline)]) + markup.table(table.header, table.rows))


def compared(seconds: dict[str, tuple[float, float]]) -> "Figure":
    from dlnb.ui.drawing import figure

    parts = [(name, _PHASES.get(name, PURPLE), times) for name, times in seconds.items()]
    return figure.stacked("time" if "time" in seconds else "step time", ["before", "after"], parts)
