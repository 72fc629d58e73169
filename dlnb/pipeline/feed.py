"""Batches in order, and a position among them that can be restored."""

import hashlib
import signal
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader

from dlnb.core.errors import BadValue
from dlnb.pipeline import generators, sources
from dlnb.pipeline.batch import Batch
from dlnb.pipeline.trees import tensors


class Feed:
    """A position is the random state at the epoch's start and the number of batches trained since.

    Restoring replays those batches, which repeats the shuffle and every augmentation.
    """

    def __init__(
        self,
        source: Iterable[Any],
        prepare: Callable[[Any], Any] | None,
        dtype: torch.dtype,
        stream: generators.Stream | None = None,
    ) -> None:
        self.source = source
        self.length = sources.length(source)
        self.one_shot = isinstance(source, Iterator)
        self.epoch = 0  # Whole epochs trained.
        self.done = 0  # Batches trained in this epoch.
        self._prepare = prepare
        self._dtype = dtype
        draws = prepare is not None or not isinstance(source, list | tuple | sources.Arrays)
        self._stream = stream
        self._while_loading: AbstractContextManager[None] = stream if stream and draws else nullcontext()
        self._iterator: Iterator[Any] | None = None
        self._start: dict[str, Any] = {}
        self._waiting: Batch | None = None
        self._last: Batch | None = None
        self._unused: list[Any] = []  # The waiting batch, as the source gave it.
        self._first: Batch | None = None
        self._earlier: dict[str, Any] | None = None  # How the last whole epoch began.

    def peek(self) -> Batch | None:
        """The next batch to train on, or None at the epoch's end. It stays next until `advance`."""
        if self._waiting is None:
            with self._while_loading:
                if self._iterator is None:
                    self._start = self.random_state()
                    self._iterator = _iterate(self.source)
                for raw in sources.take_back(self.source) or islice(self._iterator, 1):
                    self._unused = [raw]
                    self._waiting = Batch.of(self._prepare(raw) if self._prepare else raw, self._dtype)
        return self._waiting

    def advance(self) -> None:
        self._unused = []
        if not self.done:
            self._first = self._waiting
        self._last, self._waiting = self._waiting, None
        self.done += 1

    def next_epoch(self) -> None:
        self._earlier = {"start": self._start, "batch": self._first}
        self.close()
        self.epoch += 1
        self.done = 0

    def sample(self) -> Batch | None:
        """A batch to plan with. None is lost."""
        return self._last or self.peek()

    def give_back(self) -> None:
        """Close, and keep a one-shot source's unused batch for the next feed on it."""
        if self.one_shot and self._unused:
            sources.hold(self.source, self._unused.pop())
        self.close()

    def close(self) -> None:
        # A traceback can keep the iterator alive, and with it the loader's processes.
        if hasattr(self._iterator, "_shutdown_workers") and not _is_persistent(self.source):
            self._iterator._shutdown_workers()  # type: ignore[union-attr]
        self._iterator = self._waiting = self._last = None

    def random_state(self) -> dict[str, Any]:
        with self._stream or nullcontext():
            shared = generators.capture()
        own = {path: sources.get_state(item) for path, item in sources.own_generators(self.source).items()}
        return {"shared": shared, "own": own, "warm": getattr(self.source, "_iterator", None) is not None}

    def set_random_state(self, state: dict[str, Any]) -> None:
        with self._stream or nullcontext():
            # A persistent loader draws once more in its first epoch than in later ones.
            if isinstance(self.source, DataLoader) and self.source.persistent_workers:
                if state["warm"]:
                    _iterate(self.source)
                else:
                    self.source._iterator = None
            generators.restore(state["shared"])
        for path, generator in sources.own_generators(self.source).items():
            if path in state["own"]:
                sources.set_state(generator, state["own"][path])

    def position(self) -> dict[str, Any]:
        start = self.random_state() if self._iterator is None else self._start
        position = {"epoch": self.epoch, "done": self.done, "start": start, "last": _digest(self._last)}
        if self._earlier and not self.done:
            position["earlier"] = {"start": self._earlier["start"], "first": _digest(self._earlier["batch"])}
        return position | {"length": self.length}

    def restore(self, position: dict[str, Any]) -> bool:
        """Go to `position`. False if the batches on the way were not those of the saved run."""
        self.close()
        self.done, self._earlier = 0, None
        self.epoch, same = position["epoch"], position["length"] == self.length
        # At an epoch's end there is nothing to replay. Other iterables may count how often they are started.
        if "earlier" in position and isinstance(self.source, list | tuple | sources.Arrays | DataLoader):
            self.set_random_state(position["earlier"]["start"])
            same &= _digest(self.peek()) == position["earlier"]["first"]
            self.close()
        self.set_random_state(position["start"])
        while self.done < position["done"]:
            if self.peek() is None:
                raise BadValue(
                    f"The checkpoint is {position['done']} batches into its epoch, but `data` ends after "
                    f"{self.done}. Resume with the same data, from its start, and the same batch size."
                )
            self.advance()
        return bool(same and _digest(self._last) == position["last"])


def _is_persistent(source: Any) -> bool:
    return isinstance(source, DataLoader) and source.persistent_workers


def _iterate(source: Iterable[Any]) -> Iterator[Any]:
    if not (isinstance(source, DataLoader) and source.num_workers and hasattr(signal, "pthread_sigmask")):
        return iter(source)
    # Jupyter interrupts the whole process group. Workers inherit this mask, so they survive
    # an interrupt that is meant for another cell.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        return iter(source)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _digest(batch: Batch | None) -> str:
    digest = hashlib.blake2b(digest_size=8)
    for tensor in tensors(batch):
        if tensor.layout is torch.strided:
            flat = tensor.detach().cpu().clone(memory_format=torch.contiguous_format).view(-1)
            digest.update(flat.view(torch.uint8).numpy().data)
    return digest.hexdigest()
