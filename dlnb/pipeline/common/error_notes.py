"""Adds notes to the user's errors that say where in a run they were raised. Their type and message stay."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from dlnb.core.errors import Error, user_frames, with_notes
from dlnb.machine.memory import is_out_of_memory


class _Place(str):
    """A note that says where an error was raised."""


def locate(error: BaseException, place: str) -> None:
    """Notes `place` on `error`, unless it has a place already: the innermost one is the most exact."""
    if isinstance(error, Exception) and _Place not in map(type, getattr(error, "__notes__", ())):
        error.add_note(_Place(f"dlnb: raised {place}."))


@contextmanager
def located(place: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        locate(error, place)
        raise


def advise(error: BaseException, chunks: int | None = None) -> None:
    if is_out_of_memory(error):
        more = f"more chunks than {chunks}" if chunks else "more chunks"
        error.add_note(
            f"dlnb: out of memory. To hold fewer activations, use {more}, recompute 'always', the "
            "schedule '1f1b', half precision or a smaller batch. If the weights don't fit, use more "
            "devices, or a balance that gives this stage fewer layers."
        )
        traceback.clear_frames(error.__traceback__)  # Otherwise the frames would keep their tensors alive.


def report(error: BaseException, with_frames: bool) -> str:
    """The error as the view shows it. A background run has no cell for a traceback, so it asks for the frames."""
    if isinstance(error, Error):
        return with_notes(str(error), error)
    frames = user_frames(error.__traceback__) if with_frames else None
    return "".join(traceback.format_exception(type(error), error, frames, chain=False)).strip()
