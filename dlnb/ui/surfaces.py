"""The places where a board is drawn while work runs."""

import secrets
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

from dlnb.core.interrupts import deferred
from dlnb.ui import markup, static_output
from dlnb.ui.board import Board
from dlnb.ui.frames import Frames

_PATIENCE = 2.0  # Seconds.


class Surface(Protocol):
    interval: float  # Seconds between two calls of `draw`.

    def draw(self, board: Board) -> None: ...

    def finish(self, board: Board) -> None: ...


def shell() -> Any:
    ipython = sys.modules.get("IPython")
    return ipython and ipython.get_ipython()


def in_notebook() -> bool:
    return getattr(shell(), "kernel", None) is not None


def cell_number() -> int | None:
    return shell().execution_count if in_notebook() else None


def prompt_number() -> int:
    """Of the cell that runs. IPython's own count is one ahead in some versions."""
    return len(shell().history_manager.input_hist_raw) - 1


def is_this_cell(number: int | None) -> bool:
    return number is not None and number == cell_number()


def has_widget() -> bool:
    """Not if dlnb was installed without Node."""
    return (Path(__file__).parent / "static" / "widget.js").exists()


class Slot:
    """One output of the cell, which appears when it is first shown and is replaced from then on."""

    def __init__(self) -> None:
        self._handle: Any = None
        self._id = secrets.token_hex(16)

    def show(self, content: Any) -> None:
        from IPython.display import display

        # A reloaded page has forgotten the display's id. The Lab extension finds the output by its metadata.
        how: dict[str, Any] = {"raw": isinstance(content, dict), "metadata": {"dlnb_slot": self._id}}
        if self._handle is None:
            self._handle = display(content, display_id=self._id, **how)
        else:
            self._handle.update(content, **how)

    def clear(self) -> None:
        if self._handle is not None:
            self.show({"text/plain": ""})

    @contextmanager
    def waiting(self, text: str) -> Iterator[None]:
        """Shows `text` if the work inside takes long enough for the user to wonder."""
        timer = threading.Timer(_PATIENCE, self.show, [{"text/plain": text, "text/html": markup.small(text)}])
        timer.name = "dlnb-waiting"
        try:
            with deferred():
                timer.start()
            yield
        finally:
            timer.cancel()
            timer.join()
            self.clear()


def choose(board: Board, plain: bool, slot: Slot, stop: str) -> Surface:
    """`stop` is the HTML of the Stop button."""
    if not in_notebook():
        return Terminal(board)
    return (Widget if has_widget() and not plain else Plain)(board, slot, stop)


class Widget:
    interval = 0.25

    def __init__(self, board: Board, slot: Slot, stop: str) -> None:
        from dlnb.ui.widget import LiveWidget

        self._frames = Frames()
        self._widget = LiveWidget(first=self._frames.next(board) | {"stop": stop})
        self._slot = slot
        slot.show(self._widget)

    def draw(self, board: Board) -> None:
        self._widget.send(self._frames.next(board))

    def finish(self, board: Board) -> None:
        try:
            # The button goes now: beside a cell that holds the GIL, the picture can take a minute.
            self._widget.send(self._frames.next(board) | {"stop": ""})
            # Replaced, not joined: a saved widget would show "model not found" in place of the HTML.
            self._slot.show(static_output.bundle(board, static_output.picture(board)))
        finally:
            self._widget.discard()


class Plain:
    interval = 1.0

    def __init__(self, board: Board, slot: Slot, stop: str) -> None:
        self._png, self._next_picture = "", time.perf_counter()
        self._slot, self._stop = slot, stop
        slot.show(static_output.bundle(board, "", stop))

    def draw(self, board: Board) -> None:
        if time.perf_counter() >= self._next_picture:
            start = time.thread_time()
            self._png = static_output.picture(board)
            # Drawing holds the GIL, so it gets a small share of the time.
            self._next_picture = time.perf_counter() + min(30.0, 40 * (time.thread_time() - start))
        self._slot.show(static_output.bundle(board, self._png, self._stop))

    def finish(self, board: Board) -> None:
        self._slot.show(static_output.bundle(board, static_output.picture(board)))


class Terminal:
    interval = 0.2

    def __init__(self, board: Board) -> None:
        from tqdm import tqdm

        class Bar(tqdm):  # type: ignore[type-arg]
            monitor_interval = 0  # Its thread would outlive the run.

        title, done, total, _ = board.bar()
        self._bar = Bar(desc=title, initial=done, total=total, unit="step", leave=False, disable=None)

    def draw(self, board: Board) -> None:
        _, done, _, words = board.bar()
        self._bar.set_postfix_str(words, refresh=False)
        self._bar.update(done - self._bar.n)

    def finish(self, board: Board) -> None:
        self._bar.close()
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        print(board.text().encode(encoding, "replace").decode(encoding), flush=True)
