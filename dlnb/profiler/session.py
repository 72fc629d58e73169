"""One profile while it is open: the hooks' records and the sampler's meet here, in a thread of their own."""

import atexit
import functools
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from dlnb.core import broadcast
from dlnb.core.errors import in_brief
from dlnb.machine import gpus
from dlnb.machine.processes import own_peak
from dlnb.profiler.capture import cuda_stats, install
from dlnb.profiler.sampler.client import Link
from dlnb.profiler.store.history import History
from dlnb.profiler.store.origin import Origin
from dlnb.profiler.store.records import End, Facts, Mark, Record, Sample, Steps

_PACE = 0.5  # Seconds between two exchanges.
_MOST = 50  # Records of steps in one exchange. Quicker steps are summed.
_PATIENCE = 5  # Seconds to wait for the sampler.


class Session:
    def __init__(self, interval: float, ops: bool, title: str, hear: Callable[[list[Record]], None]) -> None:
        """`hear` is called with each batch of records, while `lock` is held."""
        self.ops, self.history, self.lock = ops, History(), threading.RLock()
        self._hear, self._interval = hear, interval
        self._facts = {"title": title, "asked_ops": ops}
        self._waiting: deque[Record] = deque()
        self._requests: deque[threading.Event] = deque()
        self._wake = threading.Event()
        self._stack = ExitStack()
        self._torch_read = 0.0
        self.pid = os.getpid()

    def open(self, origin: Origin, meanwhile: Callable[[], None], every_run: bool) -> None:
        """`meanwhile` is called while the sampler starts. Only with `every_run` do runs count that began before."""
        self.deaf_to = set() if every_run else broadcast.claims().keys() - {threading.get_ident()}
        self._facts |= origin | ({"beside_a_run": True} if self.deaf_to else {})
        with ExitStack() as stack:
            self._origin, self._peak = time.perf_counter(), own_peak()
            self._link = Link(self._origin, self._interval, self._facts)
            stack.callback(self._link.close)
            self._fold([Facts(self._facts)])
            meanwhile()
            self._link.wait_until_detached()
            self._pause = stack.enter_context(install.listening(self))
            self._pump = threading.Thread(target=self._run, name="dlnb-profiler", daemon=True)
            self._pump.start()
            self._stack = stack.pop_all()
        atexit.register(self._at_exit)

    def take(self, record: Steps | Facts | Sample) -> None:
        """Its times are by `perf_counter`."""
        if isinstance(record, Sample):
            record = record._replace(
                start=max(0, round(record.start - self._origin, 4)), end=round(record.end - self._origin, 4)
            )
        self._waiting.append(record)

    def now(self) -> float:
        return time.perf_counter() - self._origin

    def settle(self, *marks: Mark) -> None:
        """Waits until the history holds all that has happened, and after that the marks."""
        self._pause()
        self._note_peak()
        self._waiting.extend(marks)
        self._ask()

    def close(self, status: str) -> None:
        atexit.unregister(self._at_exit)
        end = End(round(self.now(), 4), status)
        with self._stack:
            try:
                self._pause()
                self._note_peak()
            finally:
                self._waiting.append(end)
                self._ask()
                self._pump.join(_PATIENCE)

    def _at_exit(self) -> None:
        if self.pid == os.getpid():
            self.close("stopped")

    def _ask(self) -> None:
        done = threading.Event()
        self._requests.append(done)
        self._wake.set()
        if self._pump.is_alive() and not done.wait(_PATIENCE):
            self._link.kill()
            done.wait(1)

    def _note_peak(self) -> None:
        """The system knows the process's highest level ever. If that rose, a sample may have missed it."""
        before, self._peak = self._peak, own_peak()
        if self._peak > before:
            now = round(self.now(), 4)
            self._waiting.append(Sample(now, now, "peak", {"peak": self._peak}))

    def _run(self) -> None:
        pace = 0.1  # At first, so that the charts soon show something.
        while self.history.status == "running":
            self._wake.wait(pace)
            self._wake.clear()
            pace = min(_PACE, 1.5 * pace)
            asked = [self._requests.popleft() for _ in range(len(self._requests))]
            own = self._drain()
            ended: list[Record] = [record for record in own if isinstance(record, End)]
            last = [*(record for record in own if isinstance(record, Mark)), *ended]
            own = [*self._about_gpus(), *(record for record in own if not isinstance(record, Mark | End))]
            theirs = self._link.exchange([*own, *last], fresh=bool(asked or last))
            self._fold([*own, *theirs, *last])
            for request in [*asked, *(self._requests if ended else ())]:
                request.set()

    def _fold(self, new: list[Record]) -> None:
        with self.lock:
            for record in new:
                self.history.fold(record)
            self._hear(new)

    def _drain(self) -> list[Record]:
        taken = [self._waiting.popleft() for _ in range(len(self._waiting))]
        steps = [record for record in taken if isinstance(record, Steps)]
        size = -(-len(steps) // _MOST) or 1
        sums = (functools.reduce(Steps.merged, steps[start : start + size]) for start in range(0, len(steps), size))
        shifted = [each._replace(start=each.start - self._origin, end=each.end - self._origin) for each in sums]
        facts = {name: value for record in taken if isinstance(record, Facts) for name, value in record.values.items()}
        return [
            *[Facts(facts)] * bool(facts),
            *shifted,
            *(each for each in taken if not isinstance(each, Steps | Facts)),
        ]

    def _about_gpus(self) -> list[Record]:
        """Only this process knows which cards CUDA shows it, and what torch holds on them."""
        if not self.history.facts.get("cards"):
            return []
        facts: dict[str, Any] = {}
        values: dict[str, float] = {}
        cards = [gpus.Card(**card) for card in self.history.facts["cards"]]
        try:
            facts["visible"] = gpus.visible(cards, os.environ, cuda_stats.uuids())
            version = getattr(sys.modules.get("torch"), "version", None)
            facts["cpu_build"] = bool(version and not getattr(version, "cuda", True))
            for key, number in facts["visible"].items() if cuda_stats.started() else ():
                if number is not None:
                    values |= {f"{key}.{name}": size for name, size in cuda_stats.memory(number).items()}
        except Exception as error:
            facts["no_torch_memory"] = in_brief(error)
        now = round(self.now(), 4)
        start, self._torch_read = self._torch_read, now
        changed = {name: value for name, value in facts.items() if self.history.facts.get(name) != value}
        return [*[Facts(changed)] * bool(changed), *[Sample(start, now, "torch", values)] * bool(values)]
