"""The table and the timeline of a run's stages: what the plan predicted, beside what was measured."""

from collections import deque
from itertools import groupby
from statistics import median

from dlnb.core import events
from dlnb.core.events import Span, idle_share
from dlnb.core.units import format_count, format_duration, format_size, plural
from dlnb.ui.drawing.board import Gantt

_MOST_SPANS = 600


class StageTable:
    def __init__(self, run: events.Started) -> None:
        self._stages, self._forecast = run.stages, run.forecast
        self._lanes = len({stage.lane for stage in run.stages})
        self._ranks = run.ranks
        self._timed: events.Timed | None = None
        self._recent: deque[tuple[float, float]] = deque(maxlen=15)  # Seconds and idle shares.
        self._memory: tuple[int, ...] = ()

    def apply(self, event: events.Timed | events.Weighed) -> None:
        if isinstance(event, events.Weighed):
            if not self._memory:
                self._recent.clear()  # That was the first step, which warms up.
            self._memory = event.memory
        else:
            self._timed = event
            self._recent.append((event.seconds, self._idle(event.spans)))

    def gantt(self, predicted: bool) -> Gantt | None:
        if predicted and self._forecast:
            title, spans = "predicted timeline", self._forecast.spans
        elif self._timed:
            title, spans = f"timeline of step {self._timed.step:,}", self._timed.spans
        else:
            return None
        title += f": {format_duration(max(span.end for span in spans))}, {self._idle(spans):.0%} idle"
        rows = [f"stage {stages_of(self._stages, row % self._lanes)}" for row in range(self._rows(spans))]
        if self._ranks:
            rows = [f"rank {rank}: {row}" for rank, row in zip(self._ranks, rows, strict=False)]
        return Gantt(title, tuple(rows), _coarsen(tuple(span._replace(stage=self._row(span)) for span in spans)))

    def _row(self, span: Span) -> int:
        replica, stage = divmod(span.stage, len(self._stages))
        return replica * self._lanes + self._stages[stage].lane

    def _rows(self, spans: tuple[Span, ...]) -> int:
        return self._lanes * (1 + max(span.stage for span in spans) // len(self._stages))

    def _idle(self, spans: tuple[Span, ...]) -> float:
        return idle_share(spans, self._rows(spans))

    def speed_note(self) -> list[str]:
        if not (self._forecast and self._recent):
            return []
        seconds, idle = map(median, zip(*self._recent, strict=True))
        measured = f"A typical step takes {format_duration(seconds)} and is {idle:.0%} idle."
        planned = f"{format_duration(self._forecast.seconds)} and {self._forecast.idle:.0%}"
        return [f"{measured} The plan predicted {planned}."]

    def table(self) -> tuple[list[str], list[tuple[str, ...]]]:
        stages, predicted = self._stages, self._forecast.memory if self._forecast else ()
        columns = {
            "stage": [str(number + 1) for number in range(len(stages))],
            "device": [stage.device for stage in stages],
            "layers": list(map(_layers, stages)),
            "parameters": [format_count(stage.parameters) for stage in stages],
            "memory": list(map(format_size, self._memory)),
            "predicted" if self._memory else "predicted memory": list(map(format_size, predicted)),
        }
        columns = {name: cells for name, cells in columns.items() if cells}
        return list(columns), list(zip(*columns.values(), strict=True))

    def lines(self) -> list[str]:
        header, rows = self.table()
        sizes = (", ".join(f"{name} {cell}" for name, cell in zip(header[3:], row[3:], strict=True)) for row in rows)
        return [f"stage {row[0]} on {row[1]}: {row[2]} ({size})" for row, size in zip(rows, sizes, strict=True)]


def stages_of(stages: tuple[events.StageSummary, ...], lane: int) -> str:
    return ", ".join(str(number) for number, stage in enumerate(stages, 1) if stage.lane == lane)


def _layers(stage: events.StageSummary) -> str:
    runs = [(name, len(list(group))) for name, group in groupby(stage.layers)]
    names = [name if count == 1 else f"{count} \N{MULTIPLICATION SIGN} {name}" for name, count in runs]
    text = ", ".join(names)
    if len(names) > 8:
        text = f"{', '.join(names[:4])} … {', '.join(names[-2:])} ({plural(len(stage.layers), 'layer')})"
    return f"from {stage.first}: {text}" if stage.first else text


def _coarsen(spans: tuple[Span, ...]) -> tuple[Span, ...]:
    """If there are more spans than a screen can show, merges neighbours, in the colour of the longest."""
    size = -(-len(spans) // _MOST_SPANS)
    if size == 1:
        return spans
    merged = []
    for _, group in groupby(sorted(spans, key=lambda span: (span.stage, span.start)), lambda span: span.stage):
        row = list(group)
        for start in range(0, len(row), size):
            part = row[start : start + size]
            longest = max(part, key=lambda span: span.end - span.start)
            merged.append(longest._replace(start=part[0].start, end=part[-1].end))
    return tuple(merged)
