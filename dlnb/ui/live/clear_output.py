"""Brings a live view back after `clear_output`.

Jupyter can only clear the whole of an output area: a cell's, or an Output widget's. So this module reads what the
kernel sends, as a front end does, and sends a view's outputs again when a clear has taken them.
"""

import os
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from dlnb.core.interrupts import deferred
from dlnb.ui.live.output_backup import OutputBackup

WIDGET = "application/vnd.jupyter.widget-view+json"
BLANK = {"text/plain": ""}
_ADDING = ("stream", "display_data", "execute_result", "error")
_WATCHED = (*_ADDING, "update_display_data", "clear_output", "comm_msg", "execute_input", "status")
# A widget is slow to draw, and would flicker. So after two clears within _FREQUENT seconds its static copy is shown
# alone, until there has been no clear for _QUIET seconds.
_FREQUENT, _QUIET = 2.0, 10.0


@dataclass
class _Output:
    content: dict[str, Any]  # The content of its latest message.
    cleared: bool = False
    withheld: bool = False  # It is a widget, and is shown as blank for now.
    missed: bool = False  # An Output widget swallowed its latest update.

    @property
    def is_live(self) -> bool:
        return bool(self.content["metadata"]["dlnb"]["live"])

    @property
    def shown(self) -> dict[str, Any]:
        return {**self.content, "data": BLANK} if self.withheld else self.content


@dataclass
class _Area:
    is_cell: bool
    outputs: dict[str, _Output] = field(default_factory=dict)
    waits: bool = False  # After clear_output(wait=True), until the next output.
    cleared_at: float = float("-inf")
    footer: str = ""  # The display id of the cell's `Footer`, if it has one.


