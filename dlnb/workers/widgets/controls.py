"""Helpers for ipywidgets that the form and the panel share."""

from typing import Any

import ipywidgets as w

from dlnb.core.errors import Error, with_notes
from dlnb.ui.drawing import markup


def hide(widget: Any, hidden: bool) -> None:
    widget.layout.display = "none" if hidden else None


def row(*children: Any) -> Any:
    return w.HBox(children, layout={"flex_flow": "row wrap", "align_items": "center", "overflow": "visible"})


def close(*widgets: Any) -> None:
    """Closes widgets with their children, layouts and styles, which ipywidgets would otherwise keep forever."""
    for widget in widgets:
        widget.close()
        parts = [getattr(widget, name) for name in ("layout", "style") if hasattr(widget, name)]
        close(*getattr(widget, "children", ()), *parts)


def plain(text: str, more_html: str = "") -> dict[str, str]:
    """A MIME bundle with one line of small text."""
    return {"text/plain": text, "text/html": markup.result(markup.small(text) + more_html)}


def error_text(error: BaseException) -> str:
    first = str(error) if isinstance(error, Error) else repr(error)
    first = "The launch was called off." if isinstance(error, KeyboardInterrupt) else first
    return with_notes(first, error, " ").replace("`", "").strip()
