"""A live view's Stop button, and its line in the side panel."""

import os
import secrets
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from dlnb.core import run_registry
from dlnb.core.errors import Notice
from dlnb.core.interrupts import in_main_thread
from dlnb.ui import notebook
from dlnb.ui.drawing import markup

_POST_INTERVAL = 1.0  # Seconds between two posts.
Description = tuple[str, int, int | None, str]  # A title, how much is done, of how much, and a few words.
_MOST_ENDED = 20  # Runs that the side panel keeps.
_ended: deque[run_registry.Entry] = deque()


class Background(NamedTuple):
    """How to stop work in a background thread, which an interrupt doesn't reach."""

    stop: Callable[[], object]
    hint: str  # How to stop it without the button.


class StopButton:
    """Lists a run with the server, and acts on Stop. Create it in the thread that starts the work, in a notebook."""

    def __init__(self, background: Background | None = None) -> None:
        self._background, self._due = background, 0.0
        self._stopping: threading.Thread | None = None
        self._registry = run_registry.inherited() if notebook.in_notebook() else None
        how = "ask" if background else "interrupt" if in_main_thread() else ""
        kernel, cell = (notebook.connection_file(), notebook.prompt_number()) if self._registry else ("", None)
        self._entry = run_registry.Entry(kernel, how, os.getpid(), secrets.token_hex(8), cell)

    def html(self) -> str:
        if not self._entry.stop:
            return ""
        hint = self._background.hint if self._background else "Interrupt the kernel to stop"
        return markup.stop(self._entry.id if self._registry else "", hint)

    def update(self, describe: Callable[[], Description]) -> None:
        if not self._registry:
            return
        entry = self._entry
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + _POST_INTERVAL
            entry.title, entry.done, entry.total, entry.words = describe()
            self._registry.post(entry)
        if (
            self._background
            and not (self._stopping and self._stopping.is_alive())
            and self._registry.take_request(entry)
        ):
            # `stop` gets a thread of its own, since it may wait for the thread that is calling this.
            self._stopping = threading.Thread(target=_stop, args=(self._background,), name="dlnb-stop", daemon=True)
            self._stopping.start()

    def close(self, status: str = "", describe: Callable[[], Description] | None = None) -> None:
        """With a `status`, the run stays in the side panel."""
        entry = self._entry
        if self._registry and status and describe:
            entry.title, entry.done, entry.total, entry.words = describe()
            entry.stop, entry.ended = "", status
            self._registry.post(entry)
            _ended.append(entry)
            if len(_ended) > _MOST_ENDED:
                self._registry.remove(_ended.popleft())
        elif self._registry:
            self._registry.remove(entry)
        self._registry = self._background = None


def _stop(background: Background) -> None:
    try:
        background.stop()
    except Exception as error:
        warnings.warn(f"Stop did not work: {error}", Notice, stacklevel=1)
