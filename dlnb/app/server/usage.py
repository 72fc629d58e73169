"""Samples the CPU, memory and GPU use of a kernel and its children from the server, for the side panel."""

import contextlib
import threading
import time
from functools import cached_property
from typing import Any

import psutil

from dlnb.machine import gpus
from dlnb.machine.cores import usable_cores
from dlnb.machine.memory import memory_limit
from dlnb.machine.processes import Meter, Tree

_STALE = 30.0  # Seconds, after which the last sample is too old to give a rate.


class _Watched:
    def __init__(self, pid: int) -> None:
        self.tree = Tree(pid)
        self.tree.refresh()
        self.environment: dict[str, str] = {}
        with contextlib.suppress(psutil.Error):
            self.environment = psutil.Process(pid).environ()
        self._meter, self.read_at = Meter(self.tree.cpu_seconds()), time.monotonic()
        time.sleep(0.1)  # So that the first sample has a rate.

    def read(self) -> dict[str, float]:
        self.tree.refresh()
        before, self.read_at = self.read_at, time.monotonic()
        cpu = self._meter.rate(self.tree.cpu_seconds(), max(self.read_at - before, 0.01), usable_cores())
        return {"cpu": cpu, "memory": self.tree.memory().resident}


class Usage:
    def __init__(self) -> None:
        self._watched: dict[int, _Watched] = {}
        self._lock = threading.Lock()

    @cached_property
    def _gpus(self) -> gpus.Gpus:
        return gpus.Gpus()

    def sample(self, pid: int | None) -> dict[str, Any]:
        """One sample. If none can be taken, the key `unavailable` says why."""
        if pid is None:
            return {"unavailable": "The kernel is starting, or runs on another machine."}
        if not self._lock.acquire(timeout=5):
            return {"unavailable": "A reading hangs, perhaps in the GPU's driver."}
        try:
            return self._sample(pid)
        except (psutil.Error, OSError, IndexError):
            return {"unavailable": "The kernel's process has ended, or can't be read."}
        finally:
            self._lock.release()

    def _sample(self, pid: int) -> dict[str, Any]:
        now = time.monotonic()
        self._watched = {key: each for key, each in self._watched.items() if now - each.read_at < _STALE}
        watched = self._watched[pid] = self._watched.get(pid) or _Watched(pid)
        shown = gpus.visible(self._gpus.cards, watched.environment, ())
        values = self._gpus.read(()) if shown else {}
        cards = [
            {"name": f"GPU {card.key[3:]}", "limit": card.memory}
            | {name: values.get(f"{card.key}.{name}") for name in ("use", "memory")}
            for card in self._gpus.cards
            if card.key in shown
        ]
        absence = "" if cards else self._gpus.absence or "CUDA_VISIBLE_DEVICES shows none"
        return {**watched.read(), "cores": usable_cores(), "limit": memory_limit(), "gpus": cards, "absence": absence}
