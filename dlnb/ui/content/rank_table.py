"""The table of a distributed run's processes: what each uses, and what they have printed."""

from dlnb.core import events
from dlnb.core.lines import final_lines
from dlnb.core.units import format_size
from dlnb.ui.content.stage_table import stages_of
from dlnb.ui.drawing import markup

_MOST_TEXT = 20_000  # Characters.


class RankTable:
    def __init__(self) -> None:
        self._printed, self._cut = "", False
        self.start(events.Started("", "", (), None, None))

    def start(self, run: events.Started) -> None:
        lanes = len({stage.lane for stage in run.stages})
        self._stages = {rank: stages_of(run.stages, place % lanes) for place, rank in enumerate(run.ranks)}
        self._now: dict[int, events.Use] = {}
        self._overall: dict[int, tuple[int, events.Use]] = {}  # How many readings, their means and their peaks.

    def apply(self, event: events.Used | events.Printed) -> None:
        if isinstance(event, events.Printed):
            self._printed += event.text
            if len(self._printed) > _MOST_TEXT:
                self._printed, self._cut = self._printed[-_MOST_TEXT:], True
            return
        for use in event.ranks:
            count, so_far = self._overall.get(use.rank, (0, use))
            self._now[use.rank], self._overall[use.rank] = use, (count + 1, _merged(so_far, count, use))

    def html(self, ended: bool) -> str:
        header, rows = self._table(ended)
        parts = [markup.table(header, rows)] if rows else []
        if self._printed:
            title = "The end of what the ranks printed" if self._cut else "Printed by the ranks"
            parts += [markup.small(title), markup.code(self._output(), height=160)]
        return "".join(parts)

    def lines(self, ended: bool) -> list[str]:
        header, rows = self._table(ended)
        uses = (", ".join(map(" ".join, zip(header[2:], row[2:], strict=True))) for row in rows)
        found = [f"rank {row[0]} on {row[1]}: {use}" for row, use in zip(rows, uses, strict=True)]
        return found + self._output().splitlines()

    def _output(self) -> str:
        return final_lines(self._printed.partition("\n")[2] if self._cut else self._printed).rstrip("\n")

    def _table(self, ended: bool) -> tuple[list[str], list[tuple[str, ...]]]:
        ranks = sorted(self._now.keys() & self._stages.keys())
        uses = [self._overall[rank][1] if ended else self._now[rank] for rank in ranks]
        mean, peak = ("mean ", "peak ") if ended else ("", "")
        columns = {
            "rank": [str(use.rank) for use in uses],
            "device": [use.place for use in uses],
            "stage": [self._stages[use.rank] for use in uses],
            f"{mean}CPU": [f"{use.cores:.0%}" for use in uses],
            f"{peak}RAM": [format_size(use.memory) for use in uses],
        }
        if any(use.gpu is not None for use in uses):
            columns[f"{mean}GPU"] = ["" if use.gpu is None else f"{use.gpu:.0%}" for use in uses]
            columns[f"{peak}GPU memory"] = [format_size(use.gpu_memory) if use.gpu_memory else "" for use in uses]
        return list(columns), list(zip(*columns.values(), strict=True))


def _merged(so_far: events.Use, count: int, use: events.Use) -> events.Use:
    return use._replace(
        cores=(so_far.cores * count + use.cores) / (count + 1),
        memory=max(so_far.memory, use.memory),
        gpu=so_far.gpu if use.gpu is None else ((so_far.gpu or 0) * count + use.gpu) / (count + 1),
        gpu_memory=max(so_far.gpu_memory or 0, use.gpu_memory or 0),
    )
