"""Runs one open profile: a thread merges the records of the hooks and of the sampler into its history."""

import atexit
import contextlib
import functools
import mmap
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from dlnb.core import broadcast
from dlnb.core.errors import one_line
from dlnb.machine import gpus
from dlnb.machine.processes import own_peak
from dlnb.profiler.capture import cuda_stats, install
from dlnb.profiler.capture.loop_watcher import LoopWatcher
from dlnb.profiler.capture.model_calls import Observer
from dlnb.profiler.memory.summary import out_of_memory
from dlnb.profiler.sampler.client import SamplerClient
from dlnb.profiler.source.frames import CellNumber
from dlnb.profiler.store import file_format
from dlnb.profiler.store.history import History
from dlnb.profiler.store.origin import Origin
from dlnb.profiler.store.records import End, Facts, Mark, Record, Sample, Steps

_PERIOD, _LATER, _EARLY = 0.5, 1.0, 4.0  # Seconds between two exchanges with the sampler, and after the early ones.
_MOST_STEP_RECORDS = 50  # The most step records in one exchange. If there are more steps, neighbours are summed.
_RESERVE = 2**25  # Bytes that are never touched. Under `ulimit`, giving them back leaves room to explain an error.
_TIMEOUT = 5  # Seconds to wait for the sampler.


