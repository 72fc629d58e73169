"""How much memory a run may take on each device, and how much it takes as the system counts it.

On a CPU that is resident memory, and on a GPU what torch has reserved. The weights count, and so does all that the run
adds. What grows while the run's own code is not running, such as an import or the user's data, is left out.
"""

import ctypes
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache

import psutil
import torch
from torch import Tensor, nn

from dlnb.core.interrupts import interrupt_safe
from dlnb.machine.memory import free_on
from dlnb.pipeline.common import autograd_graphs, pages
from dlnb.pipeline.common.devices import CPU

# Python and the allocator vary by megabytes, so a smaller budget than this is counted in tensors alone.
RESOLUTION = 32_000_000
_HEADROOM = {"cpu": 1.03, "cuda": 1.1}  # A GPU's allocator splits its blocks, and keeps a pool for each stream.
_WORKSPACES = 64_000_000  # Those of cuBLAS and cuDNN.
_LOGIT_BYTES = {"cpu": 24_000_000, "cuda": 128_000_000}
_SAMPLE_EVERY = 0.002  # Seconds.
_MARGIN = 20_000_000  # Bytes that a step can touch before the watching thread has handed memory back.


_process = cache(psutil.Process)


def resident() -> int:
    """This process's resident bytes, without the pages of files, which are libraries or weights."""
    counters = _process(os.getpid()).memory_info()
    return int(counters.rss - getattr(counters, "shared", 0))


def return_free_memory() -> None:
    """glibc keeps freed tensors' pages for later, and the system counts them until they are handed back."""
    if psutil.LINUX and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def with_headroom(size: float, device: torch.device) -> int:
    return int(size * _HEADROOM[device.type]) + _WORKSPACES * (device.type == "cuda")


def without_headroom(limit: int, device: torch.device) -> float:
    """The bytes of tensors that fit in `limit`, if nothing has measured what the run adds beside them."""
    margin = _WORKSPACES if device.type == "cuda" else min(_MARGIN, limit / 10) * (limit >= RESOLUTION)
    return (limit - margin) / _HEADROOM[device.type]


