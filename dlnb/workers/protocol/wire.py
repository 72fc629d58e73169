"""Messages over a pair of byte streams. Each is a JSON object and a body of bytes.

A worker's set-up runs this under whatever Python the machine has, from 3.8.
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

GREETING = b"\x00dlnb\x00"  # What comes before it was printed by a login script.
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
    """Pieces small enough to let heartbeats through, each after whether more follow."""
    size = 1 << 20
    for start in range(0, len(body) or 1, size):
        yield start + size < len(body), memoryview(body)[start : start + size]


def over_standard_streams() -> tuple[Wire, int]:
    """The worker's end, and the descriptor that it reads. A stray print or a child can no longer touch either."""
    source, sink = os.dup(0), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    with contextlib.suppress(OSError, AttributeError):  # With a larger pipe, a transfer takes fewer turns.
        import fcntl

        fcntl.fcntl(source, fcntl.F_SETPIPE_SZ, 1 << 20)
    wire = Wire(lambda into: os.readv(source, [into]), lambda content: os.write(sink, content))
    wire.write(GREETING)
    return wire, source


def every_second(action: Callable[[], None]) -> None:
    """For as long as this process lives."""

    def repeat() -> None:
        while True:
            time.sleep(1)
            with contextlib.suppress(OSError):  # A full disk must not stop the heart.
                action()

    threading.Thread(target=repeat, name="dlnb-heart", daemon=True).start()
