"""Supervises a distributed run's ranks on one machine: relays messages and output, and detects dead ranks."""

import contextlib
import os
import secrets
import signal
import socket
import sys
import threading
import time
from pathlib import Path
from typing import Any

import psutil

from dlnb.workers.agent.execution import processes, user_processes
from dlnb.workers.agent.execution.resource_use import Meter
from dlnb.workers.agent.storage.results import Results
from dlnb.workers.agent.storage.worker_folder import WorkerFolder
from dlnb.workers.protocol.hide_secrets import SecretMask
from dlnb.workers.protocol.wire import Wire, over_standard_streams

_FROZEN = 7.0  # Seconds without a message or CPU use, after which a rank counts as frozen.
_ON_DISK = 120.0  # The limit for a rank that waits for its disk, as in the first import on a new instance.
_NOTEBOOK_TIMEOUT = 300.0  # Seconds without a message from the notebook, as when a laptop is closed.
_SAVE_TIME = 600.0  # Seconds that the ranks then get to save.


class _RankProcess(user_processes.Rank):
    def __init__(self, module: str, env: dict[str, str], folder: Path, mask: SecretMask) -> None:
        self.socket, theirs = socket.socketpair()
        with contextlib.suppress(OSError):  # A buffer that holds a whole batch saves context switches.
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 21)
        with theirs:
            command = processes.module("ranks.rank_main", module, theirs.fileno())
            super().__init__(command, env, folder, mask, [theirs.fileno()])
        self.wire = Wire(self.socket.recv_into, self.socket.send)
        self.watched = psutil.Process(self.process.pid)
        self.heard, self.relaying = time.monotonic(), False
        self.failure = ""
        self._spent = 0.0

    def is_frozen(self) -> bool:
        """Silence alone doesn't prove a freeze: a long call may be holding the GIL while it uses the CPU."""
        with contextlib.suppress(psutil.Error):
            before, self._spent = self._spent, sum(self.watched.cpu_times()[:2])
            if self.relaying or self._spent != before:
                self.heard = time.monotonic()
            limit = _ON_DISK if self.watched.status() == psutil.STATUS_DISK_SLEEP else _FROZEN
            return time.monotonic() - self.heard > limit
        return False


