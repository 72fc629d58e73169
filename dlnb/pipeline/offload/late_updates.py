"""Updates each offloaded weight just before it is next used, so that its reads and writes overlap the forward pass.

The settings and the clipping factor are those of the step that the gradient belongs to, so the result is the same.
"""

import os
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from dlnb.machine.memory import is_out_of_memory
from dlnb.pipeline.common import pages
from dlnb.pipeline.common.autograd_graphs import storage
from dlnb.pipeline.common.devices import CPU, state_device
from dlnb.pipeline.common.trees import tensors
from dlnb.pipeline.offload import piecewise, transfers
from dlnb.pipeline.offload.tiers import Tiers


@dataclass
class Update:
    optimizer: Optimizer
    weight: Tensor
    gradient: Tensor
    factor: float  # What the gradient is yet to be multiplied by.
    settings: dict[str, Any]
    after: Any  # The device's event for the end of the step.
    done: int = 0  # Entries. An update that a full GPU has cut short goes on from here.
    made: dict[str, Tensor] = field(default_factory=dict)  # State that this update has created.


class LateUpdates:
    def __init__(self, tiers: Tiers) -> None:
        self.failure: BaseException | None = None  # If set, some weights are updated and others are not.
        self._tiers, self._process = tiers, os.getpid()
        # A thread of its own is outside the model's autocast and hooks, and no interrupt can cut an update in half.
        self._thread = ThreadPoolExecutor(1, "dlnb-update")
        self._pending: dict[Tensor, Update] = {}
        self._by_storage: dict[int, list[Tensor]] = {}

    @property
    def are_pending(self) -> bool:
        return bool(self._pending)

    def add(self, updates: list[Update]) -> None:
        self._pending, self._by_storage = {update.weight: update for update in updates}, {}
        for weight in self._pending:
            self._by_storage.setdefault(storage(weight), []).append(weight)

    def gradients_of(self, weights: Iterable[Tensor]) -> dict[Tensor, Tensor]:
        return {weight: update.gradient for weight in weights if (update := self._pending.get(weight))}

    def finish(self, weights: Iterable[Tensor] | None = None, waits: bool = True) -> None:
        """Finishes the updates of `weights`, or all. With `waits`, the time counts as a stage's waiting."""
        if self.failure:
            raise self.failure
        if due := list(self.gradients_of(list(self._pending) if weights is None else weights)):
            began = time.perf_counter()
            computing = self._thread.submit(self._run, due, torch.get_num_threads()).result()
            self._tiers.waited += max(0, time.perf_counter() - began - computing) * waits

    def before_reading(self, args: Any, kwargs: Any) -> None:
        if self._pending and self._process == os.getpid():
            found = (storage(each) for each in tensors((args, kwargs)) if _has_storage(each))
            self.finish([weight for key in found for weight in self._by_storage.get(key, ())])

    def close(self) -> None:
        self._thread.shutdown()

    def _run(self, weights: list[Tensor], threads: int) -> float:
        """Returns the seconds that the optimizer itself has taken."""
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        seconds = 0.0
        for weight in weights:
            if self.failure:
                raise self.failure
            if update := self._pending.get(weight):
                device = self._tiers.states[weight]
                try:
                    with torch.no_grad(), transfers.on_own_stream(device, update.after):
                        seconds += self._in_slices(update, device)
                except BaseException as error:
                    if device == CPU or not is_out_of_memory(error):  # On a GPU, a slice is updated as a copy.
                        self.failure = error
                    raise
                del self._pending[weight]
        return seconds

    def _in_slices(self, update: Update, device: torch.device) -> float:
        tiers, weight, seconds = self._tiers, update.weight, 0.0
        assert tiers.offload
        optimizer, size = update.optimizer, max(64, tiers.offload.slice_bytes // weight.element_size())
        entry = optimizer.state.get(weight, {})
        large = {key: each for key, each in entry.items() if isinstance(each, Tensor) and each.shape == weight.shape}
        for key, each in large.items():
            if each.stride() != weight.stride():  # A checkpoint has it contiguous, even for a channels-last weight.
                large[key] = tiers.empty_like(weight, each.dtype)
                tiers.write(transfers.flat(large[key]), transfers.flat(each, weight))
        entry |= large
        own, gradient = transfers.flat(weight), transfers.flat(update.gradient, weight)

        def bring(entries: Tensor, to_write: bool = True) -> Tensor:
            if device != CPU:
                return transfers.to_device(entries, device)
            pages.load(entries, to_write)
            return entries

        def small(key: str, value: Any) -> Any:
            """Each slice starts from the same count of steps."""
            return value.to(state_device(key, update.settings, device)).clone() if isinstance(value, Tensor) else value

        while update.done < len(own):
            part = slice(update.done, update.done + size)
            entries, slope = bring(own[part]), bring(gradient[part], to_write=False)
            state = {
                key: bring(transfers.flat(each)[part]) if key in large else small(key, each)
                for key, each in entry.items()
            }
            began = time.perf_counter()
            entries.grad = slope if update.factor == 1 else slope * update.factor
            state = piecewise.step_slice(optimizer, update.settings, entries, state)
            seconds += time.perf_counter() - began
            results = [(own[part], entries)]
            for key, value in state.items():
                if isinstance(value, Tensor) and value.shape == entries.shape:
                    if key not in large and key not in update.made:
                        update.made[key] = tiers.empty_like(weight, value.dtype)
                    results.append((transfers.flat((large | update.made)[key])[part], value))
            for target, value in results:
                if device == CPU and target.data_ptr() == value.data_ptr():
                    tiers.count(target)
                else:
                    tiers.write(target, value)
                pages.release(target)
            pages.release(gradient[part])
            update.done += size
        if state:
            optimizer.state[weight].update(state | large | update.made)
        return seconds


def _has_storage(tensor: Tensor) -> bool:
    try:
        return tensor.layout is torch.strided and tensor.untyped_storage() is not None
    except RuntimeError:  # Inside vmap.
        return False
