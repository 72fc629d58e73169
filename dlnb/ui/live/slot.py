"""A view's replaceable output in a cell. labextension/src/lab/slots.ts reads the metadata that is written here."""

import secrets
import threading
from collections.abc import Iterator
from typing import Any

from dlnb.core.interrupts import deferred, interrupt_safe
from dlnb.ui import notebook
from dlnb.ui.drawing import markup
from dlnb.ui.live import clear_output
from dlnb.ui.live.clear_output import BLANK, WIDGET

Bundle = dict[str, str]

_WAIT_BEFORE_SHOWING = 2.0  # Seconds.
_VERSION = 1  # Of the metadata, which is saved with the notebook.


class Slot:
    """An output that the first `show` adds to the cell, and that each later `show` replaces.

    A widget can't be drawn without its kernel. So it comes after a static copy, which it hides while it works, and a
    notebook that is saved meanwhile reopens with the copy. They are two outputs, since Jupyter would show only the
    widget of an output that had both.
    """

    def __init__(self) -> None:
        self._id, self._lock = secrets.token_hex(16), threading.RLock()
        self._static, self._widget_output = _Output(self._id), _Output(f"{self._id}-widget")
        self._widget: Any = None
        self._box: Any = None

    @property
    def cover(self) -> str:
        """HTML for the widget to hold, which hides the copy."""
        return markup.cover(self._id)

    @property
    def was_cleared(self) -> bool:
        watcher = clear_output.watcher_of(notebook.shell())
        return bool(watcher and watcher.was_cleared(self._id))

    def show(self, bundle: Bundle, live: bool = False) -> None:
        """A `live` output comes back after `clear_output`, and is marked as disconnected when its kernel ends."""
        with self._lock:
            self._show(bundle, live, None)

    def show_widget(self, widget: Any, copy: Bundle) -> None:
        """Shows `widget`, and its static `copy`, until the next `show`. The widget must contain `cover`."""
        with self._lock:
            self._show({**copy, "text/html": markup.copy(self._id, copy["text/html"])}, True, widget)

    def refresh(self, copy: Bundle) -> None:
        with self._lock:
            if self._widget is not None:
                self.show_widget(self._widget, copy)

    def clear(self) -> None:
        if self._static.is_shown:
            self.show(BLANK)

    @interrupt_safe
    def waiting(self, text: str) -> Iterator[None]:
        """Shows `text` if the work inside takes long enough for the user to wonder."""
        timer = threading.Timer(
            _WAIT_BEFORE_SHOWING, self.show, [{"text/plain": text, "text/html": markup.small(text)}, True]
        )
        timer.name = "dlnb-waiting"
        try:
            with deferred():
                timer.start()
            yield
        finally:
            timer.cancel()
            timer.join()
            self.clear()

    def _show(self, bundle: Bundle, live: bool, widget: Any) -> None:
        watcher = clear_output.watcher_of(notebook.shell())
        if live and not self._static.is_shown and watcher and watcher.is_captured():
            import ipywidgets

            # An Output widget can't replace one of its outputs. It can hold a widget, whose content changes.
            self._box = ipywidgets.VBox([ipywidgets.HTML()])
        if self._box is not None:
            self._box.children[0].value = bundle.get("text/html", "")
            self._box.children = [self._box.children[0], *([] if widget is None else [widget])]
            self._static.show({**_view_of(self._box)[0], "text/plain": bundle["text/plain"]}, live)
        else:
            self._static.show(bundle, live)
            if widget is not self._widget:
                data, metadata = (BLANK, {}) if widget is None else _view_of(widget)
                self._widget_output.show(data, widget is not None, metadata)
        self._widget = widget


class Footer:
    """An output that dlnb adds at the end of the cell that is about to run, such as a badge.

    After clear_output(wait=True), a new output would erase the user's last one. So this updates an earlier blank one.
    """

    def __init__(self) -> None:
        self._id, self._watcher = secrets.token_hex(16), clear_output.watcher_of(notebook.shell())
        if self._watcher:
            self._watcher.add_footer(self._id)

    def show(self, bundle: Bundle) -> None:
        from IPython.display import display

        if self._watcher and self._watcher.has_footer(self._id):
            display(bundle, raw=True, display_id=self._id, update=True)
        else:
            display(bundle, raw=True)


class _Output:
    def __init__(self, name: str) -> None:
        self._name, self._revision = name, 0

    @property
    def is_shown(self) -> bool:
        return self._revision > 0

    def show(self, data: dict[str, Any], live: bool, metadata: dict[str, Any] | None = None) -> None:
        from IPython.display import display

        with deferred():  # After an interrupt here, later calls would update an output that never appeared.
            update, self._revision = self.is_shown, self._revision + 1
            # A reloaded page has forgotten the display's id. The Lab extension finds the output by this.
            about = {"version": _VERSION, "id": self._name, "revision": self._revision, "live": live}
            display(data, raw=True, metadata={**(metadata or {}), "dlnb": about}, display_id=self._name, update=update)


def _view_of(widget: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """A widget's output and metadata, with no text for viewers that lack widgets: they show the copy."""
    own: Any = getattr(widget, "_repr_mimebundle_", dict)()  # In Colab, anywidget's metadata says how to draw it.
    view = {"version_major": 2, "version_minor": 0, "model_id": widget.model_id}
    return {**BLANK, WIDGET: view}, own[1] if isinstance(own, tuple) else {}