class RankSupervisor:
    def __init__(self, wire: Wire, home: WorkerFolder | None) -> None:
        """`home` is None if the ranks run on the notebook's own machine rather than on a worker."""
        self._wire, self._home = wire, home
        self._mark = os.environ.get(processes.MARK) or (home.mark("crew") if home else "")
        self._mark += f"{secrets.token_hex(6)}/"
        self._meter = Meter(Path.cwd(), dict(os.environ) | (home.settings["devices"] | home.env() if home else {}))
        self._ranks: dict[int, _RankProcess] = {}
        self._lock = threading.RLock()  # Held while the processes are replaced, or their pipes are read.
        self._heard = time.monotonic()

    def serve(self) -> None:
        signal.signal(signal.SIGTERM, lambda *_: None)  # The driver gets the shutdown notice, and decides.
        processes.keep_freed_memory()
        address = self._home.settings["address"] if self._home else "127.0.0.1"
        threading.Thread(target=self._watch, daemon=True).start()
        # The worker counts as holding results for as long as its ranks could still write rescue files.
        with Results(self._home).working() if self._home else contextlib.nullcontext():
            with contextlib.suppress(OSError, EOFError):
                self._wire.send({"gpus": len(self._meter.cards), "address": address})
                while "end" not in (received := self._wire.receive())[0]:
                    self._heard = time.monotonic()
                    self._handle(*received)
                self._end()
            self._shut_down()

    def _handle(self, message: dict[str, Any], body: bytearray) -> None:
        if "to" in message:
            with contextlib.suppress(OSError):  # `_report` tells the driver of a dead rank.
                self._ranks[message["to"]].wire.send(message, body)
        elif "start" in message:
            with self._lock:
                self._end()
                self._wire.send({"turn": message["turn"]})
                for rank in message["ranks"]:
                    self._start(message["start"], rank, message["path"])

    def _start(self, module: str, rank: dict[str, str], path: list[str]) -> None:
        if home := self._home:
            inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
            env = user_processes.environment(home, rank, sys.executable, inherited)
        else:
            env = os.environ | user_processes.interfaces("127.0.0.1") | rank
            env |= {"PYTHONUNBUFFERED": "1", "MPLBACKEND": "agg"}
            env["PYTHONPATH"] = processes.python_path(*path)
        env.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # Otherwise torch warns about each address without a host name.
        folder = home.files if home else Path.cwd()
        proc = _RankProcess(module, env | {processes.MARK: self._mark}, folder, SecretMask(home.env() if home else {}))
        self._ranks[proc.number] = proc
        threading.Thread(target=self._relay, args=(proc,), daemon=True).start()

    def _relay(self, proc: _RankProcess) -> None:
        with contextlib.suppress(OSError, EOFError):
            while True:
                message, body = proc.wire.receive()
                proc.heard, proc.relaying = time.monotonic(), True
                if "beat" not in message and self._ranks.get(proc.number) is proc:
                    self._send(message | {"from": proc.number}, body)
                proc.relaying = False

    def _send(self, message: dict[str, Any], body: bytes | bytearray = b"") -> None:
        with contextlib.suppress(OSError):
            self._wire.send(message, body)

    def _watch(self) -> None:
        if self._home:
            threading.Thread(target=self._watch_notebook, daemon=True).start()
        due = 0.0
        while True:
            with contextlib.suppress(OSError, ValueError):  # Another thread closed the pipes meanwhile.
                user_processes.wait(list(self._ranks.values()))
            with self._lock:
                self._report()
                if time.monotonic() > due:
                    due = time.monotonic() + 1
                    self._beat()

    def _report(self, last: bool = False) -> None:
        for proc in self._ranks.values():
            ended = proc.process.poll() is not None
            for _, text in user_processes.printed([proc], last or ended):
                self._send({"printed": text})
            if ended and not proc.failure:
                self._report_lost(proc, proc.ending())

    def _report_lost(self, proc: _RankProcess, failure: str) -> None:
        proc.failure = failure
        self._send({"lost": proc.number, "how": failure})
        proc.signal(signal.SIGKILL, group=True)

    def _beat(self) -> None:
        use, warned = {}, None
        cards = self._meter.read()["gpus"] if self._meter.cards else []
        for proc in [each for each in self._ranks.values() if not each.failure]:
            if proc.is_frozen():
                self._report_lost(proc, f"has been frozen for {_FROZEN:g} s")
            with contextlib.suppress(psutil.Error):
                use[proc.number] = proc.watched.cpu_percent() / 100, proc.watched.memory_info().rss
        if self._home:
            self._home.limits.mark_busy()
            with contextlib.suppress(Exception):  # The cluster is being terminated.
                warned = self._home.shutdown_notice()
        self._send({"beat": use, "cards": cards, "warned": warned and warned.reason})

    def _watch_notebook(self) -> None:
        while time.monotonic() - self._heard < _NOTEBOOK_TIMEOUT:
            time.sleep(1)
        self._shut_down()

    def _shut_down(self) -> None:
        """Ends the ranks after the driver has gone. On a worker, they first get time to save."""
        procs, limit = list(self._ranks.values()), time.monotonic() + (_SAVE_TIME if self._home else 0)
        for each in procs:
            with contextlib.suppress(OSError):
                each.socket.shutdown(socket.SHUT_RDWR)
        with contextlib.ExitStack() as saving:
            with contextlib.suppress(OSError):  # The cluster is being terminated.
                if self._home:
                    saving.enter_context(Results(self._home).saving())
            while time.monotonic() < limit and any(each.running() for each in procs):
                time.sleep(0.1)
        processes.end(self._mark)
        os._exit(0)

    def _end(self) -> None:
        with self._lock:
            self._report(last=True)
            ending, self._ranks = self._ranks, {}
            for proc in ending.values():
                proc.close()
                proc.socket.close()


def join(home: WorkerFolder, address: str, port: int, token: str) -> None:
    """In a detached job: connects to the driver process on worker 0, and serves it."""
    limit = time.monotonic() + _SAVE_TIME
    while True:
        try:
            line = socket.create_connection((address, port), 10)
            break
        except OSError as error:
            if time.monotonic() > limit:
                sys.exit(f"dlnb: worker 0 can't be reached at {address}: {error}")
            time.sleep(0.2)
    line.settimeout(None)
    line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    line.sendall(f"{token}{int(os.environ['GROUP_RANK']):04}".encode())
    RankSupervisor(Wire(line.recv_into, line.send), home).serve()


if __name__ == "__main__":
    RankSupervisor(over_standard_streams()[0], WorkerFolder(Path(sys.argv[1])) if sys.argv[1:] else None).serve()
