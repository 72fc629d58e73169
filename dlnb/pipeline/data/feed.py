"""Reads batches in order, and saves and restores a position in the data."""

import signal
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader

from dlnb.core.errors import BadValue
from dlnb.pipeline.common.digests import exact_digest
from dlnb.pipeline.common.torch_internals import LOADER_ITERATOR, PERSISTENT_WORKERS, STOP_WORKERS
from dlnb.pipeline.common.trees import tensors
from dlnb.pipeline.data import loader_state, sources
from dlnb.pipeline.data.batch import Batch
from dlnb.pipeline.data.batch_maker import BatchMaker
from dlnb.pipeline.rng import generators


class Feed:
    """A position is the state of the generators and the data at the epoch's start, and the number of batches since.

    Restoring replays those batches, which repeats the shuffle and every augmentation. That also works where the data's
    own state_dict would not, because that state is ahead by the prefetched batches, or lives in a loader's workers.
    """

    def __init__(
        self,
        source: Iterable[Any],
        make: BatchMaker,
        stream: generators.PrivateState | None = None,
        first_epoch: int | None = None,
        saved: bool = False,
    ) -> None:
        """`set_epoch` is called only if there is a `first_epoch` to count from. `position` needs `saved` to be true."""
        self.source = source
        self.length = sources.length(source)
        self.one_shot = isinstance(source, Iterator)
        self.epoch = 0  # Whole epochs trained.
        self.done = 0  # Batches trained in this epoch.
        self._make, self._first_epoch, self._saved = make, first_epoch, saved
        self._initial_fingerprint = loader_state.fingerprint(source) if saved else {}
        self._changed_earlier: set[str] = set()
        is_random = bool(make.functions) or not isinstance(source, list | tuple | sources.Arrays)
        self._stream = stream
        self._while_loading: AbstractContextManager[None] = stream if stream and is_random else nullcontext()
        self._iterator: Iterator[Any] | None = None
        self._start: dict[str, Any] = {}
        self._waiting: Batch | None = None
        self._last: Batch | None = None
        self._unused: list[Any] = []  # The waiting batch, as the source gave it.
        self._first: Batch | None = None
        self._previous_epoch: dict[str, Any] | None = None  # How the last whole epoch began.

    def peek(self) -> Batch | None:
        """The next batch to train on, or None at the epoch's end. It stays next until `advance`."""
        if self._waiting is None:
            with self._while_loading:
                if self._iterator is None:
                    self._start = self._state()
                    if self._first_epoch is not None:
                        loader_state.set_epoch(self.source, self._first_epoch + self.epoch)
                    self._iterator = _iterate(self.source)
                for raw in sources.take_back(self.source) or islice(self._iterator, 1):
                    self._unused = [raw]
                    self._waiting = self._make(raw)
        return self._waiting

    def advance(self) -> None:
        self._unused = []
        if not self.done:
            self._first = self._waiting
        self._last, self._waiting = self._waiting, None
        self.done += 1

    def next_epoch(self) -> None:
        self._previous_epoch = {"start": self._start, "batch": self._first}
        self.close()
        self.epoch += 1
        self.done = 0

    def sample(self) -> Batch | None:
        """A batch to plan with. Training still gets every batch."""
        return self._last or self.peek()

    def trained_batch(self) -> Batch | None:
        """A batch that has been trained on, if one is still held."""
        return self._last or self._first

    def give_back(self) -> None:
        """Closes the feed. If the source is an iterator, its unused batch is kept for the next feed that reads it."""
        if self.one_shot and self._unused:
            sources.hold(self.source, self._unused.pop())
        self.close()

    def close(self) -> None:
        # A traceback can keep the iterator alive, and with it the loader's processes.
        if (stop := getattr(self._iterator, STOP_WORKERS, None)) and not _is_persistent(self.source):
            stop()
        self._iterator = self._waiting = self._last = None

    def random_state(self) -> dict[str, Any]:
        with self._stream or nullcontext():
            shared = generators.capture()
        own = {path: generators.get_state(item) for path, item in sources.own_generators(self.source).items()}
        return {"shared": shared, "own": own, "warm": getattr(self.source, LOADER_ITERATOR, None) is not None}

    def set_random_state(self, state: dict[str, Any]) -> None:
        with self._stream or nullcontext():
            # A loader with persistent workers takes one more random number in its first epoch than in later epochs.
            if _is_persistent(self.source):
                if state["warm"]:
                    _iterate(self.source)
                else:
                    setattr(self.source, LOADER_ITERATOR, None)
            generators.restore(state["shared"])
        for path, generator in sources.own_generators(self.source).items():
            if path in state["own"]:
                generators.set_state(generator, state["own"][path])

    def position(self) -> dict[str, Any]:
        now = self._state()
        changed = {
            path: digest
            for path, digest in loader_state.fingerprint(self.source).items()
            if digest != self._initial_fingerprint.get(path, digest) or path in self._changed_earlier
        }
        position = {
            "epoch": self.epoch,
            "done": self.done,
            "length": self.length,
            "start": now if self._iterator is None else self._start,
            "last": _digest(self._last),
            "data": now["data"],
            "ahead": self._waiting is not None,  # The data's state has then counted one more batch.
            "changed": changed,
        }
        if self._previous_epoch and not self.done:
            position["earlier"] = {
                "start": self._previous_epoch["start"],
                "first": _digest(self._previous_epoch["batch"]),
            }
        return position

    def restore(self, position: dict[str, Any]) -> str:
        """Goes to `position`. Returns why the batches from there differ from the saved run's, or "" if they don't."""
        self.close()
        self.done, self._previous_epoch, self._changed_earlier = 0, None, set(position["changed"])
        same = position["length"] == self.length
        # At an epoch's end there is nothing to replay. Other iterables may count how often they are started.
        if "earlier" in position and isinstance(self.source, list | tuple | sources.Arrays | DataLoader):
            self.epoch = position["epoch"] - 1
            same &= self._first_batch(position["earlier"]["start"]) == position["earlier"]["first"]
        self.epoch, start = position["epoch"], position["start"]
        drifts = _is_persistent(self.source) and start["warm"] and self._first_batch(start) != self._first_batch(start)
        if isinstance(self.source, DataLoader) and start["own"].keys() - sources.own_generators(self.source).keys():
            self._first_batch(start)  # Hugging Face's collators make their generator for their first batch.
        self._begin_from(start)
        changed = self._differing(position["changed"]) if not position["done"] and not position["ahead"] else []
        while self.done < position["done"]:
            if self.peek() is None:
                raise BadValue(
                    f"The checkpoint is {position['done']} batches into its epoch, but `data` ends after "
                    f"{self.done}. Resume with the same data, from its start, and the same batch size."
                )
            self.advance()
        if position["data"] and (position["done"] or position["ahead"]):
            if position["ahead"]:
                self.peek()
            loader_state.load_state_dicts(self.source, position["data"])  # A callback may have changed it.
        if _is_persistent(self.source) and PERSISTENT_WORKERS.problem:
            return PERSISTENT_WORKERS.problem
        if drifts:
            return "the loader's persistent workers keep random generators of their own, which can't be restored"
        if not same or _digest(self._last) != position["last"]:
            return "it gives other batches, or gives them in another order"
        return f"the saved run had changed {changed[0]}, and only a state_dict() can restore that" if changed else ""

    def _state(self) -> dict[str, Any]:
        return self.random_state() | {"data": loader_state.state_dicts(self.source) if self._saved else {}}

    def _begin_from(self, start: dict[str, Any]) -> None:
        self.close()
        self.set_random_state(start)
        # A state saved after an epoch's last batch may give no more batches. Then the epoch starts again.
        if loader_state.load_state_dicts(self.source, start["data"]) and self.peek() is None:
            self.close()
            self.set_random_state(start)

    def _first_batch(self, start: dict[str, Any]) -> str:
        self._begin_from(start)
        try:
            return _digest(self.peek())
        finally:
            self.close()

    def _differing(self, fingerprint: dict[str, str]) -> list[str]:
        present = loader_state.fingerprint(self.source)
        return [path for path, digest in fingerprint.items() if present.get(path, digest) != digest]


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
    return exact_digest([tensor for tensor in tensors(batch) if tensor.layout is torch.strided])