class OutputWatcher:
    """Replaces the kernel's `session.send`, through which every thread's messages leave."""

    def __init__(self, shell: Any) -> None:
        self._shell, self._backup = shell, OutputBackup(shell)
        self._send: Callable[..., Any] = shell.kernel.session.send
        self._pid, self._lock = os.getpid(), threading.RLock()
        self._areas: dict[str, _Area] = {}  # By the id of the cell's request, or of the Output widget.
        self._capturing = _capturing_now()  # For each Output widget in a `with`, the request that it captures.

    def __call__(
        self, stream: Any, msg_or_type: Any, content: Any = None, parent: Any = None, *more: Any, **keywords: Any
    ) -> Any:
        def send() -> Any:
            return self._send(stream, msg_or_type, content, parent, *more, **keywords)

        kind, body, request = msg_or_type, content, parent or {}
        if isinstance(whole := msg_or_type, dict):
            kind, body, request = whole["header"]["msg_type"], whole["content"], whole["parent_header"]
        # A forked process may have inherited the lock while it was held.
        if kind not in _WATCHED or not isinstance(body, dict) or os.getpid() != self._pid:
            return send()
        header = request.get("header", request)
        if kind == "comm_msg":
            sent = send()
            if isinstance(data := body.get("data"), dict) and data.get("method") == "update":
                self._capture(body["comm_id"], data.get("state", {}), header)
            return sent
        with self._lock:
            if kind == "execute_input":
                self._backup.forget_cell(request)
            elif kind == "status":
                if body.get("execution_state") == "idle":
                    self._request_ended(header)
            elif kind == "clear_output":
                return self._clear(header, bool(body.get("wait")), send)
            elif kind == "update_display_data":
                return self._update(header, body, send)
            else:
                self._add(header, body)
            return send()

    def is_captured(self) -> bool:
        """Whether an Output widget captures the running cell's output."""
        with self._lock:
            return self._header().get("msg_id") in self._capturing.values()

    def was_cleared(self, output: str) -> bool:
        with self._lock:
            return any(area.outputs[output].cleared for area in self._areas.values() if output in area.outputs)

    def add_footer(self, output: str) -> None:
        """From now on, a blank output with this id goes before each clear_output(wait=True) of the running cell."""
        with self._lock:
            self._areas.setdefault(self._header().get("msg_id", ""), _Area(True)).footer = output

    def has_footer(self, output: str) -> bool:
        with self._lock:
            return any(area.footer == output and area.waits for area in self._areas.values())

    def _header(self) -> dict[str, Any]:
        header: dict[str, Any] = self._shell.get_parent().get("header", {})
        return header

    def _key(self, header: dict[str, Any]) -> str:
        request: str = header.get("msg_id", "")
        return next((widget for widget, taken in reversed(self._capturing.items()) if taken == request), request)

    def _capture(self, widget: str, state: dict[str, Any], header: dict[str, Any]) -> None:
        if not isinstance(taken := state.get("msg_id"), str):
            return
        with self._lock:
            self._capturing.pop(widget, None)
            if taken:
                self._capturing[widget] = taken
            for request, area in self._areas.items():
                if request not in self._capturing.values():
                    for output in [each for each in area.outputs.values() if each.missed and not each.cleared]:
                        output.missed = False
                        self._publish("update_display_data", output.shown, header)

    def _clear(self, header: dict[str, Any], wait: bool, send: Callable[[], Any]) -> Any:
        area = self._areas.get(self._key(header))
        if area is None:
            return send()
        for name, output in area.outputs.items():
            if not (output.is_live or output.cleared):  # A view that has ended is cleared, as any output is.
                output.cleared, output.content = True, {**output.content, "data": BLANK}
                self._backup.forget(name)
        if wait and area.footer and not area.waits:
            blank = {"data": BLANK, "metadata": {}, "transient": {"display_id": area.footer}}
            self._publish("display_data", blank, header)
        with deferred():  # An interrupt between the two would lose the view.
            sent, area.waits = send(), wait
            if not wait:
                self._bring_back(area, header)
        return sent

    def _add(self, header: dict[str, Any], body: dict[str, Any]) -> None:
        key = self._key(header)
        if (area := self._areas.get(key)) and area.waits:
            with deferred():
                area.waits = False
                self._bring_back(area, header)
        if name := _slot_id(body):
            area = self._areas.setdefault(key, _Area(key == header.get("msg_id")))
            area.outputs[name] = _Output(body)
            if area.is_cell:
                self._backup.begin(name, key)
                self._backup.keep(name, body)

    def _update(self, header: dict[str, Any], body: dict[str, Any], send: Callable[[], Any]) -> Any:
        name = _slot_id(body)
        key, area = next(((key, area) for key, area in self._areas.items() if name in area.outputs), ("", None))
        if area is None:
            return send()
        output = area.outputs[name]
        if output.cleared and body["data"] != BLANK:  # A cleared slot gets new content, as after "Planning …".
            del area.outputs[name]
            self._add(header, body)
            return self._publish("display_data", body, header)
        output.content, output.withheld, output.missed = body, False, key in self._capturing.values()
        self._backup.keep(name, body)
        if time.monotonic() - area.cleared_at > _QUIET:
            self._show_widgets(area, header)
        return send()

    def _bring_back(self, area: _Area, header: dict[str, Any]) -> None:
        before, area.cleared_at = area.cleared_at, time.monotonic()
        is_frequent = area.is_cell and area.cleared_at - before < _FREQUENT
        for output in [each for each in area.outputs.values() if not each.cleared]:
            output.withheld = WIDGET in output.content["data"] and (is_frequent or output.withheld)
            self._publish("display_data", output.shown, header)

    def _show_widgets(self, area: _Area, header: dict[str, Any]) -> None:
        for output in [each for each in area.outputs.values() if each.withheld]:
            output.withheld = False
            self._publish("update_display_data", output.content, header)

    def _request_ended(self, header: dict[str, Any]) -> None:
        """When no cell runs, only the views that go on need to be remembered."""
        if area := self._areas.get(header.get("msg_id", "")):
            self._show_widgets(area, header)
        # Other requests may be answered while a cell runs.
        if header.get("msg_type") == "execute_request" and not header.get("subshell_id"):
            for area in self._areas.values():
                area.outputs = {name: each for name, each in area.outputs.items() if each.is_live or each.missed}
                area.footer = ""
            self._areas = {key: area for key, area in self._areas.items() if area.outputs}

    def _publish(self, kind: str, content: dict[str, Any], header: dict[str, Any]) -> Any:
        # `display` would deadlock: it waits for the thread that sends printed text, which waits for our lock.
        return self._send(self._shell.kernel.iopub_socket, kind, content, header, b"display_data")


_installing = threading.Lock()


def watcher_of(shell: Any) -> OutputWatcher | None:
    """The shell's watcher, installed at the first call. None for a kernel that is not built on ipykernel."""
    session = getattr(getattr(shell, "kernel", None), "session", None)
    if session is None or not hasattr(shell, "get_parent"):
        return None
    with _installing:
        if "_dlnb_output_watcher" not in vars(shell):
            session.send = shell._dlnb_output_watcher = OutputWatcher(shell)
    watcher: OutputWatcher = shell._dlnb_output_watcher
    return watcher


def _slot_id(content: dict[str, Any]) -> str:
    """The id of an output that a Slot has shown, or else ''."""
    match content:
        case {"metadata": {"dlnb": {"live": bool()}}, "transient": {"display_id": str(name)}}:
            return name
    return ""


def _capturing_now() -> dict[str, str]:
    if (module := sys.modules.get("ipywidgets.widgets.widget")) is None:
        return {}
    from ipywidgets import Output

    widgets = module._instances if hasattr(module, "_instances") else module.Widget.widgets  # Before ipywidgets 8.
    return {name: each.msg_id for name, each in list(widgets.items()) if isinstance(each, Output) and each.msg_id}
