"""Collects the pictures that a `%%remote` cell shows. It imports neither Matplotlib nor IPython, which are slow."""

import base64
import sys
from typing import Any

shown: list[bytes] = []  # As PNG.


def publish(data: dict[str, Any], *_: object, **__: object) -> None:
    """Takes what IPython's `display` is given."""
    if picture := data.get("image/png"):
        shown.append(base64.b64decode(picture) if isinstance(picture, str) else picture)
    elif "text/plain" in data:
        print(data["text/plain"])


def is_figure(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("matplotlib.figure"), "Figure", ()))
