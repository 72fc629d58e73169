"""The notebook's handle on one worker: its state, and its pool of connections."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from dlnb.core.errors import Lost
from dlnb.workers.state.cluster_record import ClusterRecord, WorkerRecord
from dlnb.workers.state.instance_list import Instance
from dlnb.workers.transport import connection, ssh_command
from dlnb.workers.transport.connection import Connection

_STALE = 20.0  # A connection that was unused for this many seconds is pinged before it is used again.


class Worker:
    def __init__(self, record: ClusterRecord, index: int, diagnose: Callable[["Worker"], bool]) -> None:
        """`diagnose` is called when the worker can't be reached. It returns whether to retry, and may set `gone`.

        It is also called before each use of a stopped worker, which another kernel may have started.
        """
        self.record, self.index, self._diagnose = record, index, diagnose
        self.lost = ""  # Why the worker did not answer last time.
        self.gone = ""  # Why the worker will never answer again.
        self.stopped = ""  # Why the worker is switched off. It still has its disk, so it is not `gone`.
        self.instance: Instance | None = None  # On EC2, once AWS has been asked.
        self.use: dict[str, Any] | None = None
        self.modules: set[str] = set()  # The digests of the local modules that the worker already has.
        self._idle: dict[str, list[Connection]] = {}
        self._lock = threading.Lock()
        self._answered = 0.0  # By the wall clock, which goes on while a laptop sleeps.

    @property
    def place(self) -> WorkerRecord:
        return self.record.places[self.index]

    @property
    def title(self) -> str:
        where = self.place.instance or self.place.host
        return f"Worker {self.index}" + (f" ({where})" if where else "")

    @property
    def is_off(self) -> bool:
        return bool(self.gone or self.stopped)

    @property
    def is_answering(self) -> bool:
        """Whether the worker answered recently, over a connection that is still open. Sends nothing."""
        with self._lock:
            is_open = any(link.is_open for links in self._idle.values() for link in links)
        return is_open and not (self.lost or self.stopped) and time.time() - self._answered < _STALE

    def _require_running(self) -> None:
        if self.stopped and not self.gone:
            self._diagnose(self)
        if self.is_off:
            raise Lost(self.gone or self.stopped)

    def start(self, words: list[str], program: bytes = b"") -> Connection:
        started = Connection(ssh_command.command(self.record, self.index, words), self.title, self._hear)
        try:
            started.greet(program)
        except BaseException as error:
            started.close()
            if isinstance(error, Lost) and not self.record.cloud:
                raise Lost(f"{error} {ssh_command.advice(str(error), self.place.host)}".strip()) from None
            raise
        return started

    @contextlib.contextmanager
    def connect(self, pool: str = "requests") -> Iterator[Connection]:
        """Yields a connection for this thread alone. It returns to the pool unless the block raises."""
        self._require_running()
        link = None
        try:
            link = self._reuse(pool) or self.run_agent("connection.gateway")
            yield link
        except BaseException as error:
            if link:
                link.close()
            if isinstance(error, Lost):
                if link:
                    self._diagnose(self)
                self.lost = self.gone or self.stopped or str(error)
                raise Lost(self.lost) from None
            raise
        connection.release()
        self.lost, self._answered = "", time.time()
        with self._lock:
            self._idle.setdefault(pool, []).append(link)

    def ask(self, do: str, **arguments: Any) -> Any:
        with self.connect() as link:
            return link.ask(do, **arguments)

    def _reuse(self, pool: str) -> Connection | None:
        with self._lock:
            link = self._idle[pool].pop() if self._idle.get(pool) else None
        if link is None:
            return None
        with contextlib.suppress(Lost):
            if link.is_open and (time.monotonic() - link.used < _STALE or link.ask("ping") is None):
                return link
        link.close()
        return self._reuse(pool)

    def run_agent(self, module: str) -> Connection:
        self._require_running()
        place = self.place
        words = ["env", f"PYTHONPATH={place.code}", place.python, "-Pm", f"dlnb.workers.agent.{module}", place.folder]
        try:
            return self.start(words)
        except Lost:
            if not self._diagnose(self):
                if self.stopped:
                    raise Lost(self.stopped) from None
                raise
        return self.start(words)

    def _hear(self, use: dict[str, Any] | None) -> None:
        self.use = use or self.use

    def close_connections(self) -> None:
        with self._lock:
            idle, self._idle = self._idle, {}
        links = [link for each in idle.values() for link in each]
        for link in links:
            link.disconnect()
        for link in links:
            link.close()
