"""A connection to one process on a worker, through its stdin and stdout."""

import contextlib
import os
import socket
import subprocess
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import IO, Any

from dlnb.core import errors
from dlnb.core.errors import Lost
from dlnb.workers.protocol.wire import GREETING, Wire

SILENCE = 30.0  # Seconds without a heartbeat, after which a worker is lost.
_last_used: weakref.WeakKeyDictionary[threading.Thread, "Connection"] = weakref.WeakKeyDictionary()
_handing_over = threading.Lock()  # Keeps `disconnect` from cutting a connection that another thread has taken.


class Connection:
    def __init__(self, command: Sequence[str], title: str, on_beat: Callable[[Any], None] = lambda use: None) -> None:
        self._title, self._on_beat, self._disconnected = title, on_beat, False
        self.socket, theirs = socket.socketpair()
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            theirs.setblocking(True)
            # A new session, since Jupyter sends an interrupt to the kernel's whole process group.
            ends: dict[str, Any] = {"stdin": theirs, "stdout": theirs, "stderr": self._stderr}
            self._process = subprocess.Popen(command, start_new_session=True, **ends)
        with contextlib.suppress(OSError):
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 21)
        self.socket.settimeout(SILENCE)
        self.wire = Wire(self.socket.recv_into, self.socket.send)
        self.used, self.pid = time.monotonic(), self._process.pid
        self.close = weakref.finalize(self, _close, self.socket, self._process, self._stderr, os.getpid())

    def greet(self, program: bytes = b"") -> None:
        _last_used[threading.current_thread()] = self
        try:
            self.wire.write(program)
            heard = b""
            while heard != GREETING:
                heard = (heard + self.wire.read(1))[-len(GREETING) :]
        except (OSError, EOFError) as error:
            raise self._lost(error) from None

    def send(self, message: dict[str, Any], body: bytes = b"") -> None:
        _last_used[threading.current_thread()] = self
        try:
            self.wire.send(message, body)
        except TimeoutError as error:
            raise self._lost(error) from None
        except OSError:
            while True:  # Raises the worker's reason for hanging up, if it gave one.
                self.receive()

    def receive(self) -> tuple[dict[str, Any], bytearray]:
        while True:
            try:
                message, body = self.wire.receive()
            except (OSError, EOFError) as error:
                raise self._lost(error) from None
            self.used = time.monotonic()
            if "error" in message:
                raise getattr(errors, message["error"])(f"{self._title}: {message['text']}")
            if "beat" not in message:
                return message, body
            self._on_beat(message["beat"])

    def ask(self, do: str, **arguments: Any) -> Any:
        self.send({"do": do, **arguments})
        return self.answer()

    def answer(self) -> Any:
        return self.receive()[0]["done"]

    @property
    def is_open(self) -> bool:
        return self.close.alive and not self._disconnected and self._process.poll() is None

    def disconnect(self) -> None:
        """Safe from any thread. The thread that is using the connection gets an error, unless it has its answer."""
        self._disconnected = True
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def _lost(self, error: BaseException) -> Lost:
        if isinstance(error, TimeoutError):
            return Lost(f"{self._title} has been silent for {SILENCE:g} s.")
        return Lost(f"{self._title} can't be reached: {self.last_stderr() or 'the connection closed'}.")

    def last_stderr(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        said = ""
        with contextlib.suppress(ValueError):
            self._stderr.seek(0)
            lines = self._stderr.read()[-4000:].decode(errors="replace").splitlines()
            changed = [line.strip("@ ") for line in lines if "HAS CHANGED" in line]
            said = " ".join([*changed, *[line.strip() for line in lines if line.strip()][-3:]])
        return said.rstrip(".")


def disconnect(thread: threading.Thread) -> None:
    with _handing_over:
        if connection := _last_used.get(thread):
            connection.disconnect()


def release() -> None:
    """Marks this thread as done with its connection, which other threads may now use."""
    with _handing_over:
        _last_used.pop(threading.current_thread(), None)


def _close(ours: socket.socket, process: subprocess.Popen[bytes], stderr: IO[bytes], owner: int) -> None:
    if os.getpid() != owner:  # A loader's forked process shares the socket.
        return
    with contextlib.suppress(OSError):
        ours.shutdown(socket.SHUT_RDWR)
    ours.close()
    stderr.close()
    try:
        process.wait(2)  # Give the process time to end its children.
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
