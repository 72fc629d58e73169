"""Joins a rank to torch's process groups, and measures the speed of its device and of its links."""

import socket
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from statistics import median
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from dlnb.pipeline.common.devices import CPU, synchronize
from dlnb.pipeline.plans.topology import Link

_JOIN_TIMEOUT = timedelta(seconds=60)
_WAIT_TIMEOUT = timedelta(hours=1)  # Only for a rank that is busy. The worker's agent notices a dead or frozen rank.
_SAMPLE = 1 << 22  # Bytes.


class OutOfSync(Exception):
    """The ranks no longer agree on what comes next, so none can be relied on."""


@contextmanager
def collective() -> Iterator[None]:
    """Surrounds an operation that several ranks take part in. If it fails, they are out of sync."""
    try:
        yield
    except Exception as error:
        raise OutOfSync(f"{type(error).__name__}: {error}") from error


def start_store(address: str, size: int) -> tuple[TCPStore, int]:
    """Starts the rendezvous store. It gets a socket bound to `address`, or it would listen on every interface."""
    server = socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
    port = server.getsockname()[1]
    return TCPStore(address, port, size, True, _JOIN_TIMEOUT, False, master_listen_fd=server.detach()), port


def connect_to_store(address: str, port: int, size: int) -> TCPStore:
    return TCPStore(address, port, size, False, _JOIN_TIMEOUT)


class Group:
    """Control messages go by gloo. Tensors go by NCCL, or else by gloo too, which needs them on the CPU."""

    def __init__(self, store: Any, rank: int, size: int, device: torch.device, nccl: bool) -> None:
        self.rank, self.size, self.device = rank, size, device
        self.comm_device = device if nccl else CPU
        self._nccl = nccl
        # The subgroups, by their ranks.
        self.for_control: dict[tuple[int, ...], Any] = {}
        self.for_tensors: dict[tuple[int, ...], Any] = {}
        if device.type == "cuda":
            torch.cuda.set_device(device)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=_WAIT_TIMEOUT)
        self.tensors = dist.new_group(timeout=_WAIT_TIMEOUT, backend="nccl") if nccl else dist.group.WORLD
        dist.all_reduce(torch.zeros(1, device=self.comm_device), group=self.tensors)

    def make_subgroups(self, sets: Sequence[tuple[int, ...]], pairs: Sequence[tuple[int, int]]) -> None:
        """Makes subgroups, and connects pairs. Every rank must call this with the same arguments.

        NCCL connects two ranks at their first message, which blocks both, so each pair exchanges a message here.
        """
        for ranks in (each for each in sets if each not in self.for_control):
            control = self.for_control[ranks] = dist.new_group(list(ranks), _WAIT_TIMEOUT, "gloo")
            self.for_tensors[ranks] = dist.new_group(list(ranks), _WAIT_TIMEOUT, "nccl") if self._nccl else control
        for pair in pairs if self._nccl else ():
            if self.rank in pair:
                self._round_trip(*pair, 1)

    def measure_link(self) -> Link | None:
        """Measures the link to the next rank. The last rank has none."""
        found = None
        for first in sorted({self.rank - 1, self.rank} & set(range(self.size - 1)), key=lambda rank: rank % 2):
            latency = median([self._round_trip(first, first + 1, 1) for _ in range(9)]) / 2
            seconds = min(self._round_trip(first, first + 1, _SAMPLE) for _ in range(2)) / 2
            if first == self.rank:
                found = Link(latency, _SAMPLE / max(seconds - latency, seconds / 2))
        return found

    def _round_trip(self, first: int, second: int, size: int) -> float:
        sample = torch.zeros(size, dtype=torch.uint8, device=self.comm_device)
        steps: list[Any] = [dist.send, dist.recv] if self.rank == first else [dist.recv, dist.send]
        start = time.perf_counter()
        for step in steps:
            step(sample, first + second - self.rank, self.tensors)
        synchronize([self.comm_device])
        return time.perf_counter() - start


def machine() -> str:
    """An id that is the same for processes that share their cores and memory."""
    return f"{socket.gethostname()}/{uuid.getnode()}"


def time_matmul(device: torch.device, precision: torch.dtype | None) -> float:
    """Seconds for one multiplication in a large matrix product."""
    size = 4096 if device.type == "cuda" else 384
    matrix, times = torch.ones(size, size, dtype=precision or torch.float32, device=device), []
    for _ in range(4):
        start = time.perf_counter()
        matrix @ matrix
        synchronize([device])
        times.append(time.perf_counter() - start)
    return min(times) / size**3