class Budget:
    def __init__(self, memory: int | None, devices: Sequence[torch.device], held: Callable[[], list[Tensor]]) -> None:
        """`memory` is for each entry of `devices`. `held()` lists the weights, their gradients and their state."""
        self.memory, self._held = memory, held
        self._entries = Counter(map(_pool, devices))
        if memory:
            return_free_memory()
        self._weights_each = autograd_graphs.size(each for each in held() if isinstance(each, nn.Parameter)) // len(
            devices
        )
        self._peaks = Counter[torch.device]()
        self.pager: pages.Pager | None = None  # Set once the run offloads.
        self.window = 0  # Bytes of RAM for the offloaded weights that are in use.
        self._frozen_in_files = self._trained_in_files = 0
        self.recount(lambda _: False)
        # For each pool, the bytes that are not the run's.
        self._others = {pool: _in_use(pool) - self.held_on(pool) for pool in {*self._entries, CPU}}
        self._others[CPU] += self._frozen_in_files + self._trained_in_files
        self._left_at: int | None = resident()
        self.copies = 0  # Bytes of the best weights, which plans reckon with already.
        self.overhead = 0  # Resident bytes that the run has added beside its tensors.
        self._limit = self.limit()

    def recount(self, is_offloaded: Callable[[Tensor], bool]) -> None:
        """Call this when weights have moved.

        `from_pretrained` may map weights from their file, and `resident` leaves those out. The first update copies
        the trained ones, page by page.
        """
        self._is_offloaded, before = is_offloaded, self._in_files(CPU)
        mapped = [each for each in self._held() if not is_offloaded(each) and pages.is_in_a_file(each)]
        self._trained_in_files = autograd_graphs.size(each for each in mapped if each.requires_grad)
        self._frozen_in_files = autograd_graphs.size(mapped) - self._trained_in_files
        if self.pager:  # The peak has counted those weights as if they were read whole, and now they won't be.
            self._peaks[CPU] -= min(self._peaks[CPU], max(0, before - self._in_files(CPU)))

    def include(self, found: Iterable[Tensor]) -> None:
        """These tensors were there before the run, and count as its own from now on."""
        in_memory = [each for each in found if not pages.is_in_a_file(each)]
        for pool in self._others:
            self._others[pool] -= autograd_graphs.size(each for each in in_memory if _pool(each.device) == pool)

    def held_on(self, device: torch.device) -> int:
        found = (tensor for tensor in self._held() if _pool(tensor.device) == _pool(device))
        return autograd_graphs.size(tensor for tensor in found if not self._is_offloaded(tensor))

    def free(self, device: torch.device) -> int:
        """The memory that the model takes now counts as free, since every plan's need includes it."""
        return free_on(device) + self.held_on(device) - self._in_files(device)

    def limit(self) -> int:
        """The bytes of RAM that the run may take."""
        return self.memory * self._entries[CPU] if self.memory and CPU in self._entries else self.free(CPU)

    def room_beside(self, fixed: float) -> float:
        """The bytes of RAM that are left for activations, beside `fixed` bytes of weights, gradients and state."""
        return (self.limit() - self.overhead) / _HEADROOM["cpu"] - fixed - self.window

    def logit_bytes(self) -> int:
        """The size of a slice of a language model's logits. A GPU needs more tokens at once to be busy."""
        most = _LOGIT_BYTES["cpu" if CPU in self._entries else "cuda"]
        return min(most, max(1, (self.memory - self._weights_each * (not self.pager)) // 12)) if self.memory else most

    def measure_overhead(self) -> None:
        """Call this while the run holds no activations. Libraries keep buffers of their own, such as MKL's."""
        if self.memory and (limit := self.limit()) >= RESOLUTION:
            return_free_memory()
            # In a background run, another cell's variables would look like the run's own.
            self.overhead = max(0, min(limit // 4, self.used(CPU) - self.held_on(CPU) - self.copies))

    def used(self, device: torch.device) -> int:
        pool = _pool(device)
        paged = self.pager.in_memory() if self.pager and pool == CPU else 0
        return _in_use(pool) - self._others[pool] + self._in_files(pool) + paged

    def make_room(self, size: int) -> None:
        """Hands freed memory back if `size` more bytes would cross the limit. The watching thread could be too late."""
        if self.window and self._limit >= RESOLUTION and self.used(CPU) + size > self._limit - _MARGIN:
            return_free_memory()

    def before_update(self) -> None:
        self._trained_in_files = 0

    def peak(self) -> int:
        return self._peaks.total()

    def peaks(self, devices: Sequence[torch.device], shares: Sequence[float]) -> tuple[int, ...]:
        """The most that the run has taken, for each stage. Stages in the same memory divide it by their `shares`."""
        pools = list(map(_pool, devices))
        totals = {pool: sum(s for each, s in zip(pools, shares, strict=True) if each == pool) or 1 for pool in pools}
        most = {pool: max(self._peaks[pool], self.held_on(pool)) for pool in totals}
        return tuple(int(most[pool] * share / totals[pool]) for pool, share in zip(pools, shares, strict=True))

    @interrupt_safe
    def counting(self, watch: bool) -> Iterator[None]:
        """The run's own code runs inside, and with `watch` so does `watching`."""
        if self._left_at is None:
            yield
            return
        self._others[CPU] += resident() - self._left_at
        self._left_at = None
        try:
            with self.watching() if watch else nullcontext():
                yield
        finally:
            self.note()
            self._left_at = resident()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Inside, a thread notes the peak, and keeps it within the limit.

        To do that it hands freed memory back, but only near the limit, since taking it again costs time.
        """
        done = threading.Event()
        thread = threading.Thread(None, self._watch, "dlnb-memory", (done,), daemon=True)
        try:
            thread.start()
            yield
        finally:
            done.set()
            if thread.ident:
                thread.join()

    def note(self) -> None:
        """Counts the present use towards the peak."""
        for pool in self._others:
            self._peaks[pool] = max(self._peaks[pool], self.used(pool))

    def limit_gpus(self, cleanup: ExitStack) -> None:
        """Until `cleanup` closes, torch raises an error instead of reserving more than `memory` for the run."""
        for gpu in (pool for pool in self._entries if pool != CPU) if self.memory else ():
            torch.cuda.empty_cache()
            self._others[gpu] = _in_use(gpu) - self.held_on(gpu)
            allowed = self._others[gpu] + (self.memory or 0) * self._entries[gpu]
            before, total = torch.cuda.get_per_process_memory_fraction(gpu), torch.cuda.mem_get_info(gpu)[1]
            cleanup.callback(torch.cuda.set_per_process_memory_fraction, before, gpu)
            torch.cuda.set_per_process_memory_fraction(min(before, allowed / total), gpu)

    def _in_files(self, device: torch.device) -> int:
        return (self._frozen_in_files + self._trained_in_files) * (_pool(device) == CPU)

    def _watch(self, done: threading.Event) -> None:
        in_use = 0.0
        while not done.wait(_SAMPLE_EVERY):
            used, near = self.used(CPU), self._limit - max(_MARGIN + self.window, self._limit / 20)
            self._peaks[CPU], in_use = max(self._peaks[CPU], used), min(in_use, used)
            if used > max(near, in_use + _MARGIN / 4):  # Otherwise nothing much can have been freed since last time.
                return_free_memory()
                in_use = self.used(CPU)


def _pool(device: torch.device) -> torch.device:
    return device if device.type == "cuda" else CPU


def _in_use(pool: torch.device) -> int:
    return resident() if pool == CPU else torch.cuda.memory_reserved(pool)
