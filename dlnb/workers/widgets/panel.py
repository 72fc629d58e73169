"""A cluster's live panel: each worker's state, use and log, the spend, Extend and Terminate."""

import contextlib
import re
import threading
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from functools import partial

import ipywidgets as w

from dlnb.core.errors import Error
from dlnb.core.events import Noted
from dlnb.core.interrupts import in_main_thread
from dlnb.core.lines import final_lines
from dlnb.ui import notebook
from dlnb.ui.drawing import markup
from dlnb.ui.live.slot import Slot
from dlnb.workers.cluster import Cluster, being_launched
from dlnb.workers.cluster_status import ClusterStatus
from dlnb.workers.protocol.events import Emit, Event, Logged
from dlnb.workers.view import pages
from dlnb.workers.view.progress import StageProgress
from dlnb.workers.widgets.controls import close, error_text, hide, plain, row

_COPY_EVERY = 30.0  # Seconds.
_panels: weakref.WeakValueDictionary[str, "Panel"] = weakref.WeakValueDictionary()


class Panel:
    def __init__(
        self, name: str, slot: Slot, replace: Callable[[dict[str, str]], None], cluster: Cluster | None = None
    ) -> None:
        """`slot` shows the panel, or a widget that holds it.

        `replace` gets the static output that takes its place, when the cluster has ended or has a newer panel.
        """
        self._name, self._replace, self._cluster = name, replace, cluster
        self._slot, self._copied, self._next_copy = slot, "", 0.0
        self._waiting, self._notes = StageProgress(), deque[Noted]()
        self._logs: defaultdict[int, deque[str]] = defaultdict(lambda: deque(maxlen=200))
        self._superseded, self._changed = False, threading.Event()
        if earlier := _panels.get(name):  # Only the newest panel of a cluster keeps polling.
            earlier._superseded = True
            earlier._changed.set()
        _panels[name] = self
        self._busy, self._cancelling = "", False
        self._page, self._status, self._log = w.HTML(), w.HTML(), w.HTML()
        style = {"description_width": "initial"}
        self._worker = w.Dropdown(description="Log of", layout={"width": "170px"}, style=style)
        self._by = w.Text("1h", description="by", layout={"width": "90px"}, style=style)
        self._extend, self._terminate = w.Button(description="Extend"), w.Button(description="Terminate")
        self._sure = w.Button(description="Yes, terminate", button_style="danger")
        self._keep = w.Button(description="Keep it")
        self._force = w.Button(description="Terminate, and lose the results", button_style="danger")
        self._force.layout.width, self._refresh = "auto", w.Button(description="Refresh")
        # Such a page only gets what a click's own handler changes, so all work is done there.
        self._is_by_hand, self._is_stuck = notebook.drops_late_updates(), False
        hide(self._refresh, not self._is_by_hand)
        self._controls = row(self._extend, self._by, self._terminate, self._force, self._refresh)
        self._question = row(w.HTML("Running work is cancelled. Results are fetched first."), self._sure, self._keep)
        cover = w.HTML(slot.cover, layout={"display": "none"})
        parts = [cover, self._page, self._status, self._controls, self._question, self._worker, self._log]
        self.widget = w.VBox(parts, layout={"max_width": "780px"}).add_class("dlnb-panel")
        self._ask(False)
        self._extend.on_click(lambda _: self._do("extending", lambda emit: self._live._extend(self._by.value, emit)))
        self._terminate.on_click(lambda _: self._ask(True))
        self._keep.on_click(lambda _: self._ask(False))
        self._sure.on_click(lambda _: self._end())
        self._force.on_click(lambda _: self._do("terminating", partial(self._live._terminate, fetch=False)))
        self._refresh.on_click(lambda _: self._watch())
        self._worker.observe(lambda _: self._changed.set(), "value")
        self._draw(cluster._status(ask=False) if cluster else None)

    @property
    def _live(self) -> Cluster:
        assert self._cluster
        return self._cluster

    def watch(self) -> None:
        if self._is_by_hand:
            self._watch()
        else:
            threading.Thread(target=self._watch, name="dlnb-panel", daemon=True).start()

    def launch(self, start: Callable[[Emit], Cluster], done: Callable[[Cluster | None, str], None]) -> None:
        """Runs `start` in the background. `done` gets the cluster, or None and the reason."""

        def work(emit: Emit) -> None:
            try:
                self._cluster = start(emit)
            except BaseException as error:
                done(None, error_text(error))
            else:
                if self._cancelling:  # The cancel came too late for the launch to notice.
                    self._cancelling = False
                    self._cluster._terminate(emit)
                done(self._cluster, "")

        self._do("launching", work)
        if not self._is_by_hand:
            self.watch()

    def _ask(self, asking: bool) -> None:
        hide(self._question, not asking)
        hide(self._controls, asking)

    def _end(self) -> None:
        self._ask(False)
        if self._busy == "launching":
            self._cancelling = True
        else:
            self._do("terminating", self._live._terminate)

    def _do(self, doing: str, action: Callable[[Emit], None]) -> None:
        def work() -> None:
            try:
                action(self._emit)
            except Exception as error:
                self._notes.append(Noted(error_text(error), warning=True))
                self._is_stuck |= getattr(error, "_left_unfetched", False)
            finally:
                self._busy = ""
                self._changed.set()

        if not self._busy:
            self._busy, self._waiting = doing, StageProgress()
            self._notes.clear()
            self._changed.set()
            if self._is_by_hand:
                self._draw(None if doing == "launching" else self._live._status(ask=False))
                work()
                self._watch()
            else:
                threading.Thread(target=work, name="dlnb-panel-work", daemon=True).start()

    def _emit(self, event: Event) -> None:
        if self._cancelling:
            self._cancelling = False
            raise KeyboardInterrupt  # The launch undoes itself, as at an interrupt.
        if isinstance(event, Noted):
            self._notes.append(event)
        elif isinstance(event, Logged):
            self._logs[event.worker].append(event.text + "\n")
        else:
            self._waiting.apply(event)
        if self._is_by_hand and in_main_thread() and self._waiting.stage.text:
            self._status.value = markup.result(self._noted() + self._waiting.html())

    def _watch(self) -> None:
        last = None
        try:
            if last := self._draw_until_the_end():
                self._replace(last)
        finally:
            if last != {}:
                close(self.widget)

    def _draw_until_the_end(self) -> dict[str, str] | None:
        """Returns the final static output, or None after a failed launch, since the form then comes back.

        A panel that is refreshed by hand is drawn once, and returns an empty output while it stays.
        """
        while True:
            self._changed.clear()
            busy = self._busy
            if not (busy or self._cluster):
                return None
            if self._superseded and not busy:
                return plain(f"This view has stopped. A newer one shows {self._name}.", self._noted())
            cluster = self._cluster or being_launched(self._name)
            status = cluster._status(ask=not busy) if cluster else None
            self._draw(status)
            if status and status.is_over and not (busy or self._busy):
                html = pages.page(status) + markup.result(self._noted()) + self._log.value
                return {"text/plain": pages.summary(status), "text/html": html}
            if self._is_by_hand:
                return {}
            self._changed.wait(0.5 if busy else 2)

    def _noted(self) -> str:
        return "".join(markup.note(each.text.replace("`", ""), each.warning) for each in self._notes.copy())

    def _draw(self, status: ClusterStatus | None) -> None:
        busy, over = self._busy, bool(status and status.is_over)
        starting = markup.result(markup.heading(self._name, "launching", ""))
        state = busy if busy not in ("", "extending") else None
        self._page.value = pages.page(status, state) if status else starting
        waiting = self._waiting.html() if busy and self._waiting.stage.text else ""
        self._status.value = markup.result(self._noted() + waiting)
        self._extend.disabled, self._terminate.disabled = bool(busy), busy not in ("", "launching")
        hide(self._force, bool(busy) or not self._is_stuck)
        for widget in (self._extend, self._by):
            hide(widget, not (status and status.record.cloud))
        options = tuple((f"worker {index}", index) for index in range(len(status.workers) if status else 0))
        if options != tuple(self._worker.options):
            self._worker.options = options
            self._worker.value = 0 if options else None
        if not over and (text := self._log_of(self._worker.value or 0, status)):
            self._log.value = markup.code(text, height=160)
        hide(self._worker, not self._log.value)
        self._keep_copy(status)

    def _keep_copy(self, status: ClusterStatus | None) -> None:
        """Updates the static copy that a saved notebook shows. Rarely, since each update marks it as unsaved."""
        jobs = [job[-1] for job in status.jobs] if status else []
        news = f"{self._busy} {status and status.state} {jobs} {self._noted()}"
        if news != self._copied or time.monotonic() >= self._next_copy:
            self._copied, self._next_copy = news, time.monotonic() + _COPY_EVERY
            line = f"%load_ext dlnb\n%ec2 attach {self._name}"
            next_steps = markup.next_steps([("This attaches to the cluster again, if it still exists:", line)])
            html = self._page.value + markup.result(self._noted() + next_steps)
            self.copy = {"text/plain": pages.summary(status) if status else self._name, "text/html": html}
            self._slot.refresh(self.copy)

    def _log_of(self, index: int, status: ClusterStatus | None) -> str:
        """The log of a worker's latest job, or of its set-up if no job has begun."""
        text = "".join(self._logs[index].copy())
        begun = [number for number, _, state in status.jobs if state != "queued"] if status else []
        if begun and status and status.workers[index].state not in ("lost", "ended", "stopped"):
            with contextlib.suppress(Error):
                text = f"job {begun[-1]}\n" + self._live._job(begun[-1])._tail(index)
        elif self._log.value and self._busy not in ("", "launching"):
            return ""
        return final_lines(re.sub(r"\x1b\[[0-9;]*[A-Za-z]", "", text).rstrip())  # Without colour codes.
