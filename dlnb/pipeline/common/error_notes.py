"""Notes that tell where in a run the user's error came from. The error itself stays as it was."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from dlnb.core.errors import Error, user_frames, with_notes
from dlnb.pipeline.common.devices import is_out_of_memory

_PREFIX = "dlnb: "


def locate(error: BaseException, place: str) -> None:
    """The first place named for an error is the most exact, and stays."""
    if isinstance(error, Exception) and not notes(error):
        error.add_note(f"{_PREFIX}raised {place}.")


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
            f"{_PREFIX}out of memory. To hold fewer activations, use {more}, recompute 'always', the "
            "schedule '1f1b', precision 'bf16' or a smaller batch. If the weights don't fit, use more "
            "devices, or a balance that gives this stage fewer layers."
        )
        traceback.clear_frames(error.__traceback__)  # Or the traceback would keep the memory.


def notes(error: BaseException) -> list[str]:
    return [note for note in getattr(error, "__notes__", []) if note.startswith(_PREFIX)]


def report(error: BaseException, with_frames: bool) -> str:
    """For the view. A background run has no cell to show its traceback in."""
    if isinstance(error, Error):
        return with_notes(str(error), error)
    frames = user_frames(error.__traceback__) if with_frames else None
    return "".join(traceback.format_exception(type(error), error, frames, chain=False)).strip()