class Session:
    def __init__(
        self,
        interval: float,
        ops: bool,
        title: str,
        on_records: Callable[[list[Record]], None],
        cell_number: CellNumber,
    ) -> None:
        """`on_records` is called with each list of new records, while `lock` is held."""
        self.ops, self.history, self.lock = ops, History(), threading.RLock()
        self._on_records, self._interval, self._cell_number = on_records, interval, cell_number
        self.observer: Observer | None = None
        self._loops: LoopWatcher | None = None
        self._held = 0.0  # The bytes that the process held when a snapshot was last hurried.
        self._facts = {"title": title, "asked_ops": ops}
        self._waiting: deque[Record] = deque()
        self._requests: deque[threading.Event] = deque()
        self._wake = threading.Event()
        self._stack = ExitStack()
        self._torch_read = 0.0
        self.pid = os.getpid()

    def open(self, origin: Origin, meanwhile: Callable[[], None], every_run: bool) -> None:
        """Calls `meanwhile` while the sampler starts. With `every_run`, earlier background runs count too."""
        other_runs = broadcast.self_reporting_threads().keys() - {threading.get_ident()}
        self.ignored_threads = set() if every_run else other_runs
        self._facts |= origin | ({"beside_a_run": True} if self.ignored_threads else {})
        with ExitStack() as stack:
            self._start_time, self._peak = time.perf_counter(), own_peak()
            self._sampler = SamplerClient(self._start_time, self._interval, self._facts)
            stack.callback(self._sampler.close)
            self._reserve = stack.enter_context(mmap.mmap(-1, _RESERVE, access=mmap.ACCESS_COPY))
            self._add([Facts(self._facts)])
            meanwhile()
            self._sampler.wait_until_detached()
            hooks = stack.enter_context(install.listening(self))
            self._pause, self._loops = hooks.pause, LoopWatcher(hooks, self.now, self._cell_number, self.take)
            stack.callback(self._loops.close)
            if self.observer:
                hooks.calls.observers.append(self.observer)
                stack.callback(hooks.calls.observers.remove, self.observer)
            self._thread = threading.Thread(target=self._run, name="dlnb-profiler", daemon=True)
            self._thread.start()
            self._stack = stack.pop_all()
        atexit.register(self._at_exit)

    def take(self, record: Steps | Facts | Sample) -> None:
        """Queues a record from the hooks, whose times are values of `perf_counter`."""
        if type(record) is Facts and self._loops:
            self._loops.note(record.values)
        elif type(record) is Sample:
            start, end = (round(moment - self._start_time, 4) for moment in (record.start, record.end))
            record = record._replace(start=max(0, start), end=end)
        self._waiting.append(record)

    def now(self) -> float:
        return time.perf_counter() - self._start_time

    def note_error(self, error: BaseException | None) -> None:
        """If `error` says that memory ran out, records what holds it. The error's frames still do."""
        if self._loops and (cause := out_of_memory(error)):
            self._reserve.close()
            try:
                self._waiting.append(Facts({"out_of_memory": self._loops.explain(cause, error)}))
            except Exception as failure:  # The user must get their own error.
                self._waiting.append(Facts({"no_snapshot": one_line(failure)}))

    def add_afterwards(self, facts: dict[str, Any]) -> None:
        """Adds facts to a closed profile. The sampler has ended, so its file is written from here."""
        self._add([Facts(facts)])
        with contextlib.suppress(OSError):
            if self._sampler.path and self._sampler.path.exists():
                file_format.write(self._sampler.path, self.history)

    def flush(self, *marks: Mark) -> None:
        """Waits until the history has every record up to now, followed by `marks`."""
        self._end_cell()
        self._waiting.extend(marks)
        self._exchange_now()

    def close(self, status: str) -> None:
        atexit.unregister(self._at_exit)
        end = End(round(self.now(), 4), status)
        with self._stack:
            try:
                self._end_cell()
            finally:
                self._waiting.append(end)
                self._exchange_now()
                self._thread.join(_TIMEOUT)

    def _end_cell(self) -> None:
        if self._loops:
            self._loops.end_cell()
        self._pause()
        self._note_peak()

    def _at_exit(self) -> None:
        if self.pid == os.getpid():
            self.close("stopped")

    def _exchange_now(self) -> None:
        done = threading.Event()
        self._requests.append(done)
        self._wake.set()
        if self._thread.is_alive() and not done.wait(_TIMEOUT):
            self._sampler.kill()
            done.wait(1)

    def _note_peak(self) -> None:
        """Records the system's figure for the process's peak memory if it has risen, since samples may miss a spike."""
        before, self._peak = self._peak, own_peak()
        if self._peak > before:
            now = round(self.now(), 4)
            self._waiting.append(Sample(now, now, "peak", {"peak": self._peak}))

    def _run(self) -> None:
        period = 0.1  # Shorter at first, so that the charts show something soon.
        while self.history.status == "running":
            self._wake.wait(period)
            self._wake.clear()
            period = min(_PERIOD if self.now() < _EARLY else _LATER, 1.5 * period)
            asked = [self._requests.popleft() for _ in range(len(self._requests))]
            own = self._drain()
            ended: list[Record] = [record for record in own if isinstance(record, End)]
            last = [*(record for record in own if isinstance(record, Mark)), *ended]
            own = [*self._gpu_records(), *(record for record in own if not isinstance(record, Mark | End))]
            own += self._loops.drain() if self._loops else []
            theirs = self._sampler.exchange([*own, *last], fresh=bool(asked or last))
            self._add([*own, *theirs, *last])
            if self._is_filling_up():
                period = 0.1
            for request in [*asked, *(self._requests if ended else ())]:
                request.set()

    def _is_filling_up(self) -> bool:
        """If so, the kernel may be killed soon, and what is known by then has to be in the file."""
        held, free = self.history.latest("held") or 0, self.history.latest("free")
        self._held = min(held, self._held or held)
        if free is None or held - self._held < free / 5 or not self._loops:
            return False
        self._held = held
        self._loops.hurry()
        return True

    def _add(self, new: list[Record]) -> None:
        with self.lock:
            for record in new:
                self.history.add(record)
            self._on_records(new)

    def _drain(self) -> list[Record]:
        taken = [self._waiting.popleft() for _ in range(len(self._waiting))]
        steps = [record for record in taken if isinstance(record, Steps)]
        size = -(-len(steps) // _MOST_STEP_RECORDS) or 1
        sums = (functools.reduce(Steps.merged, steps[start : start + size]) for start in range(0, len(steps), size))
        shifted = [each._replace(start=each.start - self._start_time, end=each.end - self._start_time) for each in sums]
        facts = {name: value for record in taken if isinstance(record, Facts) for name, value in record.values.items()}
        others = [each for each in taken if not isinstance(each, Steps | Facts)]
        return [*[Facts(facts)] * bool(facts), *shifted, *others]

    def _gpu_records(self) -> list[Record]:
        """Reads which GPUs CUDA shows, and what torch holds on them. The sampler's process can't know either."""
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
            facts["no_torch_memory"] = one_line(error)
        now = round(self.now(), 4)
        start, self._torch_read = self._torch_read, now
        changed = {name: value for name, value in facts.items() if self.history.facts.get(name) != value}
        return [*[Facts(changed)] * bool(changed), *[Sample(start, now, "torch", values)] * bool(values)]
