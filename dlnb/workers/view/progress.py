"""Shows the events of one operation: what is waited for, bytes moved, what the workers print, and notes."""

import sys
import threading
import time
from types import TracebackType
from typing import Any

from dlnb.core.errors import Error
from dlnb.core.events import Noted
from dlnb.core.interrupts import InterruptSafe, deferred, in_main_thread
from dlnb.core.lines import BarPadder
from dlnb.core.units import format_duration, format_size
from dlnb.ui import notebook
from dlnb.ui.drawing import markup
from dlnb.ui.live.slot import Slot
from dlnb.ui.live.stop_button import StopButton
from dlnb.workers.protocol.events import Cleared, Emit, Event, Logged, Moved, Pictured, Printed, Stage

_QUICK = 0.5  # Seconds. A stage that ends sooner is never shown.
_LONG = 2.0  # The delay for a stage that prints, since the display would split its output.


class StageProgress:
    """The current stage of an operation, and how far it has come."""

    def __init__(self) -> None:
        self.stage, self.moved, self.since, self.line = Stage(""), 0, time.monotonic(), ""

    def apply(self, event: Event) -> None:
        if isinstance(event, Stage):
            self.stage, self.moved, self.since, self.line = event, 0, time.monotonic(), ""
        elif isinstance(event, Moved):
            self.moved += event.size
        elif isinstance(event, Logged):
            self.line = f"worker {event.worker}: {event.text}"

    def text(self) -> str:
        seconds = time.monotonic() - self.since
        if not self.stage.size:
            return f"{self.stage.text}… {format_duration(seconds) if seconds >= 1 else ''}".strip()
        rate = format_size(self.moved / max(seconds, 1e-3))
        return f"{self.stage.text}: {format_size(self.moved)} of {format_size(self.stage.size)}, {rate}/s"

    def bar(self) -> tuple[str, int, int | None, str]:
        return "workers", 0, None, self.text()

    def html(self) -> str:
        bar = markup.progress(self.moved / self.stage.size, "running") if self.stage.size else ""
        return markup.small(self.text()) + bar + (markup.small(self.line[:200]) if self.line else "")


class Showing(InterruptSafe[Emit]):
    _stop_button: StopButton  # Made with the first stage that is shown.

    def __init__(self) -> None:
        self._waiting, self._slot = StageProgress(), Slot()
        self._in_notebook = notebook.in_notebook()
        self._stoppable = self._in_notebook and in_main_thread()
        self._over = threading.Event()
        self._painter = threading.Thread(target=self._paint, name="dlnb-view", daemon=True)
        self._padders = {"stdout": BarPadder(), "stderr": BarPadder()}
        self._written: Stage | None = None
        self._pictures: dict[str | None, Slot] = {}

    def _enter(self) -> Emit:
        return self._emit

    def _exit(self, kind: Any, error: BaseException | None, trace: TracebackType | None) -> None:
        self._over.set()
        if self._painter.ident:
            with deferred():
                self._painter.join()
                self._stop_button.close()
                self._slot.clear()
                self._erase()
        if isinstance(error, Error | KeyboardInterrupt):
            error.__traceback__ = None  # The message is enough, and dlnb's frames would bury the user's.

    def _emit(self, event: Event) -> None:
        if isinstance(event, Printed):
            if event.text:
                getattr(sys, event.stream).write(self._padders[event.stream](event.text))
                if not self._in_notebook:  # A notebook flushes in batches, which a flood of output needs.
                    getattr(sys, event.stream).flush()
        elif isinstance(event, Pictured):
            slot = self._pictures.get(event.name, Slot()) if event.update else Slot()
            slot.show({"text/plain": "<A picture, which only a notebook shows>", event.kind: event.image})
            self._pictures |= {event.name: slot} if event.name else {}
        elif isinstance(event, Cleared):
            notebook.shell().display_pub.clear_output(event.wait)
        elif isinstance(event, Noted):
            self._erase()
            note(event)
        else:
            self._waiting.apply(event)
            if isinstance(event, Stage) and not self._painter.ident and (self._stoppable or not event.prints):
                with deferred():
                    self._stop_button = StopButton()
                    self._painter.start()

    def _paint(self) -> None:
        while not self._over.wait(_QUICK):
            waiting = self._waiting
            if waiting.stage.prints and not (self._stoppable and time.monotonic() - waiting.since > _LONG):
                if self._written:
                    self._slot.clear()
                    self._erase()
                self._written = None
                continue
            if self._in_notebook:
                self._stop_button.update(waiting.bar)
                html = markup.result(self._stop_button.html() + waiting.html())
                self._slot.show({"text/plain": waiting.text(), "text/html": html}, live=True)
            elif sys.stderr.isatty():
                print(f"\r\x1b[K{waiting.text()}", end="", file=sys.stderr, flush=True)
            elif self._written is not waiting.stage:
                print(f"{waiting.stage.text}...", file=sys.stderr, flush=True)
            self._written = waiting.stage

    def _erase(self) -> None:
        if self._written and not self._in_notebook and sys.stderr.isatty():
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)


def note(event: Noted) -> None:
    text = event.text.replace("`", "")
    if notebook.in_notebook():
        Slot().show({"text/plain": text, "text/html": markup.result(markup.note(text, event.warning))})
    else:
        print(text, file=sys.stderr, flush=True)
