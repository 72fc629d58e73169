"""The sampler's own process, which no GIL holds up and which outlives a killed kernel long enough to say so.

It alone writes the stream. Each line on its input brings the kernel's records, and is answered with its own.
"""

import contextlib
import json
import os
import sys
import threading
import time
from collections import deque
from pathlib import Path
from typing import Any, NoReturn

from dlnb.profiler.sampler.readings import Probes
from dlnb.profiler.store import file_format, recordings_folder, records
from dlnb.profiler.store.records import End, Facts, Record

_BACKLOG = 100_000  # Records that wait for a kernel that holds its GIL.


class _Sampler:
    def __init__(self, setup: dict[str, Any]) -> None:
        self._origin, self._interval, self._path = setup["origin"], setup["interval"], Path(setup["path"])
        self._probes = Probes(setup["facts"]["pid"], Path(setup["root"]))
        self._unsent: deque[Record] = deque(maxlen=_BACKLOG)
        self._reading, self._writing = threading.Lock(), threading.RLock()
        self._stream: file_format.Stream | None = None
        try:
            self._stream = file_format.Stream(self._path)
        except OSError as error:
            self._lose_stream(error)
        self._write([Facts(setup["facts"])])
        self._add([self._probes.facts()])
        self._sample(everything=True)

    def run(self) -> NoReturn:
        threading.Thread(target=self._answer, daemon=True).start()
        threading.Thread(target=self._prepare, daemon=True).start()
        threading.Thread(target=self._watch_kernel, daemon=True).start()
        while True:
            time.sleep(self._interval - self._now() % self._interval)
            self._sample(everything=False)

    def _watch_kernel(self) -> None:
        """The end of the input doesn't always tell, since a forked worker may hold the pipe open."""
        while self._probes.tree.is_alive():
            time.sleep(1)
        self._end([End(self._now(), "killed")])

    def _prepare(self) -> None:
        self._add([self._probes.find_gpus()])
        with contextlib.suppress(OSError):
            recordings_folder.prune(self._path.parent)

    def _answer(self) -> None:
        with contextlib.suppress(OSError, ValueError):
            for line in sys.stdin.buffer:
                message = json.loads(line)
                received = list(map(records.decode, message["records"]))
                if message["fresh"]:
                    self._sample(everything=True)
                with self._writing:
                    self._write(received)
                    answer = [records.encode(self._unsent.popleft()) for _ in range(len(self._unsent))]
                    if received and isinstance(received[-1], End):
                        self._stream = None
                print(json.dumps(answer), flush=True)
        self._end([End(self._now(), "killed")])

    def _sample(self, everything: bool) -> None:
        if self._reading.acquire(timeout=1):  # A driver may hang.
            try:
                self._add(list(self._probes.read(self._now(), everything)))
            finally:
                self._reading.release()

    def _add(self, new: list[Record]) -> None:
        with self._writing:
            self._unsent.extend(new)
            self._write(new)

    def _write(self, new: list[Record]) -> None:
        try:
            if self._stream:
                self._stream.add(new)
        except OSError as error:
            self._lose_stream(error)

    def _lose_stream(self, error: OSError) -> None:
        self._stream = None
        self._unsent.append(Facts({"unsaved": f"{self._path.parent}: {error.strerror}"}))

    def _end(self, last: list[Record]) -> NoReturn:
        with self._writing:
            self._write(last)
            os._exit(0)

    def _now(self) -> float:
        return float(time.perf_counter() - self._origin)  # All processes share this clock.


def main(setup: dict[str, Any]) -> NoReturn:
    _Sampler(setup).run()
