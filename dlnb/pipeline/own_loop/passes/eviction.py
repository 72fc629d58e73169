"""Makes room during a forward pass, by dropping the oldest activations. The backward pass then recomputes them.

Nothing has to be known in advance, so a batch that is larger than any before fits too.
"""

import threading
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from dlnb.pipeline.common.devices import CPU
from dlnb.pipeline.memory.budget import RESOLUTION, return_free_memory
from dlnb.pipeline.memory.guard import MemoryGuard
from dlnb.pipeline.own_loop.placement.arrangement import Arrangement
from dlnb.pipeline.runtime.recompute import Segment

_SPARE = 1.2  # What a plan leaves for activations, over what was measured.
_FIX = "Use smaller batches with more accumulation steps, `chunks=4`, or a larger `memory`."


@dataclass
class Held:
    """One call of a block, whose backward pass is still to come."""

    segment: Callable[[], Segment | None]
    module: nn.Module
    outputs: int = 0  # Bytes.
    size: int = 0  # The bytes of its other activations.
    working: int = 0  # The bytes that its backward pass needs beside those.


class Evictor(MemoryGuard):
    def __init__(self, arrangement: Arrangement, warn: Callable[[str], None]) -> None:
        super().__init__(0, ())
        self.device = CPU  # That of the running block.
        self.has_recomputed = self.has_stepped = False
        self.floors: defaultdict[torch.device, float] = defaultdict(float)  # The need with all blocks recomputed.
        self.peaks: defaultdict[torch.device, float] = defaultdict(float)  # What the call adds, with none recomputed.
        self.replan: Callable[[], None] = lambda: None
        self._arrangement, self._warn, self._lock = arrangement, warn, threading.RLock()
        self._kept: defaultdict[torch.device, deque[Held]] = defaultdict(deque)
        self._dropped: defaultdict[torch.device, deque[Held]] = defaultdict(deque)
        self._live_on, self._freed, self._unseen_on = (Counter[torch.device]() for _ in range(3))
        self._at_start, self._weights_on = Counter[torch.device](), Counter[torch.device]()
        self._droppable = Counter[torch.device]()

    def begin(self) -> None:
        """A call of a model begins."""
        arrangement = self._arrangement
        self._at_start, self.device = self._live_on + self._freed, arrangement.devices[0]
        self.floors.clear()
        self.peaks.clear()
        self._count_weights()
        for device in set(arrangement.devices):
            with self._lock:
                for queues in (self._kept, self._dropped):
                    queues[device] = deque(each for each in queues[device] if each.segment())
                self._droppable[device] = sum(each.size for each in self._kept[device])
            self._read_system(device)

    @contextmanager
    def holding(self, segment: Segment, module: nn.Module, is_kept: bool) -> Iterator[Held]:
        """The block runs inside."""
        device, held = self.device, Held(weakref.ref(segment), module)
        before, self._largest = self._live_on[device] + self._freed[device], 0
        yield held
        held.size = max(0, self._live_on[device] + self._freed[device] - before - held.outputs)
        held.working = self.in_backward * self._largest
        with self._lock:
            (self._kept if is_kept else self._dropped)[device].append(held)
            self._droppable[device] += held.size * is_kept
        self.has_recomputed |= not is_kept

    def make_room(self, device: torch.device, size: float) -> None:
        """For a recomputation, or for a pass that keeps nothing. Another graph's activations may be in its way."""
        while device in self._arrangement.needs and self._excess(device, size) > 0 and self._drop_oldest(device):
            pass

    def _add(self, storage: Any) -> None:
        key, size, device = id(storage), storage.nbytes(), self.device

        def freed(_: object) -> None:
            self._live_on[device] -= size
            del self._known[key]

        self._known[key] = weakref.ref(storage, freed)
        self._live_on[device] += size
        self._since_reading += size
        if self._since_reading > self._arrangement.room(device) / 64:
            self._read_system(device)
        self._require(size, 0)

    def _require(self, size: int, coming: int) -> None:
        device, extra = self.device, coming + self.in_backward * size
        self._largest = max(self._largest, size)
        added = self._live_on[device] + self._freed[device] - self._at_start[device]
        self.peaks[device] = max(self.peaks[device], added + extra)
        if self._excess(device, extra) > 0:
            self._arrangement.watch_memory()
            self._read_system(device, exactly=True)
            while self._excess(device, extra) > 0 and (self._drop_oldest(device) or self._offload_oldest(device)):
                pass
            if self._excess(device, extra) > 0 and device == CPU:
                self._give_up_weights(extra)
        self.floors[device] = max(self.floors[device], self._floor(device, extra))

    def _floor(self, device: torch.device, extra: float) -> float:
        unseen = min(self._unseen_on[device], self._arrangement.limit(device) / 4)
        return _SPARE * (self._live_on[device] - self._droppable[device] + extra) + unseen

    def _excess(self, device: torch.device, extra: float) -> float:
        return self._live_on[device] + self._unseen_on[device] + extra - self._arrangement.room(device)

    def _drop_oldest(self, device: torch.device) -> bool:
        with self._lock:
            if not self._kept[device]:
                return False
            held, before = self._kept[device].popleft(), self._live_on[device]
            self._droppable[device] -= held.size
            if (segment := held.segment()) and segment.drop():
                self._dropped[device].append(held)
                self._freed[device] += before - self._live_on[device]
                self.has_recomputed = True
        torch.clear_autocast_cache()  # It holds a cast of each weight.
        return True

    def _offload_oldest(self, device: torch.device) -> bool:
        """The inputs from which a block is recomputed go to RAM or to the disk."""
        arrangement = self._arrangement
        if not (arrangement.may_offload and self._dropped[device]):
            return False
        arrangement.offloads_inputs = True
        if not arrangement.offload:
            self._replan()
        held, before = self._dropped[device].popleft(), self._live_on[device]
        if (segment := held.segment()) and (block := arrangement.block_of.get(held.module)):
            segment.offload_inputs(partial(arrangement.stream.offload_input, block))
            self._freed[device] += before - self._live_on[device]
        return True

    def _give_up_weights(self, extra: float) -> None:
        """On a CPU a weight can go to its file at any time. A GPU that is full raises its own error."""
        arrangement, floor = self._arrangement, self._floor(CPU, extra)
        if arrangement.may_offload and floor > arrangement.activations.get(CPU, 0):
            arrangement.activations[CPU] = _SPARE * floor
            self._replan()
        # What only the system sees may be the user's own data, which is no reason to end their training.
        if (excess := self._excess(CPU, extra) - self._unseen_on[CPU]) > 0:
            need = arrangement.needs[CPU].with_activations(arrangement.room(CPU) + excess)
            fix = f"The step was stopped there, so it may need far more. {_FIX}"
            error = arrangement.too_large(CPU, need, "with every layer recomputed, this batch needs", fix)
            if not (self.has_stepped and arrangement.fixed.memory):
                raise error
            self._warn(f"A batch has gone beyond `memory`. {_FIX}")

    def _replan(self) -> None:
        self.replan()
        self._count_weights()
        self._read_system(self.device, exactly=True)

    def _count_weights(self) -> None:
        arrangement = self._arrangement
        self._weights_on = Counter({each: arrangement.budget.held_on(each) for each in self._readable()})

    def _readable(self) -> list[torch.device]:
        arrangement = self._arrangement
        real = (each for each in set(arrangement.devices) if each == CPU or each.type == "cuda")
        return [each for each in real if arrangement.limit(each) >= RESOLUTION]

    def _read_system(self, device: torch.device, exactly: bool = False) -> None:
        """Operations keep tensors that they don't return, and libraries keep buffers. Only the system sees those."""
        self._since_reading, budget = 0, self._arrangement.budget
        if device in self._weights_on:
            if exactly and device == CPU:
                return_free_memory()
            used = budget.used(device)
            if device == CPU:
                used -= budget.pager.in_memory() if budget.pager else 0
            else:  # torch hands its cache back before it runs out.
                used -= torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
            self._unseen_on[device] = max(0, used - self._weights_on[device] - self._live_on[device])
