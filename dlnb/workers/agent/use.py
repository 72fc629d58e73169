"""What a worker has, and how much of it is in use."""

import shutil
from pathlib import Path
from typing import Any

import psutil

from dlnb.machine import gpus
from dlnb.machine.cores import usable_cores
from dlnb.machine.memory import free_memory, memory_limit


class Meter:
    def __init__(self, folder: Path, env: dict[str, str]) -> None:
        self._folder, self._gpus = folder, gpus.Gpus()
        shown = gpus.visible(self._gpus.cards, env, ())
        self.cards = [card for card in self._gpus.cards if card.key in shown]
        psutil.cpu_percent()  # Each reading covers the time since the last.

    def hardware(self) -> dict[str, Any]:
        cards = [{"name": card.name, "memory": card.memory} for card in self.cards]
        return {"cpus": usable_cores(), "memory": memory_limit(), "gpus": cards}

    def read(self) -> dict[str, Any]:
        values = self._gpus.read(())
        return {
            "cpu": psutil.cpu_percent() / 100,
            "memory": memory_limit() - free_memory(),
            "disk_free": shutil.disk_usage(self._folder).free,
            "gpus": [{name: values.get(f"{card.key}.{name}") for name in ("use", "memory")} for card in self.cards],
        }
