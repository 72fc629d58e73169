"""A rank's place in torch's process groups, and what it measures of its device and its links."""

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

_JOINING = timedelta(seconds=60)
_WAITING = timedelta(hours=1)  # For a rank that lives and works. One that doesn't is found by its keeper.
_SAMPLE = 1 << 22  # Bytes.


class OutOfSync(Exception):
    """The ranks no longer agree on what comes next, so none can be relied on."""


@contextmanager
def together() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise OutOfSync(f"{type(error).__name__}: {error}") from error


def host(address: str, size: int) -> tuple[TCPStore, int]:
    """The store would listen on every interface, so it gets a socket that is bound to one."""
    server = socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
    port = server.getsockname()[1]
    return TCPStore(address, port, size, True, _JOINING, False, master_listen_fd=server.detach()), port


class Group:
    """Small words go by gloo. Tensors go by NCCL, or else by gloo too, which takes them only from the CPU."""

    def __init__(self, store: Any, rank: int, size: int, device: torch.device, nccl: bool) -> None:
        self.rank, self.size, self.device = rank, size, device
        self.wire = device if nccl else CPU
        self._nccl = nccl
        self._made: dict[tuple[int, ...], tuple[Any, Any]] = {}
        if device.type == "cuda":
            torch.cuda.set_device(device)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=_WAITING)
        self.tensors = dist.new_group(timeout=_WAITING, backend="nccl") if nccl else dist.group.WORLD
        dist.all_reduce(torch.zeros(1, device=self.wire), group=self.tensors)

    @staticmethod
    def store(address: str, port: int, size: int) -> TCPStore:
        return TCPStore(address, port, size, False, _JOINING)

    def form(self, sets: Sequence[tuple[int, ...]], pairs: Sequence[tuple[int, int]]) -> None:
        """Every rank calls this alike. NCCL connects two ranks at their first message, which blocks both."""
        for ranks in (each for each in sets if each not in self._made):
            words = dist.new_group(list(ranks), _WAITING, "gloo")
            self._made[ranks] = words, dist.new_group(list(ranks), _WAITING, "nccl") if self._nccl else words
        for pair in pairs if self._nccl else ():
            if self.rank in pair:
                self._round_trip(*pair, 1)

    def words_among(self, ranks: tuple[int, ...]) -> Any:
        return self._made[ranks][0]

    def tensors_among(self, ranks: tuple[int, ...]) -> Any:
        return self._made[ranks][1]

    def measure_link(self) -> Link | None:
        """To the next rank."""
        found = None
        for first in sorted({self.rank - 1, self.rank} & set(range(self.size - 1)), key=lambda rank: rank % 2):
            latency = median([self._round_trip(first, first + 1, 1) for _ in range(9)]) / 2
            seconds = min(self._round_trip(first, first + 1, _SAMPLE) for _ in range(2)) / 2
            if first == self.rank:
                found = Link(latency, _SAMPLE / max(seconds - latency, seconds / 2))
        return found

    def _round_trip(self, first: int, second: int, size: int) -> float:
        sample = torch.zeros(size, dtype=torch.uint8, device=self.wire)
        steps: list[Any] = [dist.send, dist.recv] if self.rank == first else [dist.recv, dist.send]
        start = time.perf_counter()
        for step in steps:
            step(sample, first + second - self.rank, self.tensors)
        synchronize([self.wire])
        return time.perf_counter() - start


def machine() -> str:
    """Tells processes that share their cores and memory."""
    return f"{socket.gethostname()}/{uuid.getnode()}"


def pace(device: torch.device, precision: torch.dtype | None) -> float:
    """Seconds for one multiplication in a large matrix product."""
    size = 4096 if device.type == "cuda" else 384
    matrix, times = torch.ones(size, size, dtype=precision or torch.float32, device=device), []
    for _ in range(4):
        start = time.perf_counter()
        matrix @ matrix
        synchronize([device])
        times.append(time.perf_counter() - start)
    return min(times) / size**3
