"""Sends messages over a pair of byte streams. A message is a JSON object and a body of bytes.

A worker's set-up runs this file under whatever Python the machine has, so it must work on Python 3.8.
"""

from __future__ import annotations

import contextlib
import json
import os
import struct
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

GREETING = b"\x00dlnb\x00"  # The worker's first bytes. Anything before them was printed by a login script.
_SIZES = struct.Struct(">II")


class Wire:
    def __init__(self, read_into: Callable[[memoryview], int], write: Callable[[memoryview], int]) -> None:
        self._read_into, self._write = read_into, write
        self._sending = threading.Lock()

    def send(self, message: dict[str, Any], body: bytes | bytearray = b"") -> None:
        head = json.dumps(message).encode()
        with self._sending:
            self.write(_SIZES.pack(len(head), len(body)) + head)
            self.write(body)

    def receive(self) -> tuple[dict[str, Any], bytearray]:
        head, body = _SIZES.unpack(self.read(_SIZES.size))
        return json.loads(self.read(head)), self.read(body)

    def write(self, content: bytes | bytearray) -> None:
        rest = memoryview(content)
        while rest:
            rest = rest[self._write(rest) :]

    def read(self, size: int) -> bytearray:
        content = bytearray(size)
        rest = memoryview(content)
        while rest:
            count = self._read_into(rest)
            if not count:
                raise EOFError
            rest = rest[count:]
        return content


def parts(body: bytes) -> Iterator[tuple[bool, Any]]:
    """Splits a body so that heartbeats can pass between the pieces. Yields (whether more follow, piece)."""
    size = 1 << 20
    for start in range(0, len(body) or 1, size):
        yield start + size < len(body), memoryview(body)[start : start + size]


def over_standard_streams() -> tuple[Wire, int]:
    """Returns a wire over stdin and stdout, and its read descriptor. Prints and children can't reach them."""
    source, sink = os.dup(0), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    with contextlib.suppress(OSError, AttributeError):  # A larger pipe needs fewer context switches.
        import fcntl

        fcntl.fcntl(source, fcntl.F_SETPIPE_SZ, 1 << 20)
    wire = Wire(lambda into: os.readv(source, [into]), lambda content: os.write(sink, content))
    wire.write(GREETING)
    return wire, source


def every_second(action: Callable[[], None]) -> None:
    """Calls `action` once a second in a background thread, until this process ends."""

    def repeat() -> None:
        while True:
            time.sleep(1)
            with contextlib.suppress(OSError):  # A full disk must not stop the heartbeat.
                action()

    threading.Thread(target=repeat, name="dlnb-heart", daemon=True).start()
