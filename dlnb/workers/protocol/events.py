"""The events that cluster operations emit, for a view to show."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from dlnb.core.events import Noted


class Stage(NamedTuple):
    """The operation has begun a new step, which the user may have to wait for."""

    text: str
    size: int | None = None  # The bytes that this step will transfer.
    prints: bool = False  # The step prints output, so only a notebook shows this event, for its Stop button.


class Moved(NamedTuple):
    size: int  # The bytes transferred since the last such event.


class Logged(NamedTuple):
    """A line of output from a worker's set-up."""

    worker: int
    text: str


class Printed(NamedTuple):
    stream: str
    text: str


class Pictured(NamedTuple):
    """A `%%remote` cell has shown a figure or an image."""

    kind: str  # The MIME type.
    image: str  # In base64, or an SVG's text.
    name: str | None  # From its `display_id`.
    update: bool  # It replaces the picture of that name.


class Cleared(NamedTuple):
    """A `%%remote` cell has called `clear_output`."""

    wait: bool


Event = Stage | Moved | Logged | Printed | Pictured | Cleared | Noted
Emit = Callable[[Event], None]


def ignore(event: Event) -> None:
    pass


def first_few(names: Sequence[str]) -> str:
    """Joins the first five names, and counts the rest."""
    return ", ".join(names[:5]) + (f" and {len(names) - 5:,} more" if len(names) > 5 else "")
