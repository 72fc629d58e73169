"""The driver's connection to the process that supervises one machine's ranks, agent/ranks/rank_supervisor.py."""

import contextlib
import socket
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import psutil

from dlnb.core.errors import Lost
from dlnb.workers.agent.execution import processes
from dlnb.workers.protocol.wire import Wire
from dlnb.workers.transport.connection import Connection
from dlnb.workers.transport.worker import Worker

SILENCE = 11.0  # Seconds. The supervising process beats every second, and reports a frozen rank sooner than this.


class RankConnection:
    def __init__(
        self, end: Connection | socket.socket, name: str, host: str = "", worker: Worker | None = None
    ) -> None:
        self.name, self.title, self.worker = name, f"{name} ({host})" if host else name, worker
        self.lost = self.warned = ""
        self.link = end if isinstance(end, Connection) else None
        self.beat: dict[str, Any] = {"beat": {}, "cards": []}
        self._socket, self._close = end.socket if isinstance(end, Connection) else end, end.close
        self.wire = Wire(self._socket.recv_into, self._write)
        self.outbox: SimpleQueue[tuple[dict[str, Any], bytes] | None] = SimpleQueue()
        try:
            about = self.wire.receive()[0]
        except (OSError, EOFError) as error:
            end.close()
            raise Lost(f"{self.title or 'A process'} did not start: {str(error) or 'the connection closed'}.") from None
        self.gpus, self.address = int(about["gpus"]), str(about["address"])
        self._socket.settimeout(SILENCE)

    @classmethod
    def here(cls, name: str = "", *home: Path) -> "RankConnection":
        command = ["env", f"PYTHONPATH={processes.python_path()}", *processes.module("ranks.rank_supervisor", *home)]
        link = Connection(command, name or "This machine")
        link.greet()
        return cls(link, name)

    def _write(self, content: memoryview) -> int:
        while True:  # A slow write is no failure. Only a read that times out shows a lost machine.
            with contextlib.suppress(TimeoutError):
                return self._socket.send(content)

    def disconnect(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.disconnect()
        if self.link and self.link.is_open and not self.worker:
            with contextlib.suppress(psutil.Error):  # Kill this machine's ranks, since a frozen supervisor can't.
                for child in psutil.Process(self.link.pid).children(recursive=True):
                    child.kill()
        self._close()
