"""The first code to run on a worker: receives dlnb, and finds or builds the Python that will run it.

This file is sent as text and runs under whatever Python the machine has, so it must work on Python 3.8.
"""

from __future__ import annotations

import io
import os
import shutil
import tempfile
import zipfile
from pathlib import Path
from typing import Any

from dlnb.workers.agent.environments import Environments, NotBuilt
from dlnb.workers.agent.limits import Limits
from dlnb.workers.protocol.wire import Wire, every_second, over_standard_streams


def main() -> None:
    wire, _ = over_standard_streams()
    request, _ = wire.receive()

    def beat() -> None:
        wire.send({"beat": None})
        if request["guarded"]:  # Once the notebook has gone, `send` raises, so the instance can become idle.
            Limits.of_instance().mark_busy()

    every_second(beat)
    try:
        wire.send({"done": _set_up(wire, request)})
    except (NotBuilt, OSError) as error:
        wire.send({"error": "Failed", "text": str(error)})


def _set_up(wire: Wire, request: dict[str, Any]) -> dict[str, str]:
    root = Path(request["root"] or os.environ.get("DLNB_HOME") or "~/.local/state/dlnb").expanduser() / "workers"
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder = root / request["worker"]
    os.environ.update(request["env"])

    def have(package: str) -> Path:
        place: Path = root / "code" / request["packages"][package]
        if not place.exists():
            wire.send({"need": package})
            _unpack(wire.receive()[1], place)
        return place

    code, pip = have("dlnb"), have("pip") / "pip"
    environments = Environments(root, pip, lambda text: wire.send({"say": text}))
    python = request["python"] or environments.provide(*request["environment"])
    folder.mkdir(mode=0o700, exist_ok=True)
    return {"folder": str(folder), "python": python, "code": str(code), "pip": str(pip)}


def _unpack(archive: bytearray, place: Path) -> None:
    place.parent.mkdir(exist_ok=True)
    draft = Path(tempfile.mkdtemp(prefix=".", dir=place.parent))
    try:
        zipfile.ZipFile(io.BytesIO(archive)).extractall(draft)
        draft.rename(place)
    except OSError:
        if not place.exists():  # If it exists, another worker on this disk unpacked it first.
            raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)
