"""Compares runs, and words their settings."""

import numbers
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch.optim import Optimizer

from dlnb.core.lines import format_table
from dlnb.core.units import format_count
from dlnb.pipeline import view
from dlnb.pipeline.training.records import Record

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_NOT_COMPARED = {
    "name",
    "steps",
    "progress",
    "background",
    "save",
    "save_every",
    "resume",
    "check",
    "callbacks",
    "metrics",
}


def settings_of(arguments: dict[str, Any]) -> dict[str, str]:
    return {name: _text(value) for name, value in arguments.items() if name not in _NOT_COMPARED}


def optimizer_settings(optimizer: Optimizer) -> dict[str, str]:
    found = {"optimizer": type(optimizer).__name__}
    for name in ("lr", "weight_decay", "momentum", "betas", "eps"):
        values = [group.get(f"initial_{name}", group.get(name)) for group in optimizer.param_groups]
        found[name] = ", ".join(dict.fromkeys(map(_text, values)))
    return found


def _text(value: Any) -> str:
    if value is None or isinstance(value, str | numbers.Number):
        return "" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)
    if isinstance(value, tuple | list) and all(isinstance(item, str | numbers.Number) for item in value[:9]):
        return f"({', '.join(map(_text, value[:9]))})"
    kind = getattr(value, "__name__", type(value).__name__)
    if hasattr(value, "parameters") and (count := sum(weight.numel() for weight in value.parameters())):
        return f"{kind}, {format_count(count)} weights"
    return f"{kind}, batches of {size}" if isinstance(size := getattr(value, "batch_size", None), int) else kind


class Comparison:
    """Runs side by side: their curves, the settings in which they differ, and each one's best result."""

    def __init__(self, records: Sequence[Record]) -> None:
        names = dict.fromkeys(name for record in records for name in record.settings)
        differing = [name for name in names if len({each.settings.get(name) for each in records} - {None}) > 1]
        self._table = [["run", "status", "steps", "best result", *differing]]
        for each in records:
            settings = (each.settings.get(name, "") for name in differing)
            self._table.append([each.name, each.status, f"{each.history.step:,}", each.best(), *settings])
        # A page has room for more rows than columns.
        header, *rows = self._table if len(records) > len(differing) + 2 else map(list, zip(*self._table, strict=True))
        self._board = view.compared(header, rows, [(each.name, each.history.restored()) for each in records])

    def plot(self) -> "Figure":
        """The runs' curves, as a matplotlib Figure."""
        return self._board.figure()

    def __repr__(self) -> str:
        return "\n".join(format_table(self._table))

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        return view.bundle(self._board) | {"text/plain": repr(self)}
