"""Keeps a copy of each view's output with the Jupyter server, to restore a page that is reloaded before a save."""

import os
import time
from typing import Any

from dlnb.core import run_registry
from dlnb.ui import notebook

_POST_INTERVAL = 5.0  # Seconds between two posts of a live view. A page that is open gets the updates between them.


class OutputBackup:
    def __init__(self, shell: Any) -> None:
        self._shell, self._registry = shell, run_registry.inherited()
        self._origins: dict[str, run_registry.Origin] = {}  # By the output's id.
        self._due: dict[str, float] = {}

    def begin(self, name: str, request: str) -> None:
        """Records which cell the output `name` belongs to, before the execute request `request` shows it."""
        running = self._shell.get_parent()
        cell = running.get("metadata", {}).get("cellId")
        if self._registry and cell and running["header"]["msg_id"] == request:
            code, number = running["content"].get("code", ""), notebook.prompt_number()
            kernel = notebook.connection_file()
            self._origins[name] = run_registry.Origin(kernel, os.getpid(), request, cell, code, number, time.time())

    def keep(self, name: str, content: dict[str, Any]) -> None:
        """Call this before sending `content`, so that a page that misses the message finds the copy."""
        if not (self._registry and (origin := self._origins.get(name))):
            return
        about = content["metadata"]["dlnb"]
        about["request"] = origin.request  # This tells the Lab extension that the server knows the output.
        if not about["live"] or time.monotonic() >= self._due.get(name, 0):
            self._due[name] = time.monotonic() + _POST_INTERVAL * about["live"]
            self._registry.post_output(name, origin, content["data"], content["metadata"])

    def forget(self, name: str) -> None:
        self._due.pop(name, None)
        if self._registry and (origin := self._origins.pop(name, None)):
            self._registry.remove_output(name, origin)

    def forget_cell(self, request: dict[str, Any]) -> None:
        """A cell that runs again loses its outputs."""
        cell = request.get("metadata", {}).get("cellId")
        for name in [name for name, origin in self._origins.items() if origin.cell == cell]:
            self.forget(name)
