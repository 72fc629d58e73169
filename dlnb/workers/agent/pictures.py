"""Passes what a `%%remote` cell displays from its rank to the connection's process.

The rank writes a file, and prints its name between two NUL characters. So a picture keeps its place among the printed
lines, and threads and forked processes need no lock. This imports neither Matplotlib nor IPython, which are slow.
"""

import base64
import contextlib
import json
import os
import re
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

FOLDER = "DLNB_PICTURES"  # The environment variable that tells a rank where to write.
TYPES = ("image/png", "image/jpeg", "image/gif", "image/svg+xml")
_NAME = re.compile(r"(^\[\d+\] )?\0([0-9a-f]{16})\0\n", re.MULTILINE)

in_cell = False


def publish(
    data: dict[str, Any], *_: object, transient: dict[str, str] | None = None, update: bool = False, **__: object
) -> None:
    """Takes what IPython's `display` is given."""
    if kind := next((kind for kind in TYPES if data.get(kind)), None):
        image = data[kind] if isinstance(data[kind], str) else base64.b64encode(data[kind]).decode()
        name = (transient or {}).get("display_id")
        _send({"kind": kind, "image": image, "name": name and f"{os.environ['RANK']} {name}", "update": update})
    elif "text/plain" in data:
        print(data["text/plain"])


def clear_output(wait: bool = False) -> None:
    _send({"wait": wait})


def _send(message: dict[str, Any]) -> None:
    if in_cell:
        Path(os.environ[FOLDER], name := secrets.token_hex(8)).write_text(json.dumps(message))
        os.write(1, f"\0{name}\0\n".encode())


def split(text: str, folder: Path) -> Iterator[str | dict[str, Any]]:
    """What the ranks have printed and displayed, in order. A new picture comes after its rank's number."""
    start = 0
    for found in _NAME.finditer(text):
        with contextlib.suppress(FileNotFoundError):  # Then the rank has printed these characters itself.
            message = json.loads((folder / found[2]).read_bytes())
            (folder / found[2]).unlink()
            is_new = "image" in message and not message["update"]
            yield text[start : found.start()] + (f"{found[1].strip()}\n" if found[1] and is_new else "")
            yield message
            start = found.end()
    yield text[start:]
