"""The entry point of a distributed run's rank: starts its heartbeat at once, and then runs the given module."""

import contextlib
import importlib
import os
import socket
import sys
import threading
import types
from collections.abc import Callable
from queue import SimpleQueue

from dlnb.workers.agent.execution import processes
from dlnb.workers.protocol.wire import Wire, every_second, parts


class RankChannel:
    def __init__(self, line: socket.socket) -> None:
        self.on_abandon: Callable[[int], None] = lambda request_id: None  # Called in another thread.
        self._wire = Wire(line.recv_into, line.send)
        self._inbox: SimpleQueue[tuple[int, bytearray] | None] = SimpleQueue()
        every_second(lambda: self._wire.send({"beat": True}))
        threading.Thread(target=self._listen, daemon=True).start()

    def receive(self) -> tuple[int, bytearray] | None:
        """Waits for a request's number and body. Returns None once the driver has gone."""
        return self._inbox.get()

    def send(self, request_id: int, body: bytes) -> None:
        with contextlib.suppress(OSError):
            for more, part in parts(body):
                self._wire.send({"request_id": request_id, "more": more}, part)

    def _listen(self) -> None:
        whole = bytearray()
        with contextlib.suppress(OSError, EOFError):
            while True:
                message, body = self._wire.receive()
                if "abandon" in message:
                    self.on_abandon(message["abandon"])
                    continue
                whole = whole.__iadd__(body) if whole else body
                if not message["more"]:
                    self._inbox.put((message["request_id"], whole))
                    whole = bytearray()
        self._inbox.put(None)
        self.on_abandon(sys.maxsize)


def main(module: str, descriptor: str) -> None:
    processes.keep_freed_memory()
    os.set_inheritable(int(descriptor), False)
    channel = RankChannel(socket.socket(fileno=int(descriptor)))
    vars(sys)["dlnb_member"], sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
    sys.argv[:] = [""]
    importlib.import_module(module).serve(channel)
    os._exit(0)  # A normal exit might wait forever for a process group's threads.


if __name__ == "__main__":
    main(*sys.argv[1:])
