"""A confusion matrix as HTML. Each cell is shaded by its share of the row, so a rare class shows as clearly as any."""

from dlnb.core.events import Confusion
from dlnb.core.units import format_count
from dlnb.ui.drawing import markup
from dlnb.ui.drawing.board import BLUE, ORANGE

_CELL = "padding:2px 5px;min-width:18px;text-align:center;white-space:nowrap"


def html(confusion: Confusion, step: int) -> str:
    def label(text: object) -> str:
        return f'<th style="{_CELL};opacity:0.72;font-weight:normal">{text}</th>'

    rows = ["".join(map(label, ["true ↓", *confusion.shown, "right"]))]
    by_class = zip(confusion.shown, confusion.counts, confusion.totals, strict=True)
    for number, (true, counts, total) in enumerate(by_class):
        cells = (_cell(true, *pair, total) for pair in zip(confusion.shown, counts, strict=True))
        rows.append(label(true) + "".join(cells) + label(_share(counts[number], total) if total else ""))
    body = "".join(f'<tr style="background-color:transparent">{row}</tr>' for row in rows)
    style = "border-collapse:collapse;table-layout:auto;margin:2px 0 0;font-size:11px;color:inherit"
    shown = len(confusion.shown)
    part = f", for the {shown} most confused of {confusion.classes:,} classes" if shown < confusion.classes else ""
    caption = markup.small(f"Validation after step {step:,}{part}. Rows are true classes, and columns predicted ones.")
    return (
        f'<div class="dlnb-matrix" style="margin-top:10px"><b>confusion matrix</b>{caption}'
        f'<div style="overflow-x:auto"><table style="{style}">{body}</table></div></div>'
    )


def _share(right: int, total: int) -> str:
    """Only a class with no mistake gets 100%."""
    return f"{min(right / total, 0.99) if right < total else 1:.0%}"


def _cell(true: int, predicted: int, count: int, total: int) -> str:
    if not count:
        return f'<td style="{_CELL};opacity:0.3">·</td>'
    red, green, blue = bytes.fromhex((BLUE if true == predicted else ORANGE)[1:])
    shade = f"rgba({red},{green},{blue},{0.08 + 0.55 * (count / total) ** 0.5:.2f})"
    about = f"{count:,} of {total:,} in class {true} predicted as {predicted}"
    return f'<td title="{about}" style="{_CELL};background-color:{shade}">{format_count(count)}</td>'
