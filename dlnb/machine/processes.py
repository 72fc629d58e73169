"""Measures the CPU, memory and disk use of a process and all its descendants."""

import contextlib
import math
import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import psutil

SAMPLER = "dlnb.profiler.sampler.main"  # A child with this in its command line is the profiler, and is left out.
_GONE = (psutil.Error, OSError, KeyError, IndexError)  # A process may end between any two reads.
_WAIT_FACTOR = 200  # After a slow reading, the next one waits this many times as long as it took.


class Memory(NamedTuple):
    resident: int
    held: int  # Without mapped files, which the system can drop.


class Tree:
    def __init__(self, pid: int) -> None:
        self._root = psutil.Process(pid)
        self._children: dict[int, Any] = {}
        self._wanted: dict[Any, bool] = {}
        self._extra = Memory(0, 0)  # What the children add, as of the last reading of PSS.
        self._private: dict[int, int] = {}  # Each child's memory at that time.
        self._scan_due = self._pss_due = 0.0
        with contextlib.suppress(*_GONE):  # Scan now, or the children's past use would later count as new.
            self._scan(-math.inf)

    @property
    def pids(self) -> list[int]:
        return [self._root.pid, *self._children]

    def is_alive(self) -> bool:
        """A killed process has no address space from the first moment, though freeing it may take seconds."""
        try:
            root = self._root
            return bool(root.is_running() and root.status() != psutil.STATUS_ZOMBIE and root.memory_info().vms)
        except psutil.Error:
            return False

    def refresh(self) -> None:
        """Looks for children and reads their PSS (proportional set size), as often as that stays cheap."""
        now, start = time.perf_counter(), time.thread_time()
        if now >= self._scan_due:
            self._scan(now)
        if self._children and (now >= self._pss_due or not self._private):
            self._read_pss()
            self._pss_due = now + min(10.0, _WAIT_FACTOR * (time.thread_time() - start))

    def cpu_seconds(self) -> float:
        """The total CPU time, including that of children that have ended."""
        return sum(sum(times[:4]) for _, times in self._each(lambda process: process.cpu_times()))

    def disk_bytes(self) -> tuple[int, int]:
        """The bytes read, and the bytes written."""
        counters = [self._root.io_counters(), *(io for _, io in self._each(lambda child: child.io_counters(), False))]
        return sum(io.read_bytes for io in counters), sum(io.write_bytes for io in counters)

    def memory(self) -> Memory:
        """Pages that forked children share count once."""
        own = _memory(self._root)
        now = {pid: memory.held for pid, memory in self._each(_memory, False)}
        if not now:
            self._private, self._extra = {}, Memory(0, 0)
            return own
        if self._private.keys() - now.keys():  # A child has ended, and its memory is freed.
            self._pss_due = 0
        grown = sum(held - self._private.get(pid, held) for pid, held in now.items())
        return Memory(*(mine + max(0, extra + grown) for mine, extra in zip(own, self._extra, strict=True)))

    def runnable(self) -> int:
        """The number of threads that are running or waiting for a core. It works only on Linux."""
        count = 0
        for pid in self.pids:
            with contextlib.suppress(*([] if pid == self._root.pid else _GONE)):
                for task in Path(f"/proc/{pid}/task").iterdir():
                    with contextlib.suppress(*_GONE):
                        count += _read(f"{task}/stat").rpartition(b") ")[2][:1] == b"R"
        return count

    def _scan(self, now: float) -> None:
        start, found = time.thread_time(), self._root.children(recursive=True)
        self._wanted = {child: self._wanted.get(child) or self._is_wanted(child) for child in found}
        self._children = {child.pid: child for child in found if self._wanted[child]}
        self._scan_due = now + min(5.0, _WAIT_FACTOR * (time.thread_time() - start))

    def _is_wanted(self, child: Any) -> bool:
        try:
            return SAMPLER not in child.cmdline()
        except psutil.Error:
            return False

    def _read_pss(self) -> None:
        own = _memory(self._root)
        shares = [share for _, share in self._each(_pss)]
        if shares:
            self._extra = Memory(*(sum(parts) - mine for mine, *parts in zip(own, *shares, strict=True)))
            self._private = {pid: memory.held for pid, memory in self._each(_memory, False)}

    def _each(self, read: Callable[[Any], Any], with_root: bool = True) -> Iterator[tuple[int, Any]]:
        for process in [*[self._root] * with_root, *self._children.values()]:
            with contextlib.suppress(*_GONE):
                yield process.pid, read(process)


class Meter:
    """Turns a tree's running total into a rate. The total dips while a child ends, and jumps when a child is found."""

    def __init__(self, total: float) -> None:
        self._counted, self._dipped = total, False

    def rate(self, total: float, seconds: float, most: float = math.inf) -> float:
        if total < self._counted and self._dipped:  # A child has ended, and no parent inherited its total.
            self._counted = total
        self._dipped = total < self._counted
        self._counted = max(self._counted, total - most * (seconds + 2))
        amount = min(max(0.0, total - self._counted), most * seconds)
        self._counted += amount
        return amount / seconds


def kill_group(process: "subprocess.Popen[Any]") -> None:
    """Kills a process that was started in a session of its own, with the processes that it has started."""
    with contextlib.suppress(OSError):
        os.killpg(process.pid, signal.SIGKILL) if hasattr(os, "killpg") else process.kill()


def own_peak() -> int:
    """The peak resident memory of this process, or 0 if the system doesn't report it."""
    try:
        return _kilobytes("/proc/self/status", b"VmHWM:", b"VmHWM:")[0]
    except _GONE:
        return 0


def _memory(process: Any) -> Memory:
    if not psutil.LINUX:
        return Memory(*[process.memory_info().rss] * 2)
    resident, files = _kilobytes(f"/proc/{process.pid}/status", b"VmRSS:", b"RssFile:")
    return Memory(resident, resident - files)


def _pss(process: Any) -> Memory:
    """The process's PSS, in which a shared page is divided among the processes that map it."""
    with contextlib.suppress(*_GONE):
        share, files = _kilobytes(f"/proc/{process.pid}/smaps_rollup", b"\nPss:", b"Pss_File:")
        return Memory(share, share - files)
    try:
        full = process.memory_full_info()
    except psutil.AccessDenied:
        return _memory(process)
    return Memory(*[getattr(full, "pss", full.uss)] * 2)


def _kilobytes(path: str, required: bytes, optional: bytes) -> tuple[int, int]:
    text = _read(path)
    first, second = (text.partition(key)[2].split(None, 1) for key in (required, optional))
    return 1024 * int(first[0]), 1024 * int(second[0]) if second else 0


def _read(path: str) -> bytes:
    """Takes a third of the time that `open` takes."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.read(descriptor, 8192)
    finally:
        os.close(descriptor)
