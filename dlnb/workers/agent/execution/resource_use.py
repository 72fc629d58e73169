"""Measures a worker's CPUs, memory, disk and GPUs, and how much of them is in use."""

import contextlib
import shutil
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil

from dlnb.machine import gpus, processes
from dlnb.machine.cores import usable_cores
from dlnb.machine.memory import free_memory, memory_limit
from dlnb.workers.agent.execution.user_processes import Rank
from dlnb.workers.agent.storage.worker_folder import WorkerFolder

_FIRST, _PACE = 0.1, 0.5  # Seconds until a call's first reading, and between readings.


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


class CallMeter:
    """Measures what each rank of a call uses, with its children. A short call ends before the first reading."""

    def __init__(self, home: WorkerFolder, procs: Sequence[Rank]) -> None:
        self._home, self._procs = home, procs
        self._due = time.monotonic() + _FIRST
        self._trees: dict[int, tuple[processes.Tree, processes.Meter]] = {}
        self._read_at = 0.0

    def read_if_due(self) -> list[list[Any]]:
        """For each rank: its number, cores, memory, and its GPUs' use and memory."""
        now, found = time.monotonic(), []
        if now < self._due:
            return []
        for local, rank in enumerate(self._procs):
            with contextlib.suppress(psutil.Error, OSError, IndexError):  # The rank has just ended.
                if rank.number in self._trees:
                    tree, meter = self._trees[rank.number]
                    tree.refresh()
                    cores = meter.rate(tree.cpu_seconds(), now - self._read_at, usable_cores())
                    found.append([rank.number, cores, tree.memory().resident, *self._gpus(local)])
                else:
                    tree = processes.Tree(rank.process.pid)
                    self._trees[rank.number] = tree, processes.Meter(tree.cpu_seconds())
        self._read_at, self._due = now, now + _PACE
        return found

    def _gpus(self, local: int) -> tuple[float | None, int | None]:
        """The GPU use and memory of one rank, from the agent's heartbeat. A single rank has all the GPUs."""
        cards = (self._home.last_heartbeat() or {}).get("gpus", [])
        cards = cards if len(self._procs) == 1 else cards[local : local + 1]
        busy, held = ([card[name] for card in cards if card[name] is not None] for name in ("use", "memory"))
        return sum(busy) / len(busy) if busy else None, sum(held) if held else None
