"""For tests of the distributed engine. `WarmRanks` keeps real ranks between runs, since each takes seconds to start."""

import contextlib

import psutil
import torch.nn.functional as F
from torch import nn

from dlnb.core.errors import Lost
from dlnb.workers.calls.rank_connection import RankConnection
from dlnb.workers.calls.rank_processes import RankProcesses
from tests.support.plain import assert_same, batches, mlp, plain_loop, sgd

DATA = batches(9, 9, 7)
LINE = {"loss": "cross_entropy", "chunks": 3, "progress": False}


def assert_unbroken(run, model, steps):
    reference = mlp()
    optimizer = sgd(reference)
    assert_same(run.losses, plain_loop(reference, (DATA * steps)[:steps], F.cross_entropy, optimizer))
    assert_same(model, reference)
    if run.optimizer:
        assert_same(run.optimizer, optimizer)


def ranks(below=None, within=None):
    """Those that descend from a process, by default this one, or that work in a cluster's folders."""
    found, folders = set(), tuple(place.folder for place in within._record.places) if within else ""
    for process in psutil.process_iter() if within else psutil.Process(below).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if "dlnb.workers.agent.ranks.rank_main" in process.cmdline() and process.cwd().startswith(folders):
                found.add(process)
    return found


class _Kept(RankProcesses):
    def start(self, module, posts):
        if len(posts) > len(self.rank_connections) or self._lost:
            super().start(module, [posts[0]] * max(4, len(posts)))
        while not self._inbox.empty():
            self._inbox.get()

    def close(self):
        self.emit, self.on_beat = lambda event: None, lambda: None


class WarmRanks:
    def __init__(self):
        self._processes = None

    def lend(self, emit):
        try:
            self._processes and self._processes.check()
        except Lost:
            self.end()
        if self._processes is None:
            self._processes = _Kept([RankConnection.here()], emit)
            for thread in self._processes._threads:
                thread.name = "kept"  # They outlive a test on purpose.
        self._processes.emit = emit
        return self._processes

    def end(self):
        if self._processes:
            RankProcesses.close(self._processes)
        self._processes = None


class Trap(nn.Module):
    """Passes its input on. Once it is set, the next process to run it calls `action`."""

    def __init__(self, folder, action):
        super().__init__()
        self.file, self.action = folder / "trap", action

    def set_after(self, step):
        """A callback. It sets the trap only once, even if the run goes back."""
        steps = {step}

        def callback(run, logs):
            if logs["step"] in steps:
                steps.clear()
                self.file.touch()

        return callback

    def forward(self, value):
        if self.file.exists():
            self.file.unlink()
            self.action()
        return value
