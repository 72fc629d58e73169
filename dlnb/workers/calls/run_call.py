"""Runs one call on every worker, and streams its output."""

import contextlib
import json
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dlnb.core.broadcast import CallBegins, RankSteps, publish
from dlnb.core.errors import Error, Lost
from dlnb.core.events import Noted, Use, Used
from dlnb.workers.calls import remote_errors
from dlnb.workers.calls.payload import Payload
from dlnb.workers.calls.rank_layout import Layout
from dlnb.workers.protocol import file_stream, pickling
from dlnb.workers.protocol.events import Cleared, Emit, Pictured, Printed
from dlnb.workers.results import fetch_results
from dlnb.workers.transport.connection import Connection
from dlnb.workers.transport.parallel import Parallel
from dlnb.workers.transport.worker import Worker


class Call:
    def __init__(self, workers: Sequence[Worker], layout: Layout, payload: Payload, results: Path, emit: Emit) -> None:
        self._layout, self._payload, self._results = layout, payload, results
        self._parallel = Parallel(workers, emit, awake=True)
        self._lock = threading.Lock()
        self._running: set[Connection] = set()
        self._stopped = False
        self._use: dict[int, Use] = {}
        self._observers: list[str] = []
        self._first: int | None = None  # The worker that failed first. Later failures may follow from it.

    def run(self) -> list[Any]:
        self._results.mkdir()
        publish(CallBegins(self._observers))
        outcomes = self._parallel.each(self._on, self._stop)
        if self._use:
            publish(Used(tuple(self._use.values())))
        if self._first is not None:
            outcome = outcomes[self._first]
            if isinstance(outcome, Lost):
                outcome.add_note("A call ends with its connection. cluster.submit runs work that outlives it.")
            raise outcome if isinstance(outcome, Error) else remote_errors.raised(outcome["failure"])
        paths = (self._results / f"{rank}.pkl" for rank in range(sum(map(len, self._layout))))
        return [pickling.load(path) if path.exists() else None for path in paths]

    def _on(self, worker: Worker) -> dict[str, Any]:
        try:
            with worker.connect("calls") as link:
                return self._call_on(worker, link)
        except BaseException:
            self._stop(worker.index)
            raise

    def _call_on(self, worker: Worker, link: Connection) -> dict[str, Any]:
        late = 0

        def sent(count: int) -> None:
            nonlocal late
            late += count * self._stopped
            if late > 1 << 22:  # A small payload is sent to its end, since disconnecting loses the worker's variables.
                link.disconnect()

        if self._stopped:
            return {}
        self._payload.send_modules(worker, link)
        fetch_results.mark_files(worker)
        envs = [each | {"DLNB_OBSERVERS": " ".join(self._observers)} for each in self._layout[worker.index]]
        link.send({"do": "call", "envs": envs, "origin": fetch_results.origin()})
        file_stream.send(link, self._payload.entries, sent)
        with self._lock:
            self._running.add(link)
        if self._stopped:
            self._stop()
        while "results" not in (received := link.receive())[0]:
            if "failing" in received[0]:
                self._stop(worker.index)
            elif "use" in received[0]:
                self._publish_use(worker, received[0]["use"])
            elif "observed" in received[0]:
                with self._lock:
                    publish(RankSteps(received[0]["rank"], worker.title.lower(), received[0]["observed"]))
            elif "displayed" in received[0]:
                shown = json.loads(received[1])
                self._parallel.emit(Pictured(**shown) if "image" in shown else Cleared(**shown))
            else:
                self._parallel.emit(Printed(received[0]["stream"], received[1].decode()))
        with self._lock:
            self._running.discard(link)
        file_stream.receive(link, self._results)
        outcome: dict[str, Any] = link.answer()
        fetch_results.mark_files(worker, outcome["has_files"])
        for rank in outcome["gone"]:
            self._parallel.emit(Noted(f"Rank {rank}'s process has ended, so its variables are gone."))
        return outcome

    def _publish_use(self, worker: Worker, rows: list[list[Any]]) -> None:
        """Collects the workers' readings for a profiler, and publishes them whenever a rank reports again."""
        with self._lock:
            if any(rank in self._use for rank, *_ in rows):
                publish(Used(tuple(self._use.values())))
                self._use = {}
            self._use |= {rank: Use(rank, worker.title.lower(), *values) for rank, *values in rows}

    def _stop(self, cause: int | None = None) -> None:
        with self._lock:
            if not self._stopped:
                self._stopped, self._first = True, cause
            while self._running:
                with contextlib.suppress(OSError):
                    self._running.pop().wire.send({"do": "stop"})
