"""Reads CPU, memory, disk, network and GPUs for the sampler. A reading that fails is reported once, and retried."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from dlnb.core.errors import one_line
from dlnb.machine.cores import usable_cores
from dlnb.machine.gpus import Gpus
from dlnb.machine.memory import free_memory, memory_limit, processes_killed_for_memory
from dlnb.machine.processes import Meter, Tree
from dlnb.profiler.sampler.other_programs import OtherPrograms
from dlnb.profiler.store.records import CPU_PART, Facts, Record, Sample

Values = dict[str, float]
_EARLY = 40  # Samples. The costlier readings are taken at every fifth of these, and later at every tenth.


class Readings:
    def __init__(self, pid: int, root: Path) -> None:
        self.tree = Tree(pid)
        self._root, self._cores = root, usable_cores(root)
        self._gpus: Gpus | None = None
        self._allowed: list[int] = list(range(psutil.cpu_count() or 1))
        with contextlib.suppress(AttributeError, psutil.Error):
            self._allowed = psutil.Process(pid).cpu_affinity()
        self._meters: dict[str, Meter] = {}
        self._times: dict[str, float] = {}
        self._failed: dict[str, str] = {}
        self._kills, self._others = processes_killed_for_memory(root), OtherPrograms()
        self._count = self._held = self._held_at_last_read = self._free = 0

    def facts(self) -> Facts:
        return Facts({"cores": self._cores, "physical": psutil.cpu_count(False), "limit": memory_limit(self._root)})

    def find_gpus(self) -> Facts:
        """Separate from `facts`, since a driver may take seconds to start."""
        self._gpus = gpus = Gpus()
        return Facts({"cards": [card._asdict() for card in gpus.cards], "no_gpu": gpus.absence})

    def after_kill(self) -> Facts:
        return Facts({"killed_for_memory": processes_killed_for_memory(self._root) > self._kills})

    def read(self, now: float, everything: bool) -> Iterator[Record]:
        failed = len(self._failed)
        yield from self._group("fast", now, {CPU_PART: self._cpu, "Memory": self._memory})
        # When memory grows fast, read everything: the moments before it runs out matter most.
        if (
            everything
            or self._count % (5 if self._count < _EARLY else 10) == 0
            or self._held - self._held_at_last_read > self._free / 10
        ):
            slow = {"Children": self._children, "Free memory": self._free_memory, "Cores": self._by_core}
            slow |= {"Disk": self._disk, "Network": self._network, "Threads": self._threads, "GPU": self._cards}
            for sample in self._group("slow", now, slow):
                yield sample
                yield from self._others.read(sample, self.tree)
        self._count += 1
        if len(self._failed) > failed:
            yield Facts({"unavailable": dict(self._failed)})

    def _group(self, group: str, now: float, readers: dict[str, Callable[[float], Values]]) -> Iterator[Sample]:
        start = self._times.get(group, now)
        values: Values = {}
        self._times[group] = now
        for name, reader in readers.items():
            try:
                values |= reader(now - start)
            except Exception as error:
                if not self.tree.is_alive():
                    return
                self._failed.setdefault(name, one_line(error))
        if values:
            yield Sample(round(start, 4), round(now, 4), group, {name: round(v, 3) for name, v in values.items()})

    def _rates(self, totals: Values, seconds: float, most: float = float("inf")) -> Values:
        rates = {
            name: self._meters[name].rate(total, seconds, most)
            for name, total in totals.items()
            if name in self._meters and seconds > 0
        }
        self._meters |= {name: Meter(total) for name, total in totals.items() if name not in self._meters}
        return rates

    def _cpu(self, seconds: float) -> Values:
        return self._rates({"cpu": self.tree.cpu_seconds()}, seconds, self._cores)

    def _memory(self, _: float) -> Values:
        resident, self._held = self.tree.memory()
        return {"memory": resident, "held": self._held}

    def _children(self, _: float) -> Values:
        self.tree.refresh()
        return {"processes": len(self.tree.pids)}

    def _free_memory(self, _: float) -> Values:
        self._held_at_last_read = self._held
        self._free = free_memory(self._root)
        return {"free": self._free}

    def _by_core(self, seconds: float) -> Values:
        """How busy each core is, including other programs' work."""
        times = psutil.cpu_times(percpu=True)
        busy = {f"core{n}": times[n].user + times[n].system + getattr(times[n], "nice", 0) for n in self._allowed}
        return self._rates(busy, seconds, 1)

    def _disk(self, seconds: float) -> Values:
        return self._rates(dict(zip(("read", "written"), self.tree.disk_bytes(), strict=True)), seconds)

    def _network(self, seconds: float) -> Values:
        """The container's or the machine's traffic, since no system counts traffic by process."""
        cards = [io for name, io in psutil.net_io_counters(pernic=True).items() if name not in ("lo", "lo0")]
        totals = {"received": sum(io.bytes_recv for io in cards), "sent": sum(io.bytes_sent for io in cards)}
        return self._rates(totals, seconds)

    def _threads(self, _: float) -> Values:
        return {"runnable": self.tree.runnable()} if psutil.LINUX else {}

    def _cards(self, _: float) -> Values:
        return self._gpus.read(self.tree.pids) if self._gpus else {}
