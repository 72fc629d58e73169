"""Sends the pictures that a `%%remote` cell shows. It imports neither Matplotlib nor IPython, which are slow."""

import base64
import contextlib
import sys
import threading
import time
from pathlib import Path
from typing import Any

outbox: Path | None = None  # This rank's file in the current call. The connection's process sends it, and deletes it.
_showing = threading.Lock()


def show(png: bytes) -> None:
    """Returns once the picture is on its way, so that it keeps its place among the printed lines."""
    if not (path := outbox):
        return
    with _showing, contextlib.suppress(FileNotFoundError):  # A thread may outlive its cell, whose folder is gone.
        partial = path.with_suffix(".drawing")
        partial.write_bytes(png)
        partial.replace(path)
        while path.exists():
            time.sleep(0.005)


def publish(data: dict[str, Any], *_: object, **__: object) -> None:
    """Takes what IPython's `display` is given."""
    if picture := data.get("image/png"):
        show(base64.b64decode(picture) if isinstance(picture, str) else picture)
    elif "text/plain" in data:
        print(data["text/plain"])


def is_figure(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("matplotlib.figure"), "Figure", ()))
