"""The view of a training run."""

from collections import defaultdict, deque
from typing import TYPE_CHECKING

from dlnb.core import events
from dlnb.core.units import format_count, format_duration, format_size
from dlnb.ui.content import confusion_table
from dlnb.ui.content.rank_table import RankTable
from dlnb.ui.content.stage_table import StageTable
from dlnb.ui.drawing import markup
from dlnb.ui.drawing.board import BLUE, GREEN, ORANGE, PURPLE, Board, Chart, Gantt, Line
from dlnb.ui.drawing.series import Series

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_RATE_WINDOW = 10.0  # Seconds.


class TrainingBoard(Board):
    def __init__(self, name: str = "") -> None:
        self._name = name  # The one that the user gave.
        self._run = events.Started("", "", (), None, None)
        self._ended: events.Ended | None = None
        self._series: defaultdict[str, Series] = defaultdict(Series)
        self._latest: dict[str, float] = {}
        self._step = self._epoch = self._rows = 0
        self._elapsed = 0.0
        self._rate_window = deque([(0.0, 0, 0)], maxlen=int(_RATE_WINDOW) + 1)  # Time, step and rows, each second.
        self._stages = StageTable(self._run)
        self._ranks = RankTable()
        self._matrix = ""
        self._saved: events.Saved | None = None
        self._offloaded: events.Offloaded | None = None
        self._notes: deque[events.Noted] = deque(maxlen=12)

    def apply(self, event: events.Event) -> None:
        match event:
            case events.Stepped(step, epoch, loss, lr, rows, elapsed):
                self._add(step, {"loss": loss, "lr": lr})
                self._step, self._epoch, self._elapsed = step, epoch, elapsed
                self._rows += rows
                if elapsed - self._rate_window[-1][0] >= 1:
                    self._rate_window.append((elapsed, step, self._rows))
            case events.Validated(step, metrics, confusion):
                self._add(step, metrics)
                self._matrix = confusion_table.html(confusion, step) if confusion else ""
            case events.Restored(losses, lrs, epochs, validations):
                self._series.clear()
                self._latest.clear()
                for step, (loss, lr) in enumerate(zip(losses, lrs, strict=True), 1):
                    self._add(step, {"loss": loss, "lr": lr})
                for step, metrics in validations.items():
                    self._add(step, metrics)
                self._step, self._epoch, self._rows = len(losses), max(epochs, default=0), 0
                self._rate_window.clear()
                self._rate_window.append((0.0, self._step, 0))
            case events.Started():
                self._run, self._stages = event, StageTable(event)
                self._ranks.start(event)
            case events.Timed() | events.Weighed():
                self._stages.apply(event)
            case events.Used() | events.Printed():
                self._ranks.apply(event)
            case events.Offloaded():
                self._offloaded = event
            case events.Saved():
                self._saved = event
            case events.Noted():
                self._notes.append(event)
            case events.Ended():
                self._ended = event
                if best := event.best:  # The figures are to describe the model that the user now has.
                    self._latest = dict(best.metrics)
                    self._matrix = confusion_table.html(best.confusion, best.step) if best.confusion else ""

    def top(self) -> str:
        run, status = self._run, self._status
        parts = [markup.heading(self._title, status, run.setup)]
        if run.steps:
            parts.append(markup.progress(self._step / run.steps, status))
        parts += [markup.figures(self._progress_figures()), markup.figures(self._metrics())]
        parts += [markup.figures(self._offload_figures())] if self._offloaded else []
        parts += [markup.note(note.text, note.warning) for note in self._notes]
        if self._ended and self._ended.error:
            parts.append(markup.failure(self._ended.error))
        return "".join(parts)

    def charts(self) -> list[Chart]:
        series = self._series
        if not series["loss"]:
            return []
        lines = [Line("training", BLUE, series["loss"])]
        if series["val_loss"]:
            lines.append(Line("validation", ORANGE, series["val_loss"], dots=True))
        points = [point for line in lines for point in line.series.points()]
        # A loss that falls a hundredfold would otherwise look flat after its first steps.
        means = [mean for _, mean, _, _ in points]
        log = min(low for _, _, low, _ in points) > 0 and max(means) > 100 * min(means)
        charts = [Chart("loss", "step", tuple(lines), log=log, wide=True)]
        for name, values in series.items():
            if values and name not in ("loss", "val_loss", "lr"):
                line = Line("validation", GREEN, values, dots=True)
                charts.append(Chart(_label(name), "step", (line,), percent=name.endswith("accuracy")))
        return [*charts, Chart("learning rate", "step", (Line("rate", PURPLE, series["lr"]),))]

    def gantt(self) -> Gantt | None:
        return self._stages.gantt(predicted=self._status == "planned")

    def figure(self) -> "Figure":
        from dlnb.ui.drawing.figure import draw

        return draw(self.charts(), self.gantt())

    def bottom(self) -> str:
        stages = markup.table(*self._stages.table()) if self._run.stages else ""
        return stages + self._ranks.html(ended=self._ended is not None) + "".join(map(markup.small, self._footnotes()))

    def detail(self) -> str:
        return self._matrix

    def bar(self) -> tuple[str, int, int | None, str]:
        words = ", ".join(f"{name} {value}" for name, value in self._metrics())
        return self._title, self._step, self._run.steps, words

    def text(self) -> str:
        lines = [f"{self._title} {self._status}: {self._run.setup}"]
        lines.append(
            ", ".join(
                f"{name} {value}"
                for name, value in self._progress_figures() + self._metrics() + self._offload_figures()
            )
        )
        lines += self._stages.lines() + self._ranks.lines(ended=self._ended is not None)
        lines += [note.text for note in self._notes] + self._footnotes()
        return "\n".join([*lines, self._ended.error] if self._ended and self._ended.error else lines)

    def ending(self) -> str:
        return self._ended.status if self._ended and self.listed_as else ""

    @property
    def _title(self) -> str:
        return f"{self._run.title} {self._name}".strip()

    @property
    def _status(self) -> str:
        return self._ended.status if self._ended else "running"

    def _add(self, step: int, values: dict[str, float]) -> None:
        self._latest.update(values)
        for name, value in values.items():
            self._series[name].add(step, value)

    def _metrics(self) -> list[tuple[str, str]]:
        best = [("best step", f"{self._ended.best.step:,}")] if self._ended and self._ended.best else []
        return best + [
            (_label(name), f"{value:.1%}" if name.endswith("accuracy") else f"{value:.4g}")
            for name, value in self._latest.items()
            if name != "lr"
        ]

    def _progress_figures(self) -> list[tuple[str, str]]:
        run = self._run
        if self._status == "planned" and run.forecast:
            return [("a step", format_duration(run.forecast.seconds)), ("idle", f"{run.forecast.idle:.0%}")]
        figures = [("step", f"{self._step:,} of {run.steps:,}" if run.steps else f"{self._step:,}")]
        if self._epoch:
            figures.append(("epoch", f"{self._epoch} of {run.epochs}" if run.epochs else str(self._epoch)))
        since, step, rows = (0.0, 0, 0) if self._ended else self._rate_window[0]
        if self._rows > rows and self._elapsed > since:
            figures.append(("samples/s", format_count((self._rows - rows) / (self._elapsed - since))))
            if run.steps and not self._ended:
                left = max(0, run.steps - self._step) * (self._elapsed - since) / (self._step - step)
                figures.append(("time left", format_duration(left)))
        if self._ended:
            figures.append(("time", format_duration(self._ended.elapsed)))
        return figures

    def _offload_figures(self) -> list[tuple[str, str]]:
        if not (found := self._offloaded):
            return []
        sizes = [("in RAM", found.in_ram), ("on disk", found.on_disk), ("writes per hour", found.written_per_hour)]
        return [*((name, format_size(size)) for name, size in sizes if size), ("waiting", f"{found.waiting:.0%}")]

    def _footnotes(self) -> list[str]:
        advice = events.advice_on_waiting(self._offloaded.waiting) if self._offloaded else ""
        saved = [f"Step {self._saved.step:,} is saved in {self._saved.path}"] if self._saved else []
        return ([] if self._status == "planned" else self._stages.speed_note()) + [advice] * bool(advice) + saved


def _label(name: str) -> str:
    return name.replace("_", " ")
