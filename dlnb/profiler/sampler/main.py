"""Runs the sampler, in a process of its own: the kernel's GIL can't delay it, and it can record that the kernel died.

Only the sampler writes the recording's file. Each line of its input has the kernel's new records, and it answers each
with a line of its own new records.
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

from dlnb.profiler.sampler.readings import Readings
from dlnb.profiler.store import file_format, recordings_folder, records
from dlnb.profiler.store.records import End, Facts, Record

_BACKLOG = 100_000  # The most records to keep for a kernel that is too busy to fetch them.


class _Sampler:
    def __init__(self, setup: dict[str, Any]) -> None:
        self._start_time, self._interval, self._path = setup["origin"], setup["interval"], Path(setup["path"])
        self._readings = Readings(setup["facts"]["pid"], Path(setup["root"]))
        self._unsent: deque[Record] = deque(maxlen=_BACKLOG)
        self._reading, self._writing = threading.Lock(), threading.RLock()
        self._stream: file_format.Stream | None = None
        try:
            self._stream = file_format.Stream(self._path)
        except OSError as error:
            self._lose_stream(error)
        self._write([Facts(setup["facts"])])
        self._add([self._readings.facts()])
        self._sample(everything=True)

    def run(self) -> NoReturn:
        for job in (self._answer, self._prepare, self._watch_kernel):
            threading.Thread(target=job, daemon=True).start()
        while True:
            time.sleep(self._interval - self._now() % self._interval)
            self._sample(everything=False)

    def _watch_kernel(self) -> None:
        """The input may stay open after the kernel has died, since a forked DataLoader worker holds the pipe too."""
        while self._readings.tree.is_alive():
            time.sleep(1)
        self._exit()

    def _prepare(self) -> None:
        self._add([self._readings.find_gpus()])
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
        self._exit()

    def _sample(self, everything: bool) -> None:
        if self._reading.acquire(timeout=1):  # A GPU's driver may hang in another thread's reading.
            try:
                self._add(list(self._readings.read(self._now(), everything)))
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

    def _exit(self) -> NoReturn:
        """If the kernel has ended the recording, the stream is closed by now, and nothing is written."""
        with self._writing:
            self._write([self._readings.after_kill(), End(self._now(), "killed")])
            os._exit(0)

    def _now(self) -> float:
        return float(time.perf_counter() - self._start_time)  # All processes share this clock.


def main(setup: dict[str, Any]) -> NoReturn:
    _Sampler(setup).run()
