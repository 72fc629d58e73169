"""Times replayed steps together with a copy of the loop's DataLoader, so that its workers overlap and compete."""

import itertools
import math
import random
import time
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from dlnb.profiler.torch_internals import TREES
from dlnb.profiler.tuning.replay import Replay, Settings

LOADER_SETTINGS = ("num_workers", "persistent_workers", "prefetch_factor", "pin_memory")


def changes_loader(settings: Settings) -> bool:
    return any(name in settings for name in LOADER_SETTINGS)


class Loading:
    def __init__(self, replay: Replay, arguments: dict[str, Any], per_step: int, per_epoch: float) -> None:
        """`arguments` make the loader. A step takes `per_step` of its batches, and an epoch `per_epoch`."""
        self._replay, self._arguments, self._per_step, self._per_epoch = replay, arguments, per_step, per_epoch

    def seconds(self, settings: Settings, first: int, steps: int, rest: float, with_loss: float) -> float:
        """A step's time, with its share of what starting an epoch takes.

        `rest` is its time for other things, and the loss makes the model's time `with_loss` times as long.
        Each call has workers of its own, since a queue that filled while others were timed would hide the waiting.
        """
        loader, now = self._loader(settings), self._replay.now
        workers, epoch = loader.num_workers, self._per_epoch
        seed(first)
        if loader.persistent_workers:
            next(iter(loader))
        start = now()
        batches = iter(loader)
        start = now() if loader.persistent_workers else start
        batch, began = next(batches), now()
        # Workers deliver in waves, so only whole waves are timed. The last wave of an epoch waits for nothing.
        wave = max(1, workers)
        unit = math.lcm(wave, self._per_step)
        # After a fork, the first step copies each page that it writes. That is part of starting an epoch.
        queued = workers * (loader.prefetch_factor or 0)
        early = unit if workers and epoch > 2 * unit + queued else 0
        for number in range(early):
            self._train(batch, first, number, rest, with_loss)
            batch, began = next(batches, None), now()
        starting = began - start
        for _ in range(queued * bool(early)):  # Batches that piled up meanwhile would hide the waiting.
            batch, began = next(batches, None), now()
        left = int(epoch - early - queued * bool(early) - 1)
        count = min(-(-steps * self._per_step // unit) * unit, left // wave * wave)
        work = 0.0
        for number in range(early, early + max(1, count)):
            before = time.perf_counter()
            self._train(batch, first, number, rest, with_loss)
            work += time.perf_counter() - before
            batch = next(batches, None) if count else None
        ended = now()
        del batches
        stopping = 0 if loader.persistent_workers else now() - ended
        work, waves = work / max(1, count), (ended - began) / max(1, count)
        seconds = starting + max(0, epoch - early - wave) * waves + min(wave, epoch) * work
        # In the loop, workers have nothing left to finish when an epoch ends.
        return (seconds + min(stopping, 0.01 * workers)) / epoch * self._per_step

    def first_batches(self, settings: Settings, with_seed: int = 0) -> list[Tensor]:
        seed(with_seed)
        batches = itertools.islice(self._loader(settings), 2)
        plain = [dict(each) if hasattr(each, "keys") else each for each in batches]
        return [each.double().reshape(-1).cpu() for each in TREES.leaves(plain) if isinstance(each, Tensor)]

    def _loader(self, settings: Settings) -> DataLoader[Any]:
        arguments = self._arguments | {name: settings[name] for name in LOADER_SETTINGS if name in settings}
        if not arguments["num_workers"]:
            arguments |= {"persistent_workers": False, "prefetch_factor": None, "multiprocessing_context": None}
        return DataLoader(**arguments)

    def _train(self, batch: Any, first: int, number: int, rest: float, with_loss: float) -> None:
        start = time.perf_counter()
        if (device := self._replay.device).type != "cpu":
            TREES.map_only(Tensor, lambda each: each.to(device), dict(batch) if hasattr(batch, "keys") else batch)
        step, place = divmod(number, self._per_step)
        parts = self._replay.parts(first + step)
        for part in parts[len(parts) * place // self._per_step : len(parts) * (place + 1) // self._per_step]:
            part()
        end = start + (time.perf_counter() - start) * with_loss + rest / self._per_step
        while time.perf_counter() < end:  # The loop's own code would keep a core from the workers too.
            pass


def seed(number: int) -> None:
    random.seed(number)
    np.random.seed(number)
    torch.manual_seed(number)
