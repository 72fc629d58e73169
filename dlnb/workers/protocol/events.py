"""What work with a cluster tells whoever shows it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from dlnb.core.events import Noted


class Stage(NamedTuple):
    """What is being waited for."""

    text: str
    size: int | None = None  # Bytes that will move.
    prints: bool = False  # It has output of its own, so only a notebook shows it, for the Stop button.


class Moved(NamedTuple):
    size: int


class Logged(NamedTuple):
    """A line of a worker's set-up."""

    worker: int
    text: str


class Printed(NamedTuple):
    stream: str
    text: str


Event = Stage | Moved | Logged | Printed | Noted
Emit = Callable[[Event], None]


def ignore(event: Event) -> None:
    pass


def first_few(names: Sequence[str]) -> str:
    """The first few of what may be thousands."""
    return ", ".join(names[:5]) + (f" and {len(names) - 5:,} more" if len(names) > 5 else "")
