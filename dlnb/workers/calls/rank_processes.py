"""The driver's handle on a distributed run's rank processes, on this machine or on workers."""

import contextlib
import hmac
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from dlnb.core.errors import Lost
from dlnb.core.events import Emit, Noted, Printed
from dlnb.workers.agent.jobs import job_sync
from dlnb.workers.calls import local_modules
from dlnb.workers.calls.payload import Payload
from dlnb.workers.calls.rank_connection import SILENCE, RankConnection
from dlnb.workers.protocol.wire import parts
from dlnb.workers.transport import ssh_command
from dlnb.workers.transport.parallel import Parallel
from dlnb.workers.transport.worker import Worker

_GATHERING = 600.0  # Seconds that a job waits for its other workers.


class RanksLost(Lost):
    def __init__(self, text: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(text)
        self.ranks = frozenset(ranks)


class Answer(NamedTuple):
    rank: int
    request_id: int
    body: bytearray


class RankProcesses:
    def __init__(self, lines: Sequence[RankConnection], emit: Emit) -> None:
        self.lines, self.emit = list(lines), emit
        self.rank_connections: list[RankConnection] = []  # By rank.
        self.on_beat: Callable[[], None] = lambda: None
        self.on_close: Callable[[], None] = lambda: None
        self._inbox: SimpleQueue[Answer | None] = SimpleQueue()
        self._lost: dict[int, str] = {}
        self._turn, self._closing = 0, False
        self._threads = [
            threading.Thread(target=work, args=(line,), name="dlnb-ranks", daemon=True)
            for line in lines
            for work in (self._read, self._write)
        ]
        for thread in self._threads:
            thread.start()

    @classmethod
    def here(cls, emit: Emit) -> "RankProcesses":
        ssh_command.require()
        return cls([RankConnection.here()], emit)

    @classmethod
    def on(cls, workers: Sequence[Worker], emit: Emit) -> "RankProcesses":
        """Connects to the workers. One that has ended for good, as a spot instance may, is left out."""
        opened: list[RankConnection] = []

        def connect(worker: Worker) -> None:
            link, host = worker.run_agent("ranks.rank_supervisor"), worker.place.instance or worker.place.host
            opened.append(RankConnection(link, f"Worker {worker.index}", host, worker))

        try:
            outcomes = Parallel(workers).each(connect)
            for worker, outcome in zip(workers, outcomes, strict=True):
                if outcome and not (worker.gone and opened):
                    raise outcome
                if outcome:
                    emit(Noted(f"{worker.gone} The run does without it.", warning=True))
        except BaseException:
            for line in opened:
                line.close()
            raise
        return cls(sorted(opened, key=lambda line: line.worker.index if line.worker else 0), emit)

    @classmethod
    def in_job(cls, home: Path, token: str, emit: Emit) -> "RankProcesses":
        """For a detached job's driver on worker 0: waits until every other worker has connected."""
        lines, address = {0: RankConnection.here("Worker 0", home)}, os.environ["MASTER_ADDR"]
        with job_sync.listen(address, int(os.environ["MASTER_PORT"])) as server:
            server.settimeout(_GATHERING)
            while missing := set(range(int(os.environ["WORLD_SIZE"]))) - lines.keys():
                try:
                    end, (peer, *_) = server.accept()
                except TimeoutError:
                    raise Lost(f"Worker {min(missing)} did not join. It must be able to reach {address}.") from None
                with contextlib.suppress(OSError):
                    end.settimeout(SILENCE)
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    said = b"".join(end.recv(1) for _ in range(len(token) + 4))
                    if hmac.compare_digest(said[:-4], token.encode()):
                        lines[int(said[-4:])] = RankConnection(end, f"Worker {int(said[-4:])}", peer)
                        continue
                end.close()
        return cls([lines[index] for index in sorted(lines)], emit)

    def start(self, module: str, machines: Sequence[RankConnection]) -> None:
        """Starts rank N on `machines[N]`. Each rank calls `module.serve(channel)`. Earlier ranks are ended."""
        self._turn += 1
        self.rank_connections, self._lost = list(machines), {}
        for line in self.lines:
            own = [rank for rank, machine in enumerate(machines) if machine is line]
            sizes = {"WORLD_SIZE": str(len(machines)), "LOCAL_WORLD_SIZE": str(len(own))}
            ranks = [{"RANK": str(rank), "LOCAL_RANK": str(local)} | sizes for local, rank in enumerate(own)]
            path = [] if line.title else [os.path.abspath(each) for each in sys.path]  # noqa: PTH100
            line.outbox.put(({"start": module, "turn": self._turn, "ranks": ranks, "path": path}, b""))

    def live_workers(self) -> list[Worker]:
        return [line.worker for line in self.lines if line.worker and not line.lost]

    def send_modules(self, names: Iterable[str]) -> dict[str, str]:
        """Sends the local modules among `names` to the workers, if there are any, and returns their digests."""
        workers = self.live_workers()
        modules = local_modules.local_modules(names) if workers else []
        for worker in workers if modules else ():
            with worker.connect() as link:
                Payload([], modules).send_modules(worker, link)
        return {module.name: module.digest for module in modules}

    def send(self, rank: int, request_id: int, body: bytes) -> None:
        self.rank_connections[rank].outbox.put(({"to": rank, "request_id": request_id}, body))

    def abandon(self, rank: int, request_id: int) -> None:
        self.rank_connections[rank].outbox.put(({"to": rank, "abandon": request_id}, b""))

    def receive(self) -> Answer | None:
        """Returns the next answer, or None if none arrives within 0.1 s."""
        self.check()
        try:
            return self._inbox.get(timeout=0.1)
        except Empty:
            return None

    def check(self) -> None:
        lost = {rank: line.lost for rank, line in enumerate(self.rank_connections) if line.lost} | self._lost
        if lost:
            raise RanksLost(" ".join(dict.fromkeys(lost.values())), lost)

    def close(self) -> None:
        if self._closing:
            return
        self._closing = True
        for line in self.lines:
            line.outbox.put(({"end": True}, b""))
            line.outbox.put(None)
        limit = time.monotonic() + 5
        for thread in self._threads:  # Each machine closes its connection once it has sent the last output.
            thread.join(max(0, limit - time.monotonic()))
        for line in self.lines:
            line.close()
        for thread in self._threads:
            thread.join()
        self.on_close()

    def _write(self, line: RankConnection) -> None:
        with contextlib.suppress(OSError):
            while item := line.outbox.get():
                for more, part in parts(item[1]):
                    line.wire.send(item[0] | {"more": more}, part)
                del item, part

    def _read(self, line: RankConnection) -> None:
        turn, partial = 0, dict[int, bytearray]()
        try:
            while True:
                message, body = line.wire.receive()
                if "turn" in message:
                    turn, partial = message["turn"], {}
                elif "from" not in message:
                    self._note(line, message, current=turn == self._turn)
                elif turn == self._turn:
                    rank = message["from"]
                    partial[rank] = partial[rank].__iadd__(body) if rank in partial else body
                    if not message["more"]:
                        self._inbox.put(Answer(rank, message["request_id"], partial.pop(rank)))
        except (OSError, EOFError) as error:
            if not self._closing:
                if isinstance(error, TimeoutError):
                    how = f"has been silent for {SILENCE:g} s"
                else:
                    how = f"has hung up: {line.link.last_stderr() if line.link else ''}".rstrip(": ")
                line.lost = f"{line.title or 'The process that supervises the ranks'} {how}."
            line.disconnect()
            self._inbox.put(None)

    def _note(self, line: RankConnection, message: dict[str, Any], current: bool) -> None:
        if "printed" in message:
            self.emit(Printed(message["printed"]))
        elif "lost" in message and current:
            where = f" on {line.title[0].lower()}{line.title[1:]}" if line.title else ""
            self._lost[message["lost"]] = f"Rank {message['lost']}{where} {message['how']}."
            self._inbox.put(None)
        elif "beat" in message:
            line.beat, line.warned = message, message["warned"] or ""
            line.outbox.put(({"beat": True}, b""))
            self.on_beat()
