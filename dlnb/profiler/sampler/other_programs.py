"""Names the other programs that keep the cores busy. It lists all processes, so it does that only when some do."""

import contextlib
import os
from collections.abc import Iterator

import psutil

from dlnb.machine.processes import Tree
from dlnb.profiler.store.records import Facts, Sample

_FIRST, _PAUSE = 0.4, 10.0  # Seconds between the first two lists, and between later ones.


class OtherPrograms:
    def __init__(self) -> None:
        self._own = 0.0
        self._times: dict[int, float] = {}
        self._listed = self._due = 0.0

    def read(self, sample: Sample, tree: Tree) -> Iterator[Facts]:
        before, self._own = self._own, tree.cpu_seconds()
        busy = [value for name, value in sample.values.items() if name.startswith("core")]
        others = sum(busy) - (self._own - before) / (sample.end - sample.start or 1)
        if not busy or others < 0.3 * len(busy) or sample.end < self._due:
            return
        earlier, names, ours = self._times, {}, {os.getpid(), *tree.pids}
        self._times = {}
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error), process.oneshot():
                if process.pid not in ours:
                    self._times[process.pid], names[process.pid] = sum(process.cpu_times()[:2]), process.name()
        seconds, self._listed = sample.end - self._listed, sample.end
        self._due = sample.end + (_PAUSE if earlier else _FIRST)
        loads = sorted((((now - earlier[pid]) / seconds, pid) for pid, now in self._times.items() if pid in earlier))
        if found := [[names[pid], pid] for cores, pid in loads[:-4:-1] if cores > 0.15]:
            yield Facts({"programs": found})
