"""Takes the gradients of offloaded weights off the device as they arrive, and adds them up over a step's chunks."""

import math
import threading
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from dlnb.pipeline.common import pages
from dlnb.pipeline.common.compare_tensors import norm
from dlnb.pipeline.common.devices import CPU
from dlnb.pipeline.offload import transfers
from dlnb.pipeline.offload.tiers import Tiers


class OffloadedGradients:
    def __init__(self, tiers: Tiers) -> None:
        self._tiers, self._lock = tiers, threading.RLock()
        self.is_collecting = False  # Between `begin` and `end`.
        self._writer = ThreadPoolExecutor(1, "dlnb-gradients")
        self._under_way: deque[Future[None]] = deque()
        self._held: dict[Tensor, Tensor] = {}  # On the device, while more chunks are about to add to them.
        self._sums: dict[Tensor, Tensor] = {}  # Those of the running pass.
        self._norms: dict[Tensor, tuple[Tensor, float]] = {}  # By weight: its offloaded gradient, and the norm of that.

    def begin(self) -> None:
        """While a pass runs, `.grad` is None, so that autograd never adds to a tensor in a file."""
        for weight in self._tiers.weights:
            if weight.grad is not None and self._tiers.holds(weight.grad):
                self._sums[weight], weight.grad = weight.grad, None
        self._norms, self.is_collecting = {}, True

    def take(self, weight: Any, hold: bool = False) -> None:
        """Takes over `weight.grad`. A sparse gradient is small, and stays."""
        if (gradient := weight.grad) is not None and weight in self._tiers.weights and not gradient.is_sparse:
            weight.grad = None
            self.add(weight, gradient.detach(), hold)

    def add(self, weight: Tensor, gradient: Tensor, hold: bool) -> None:
        with self._lock:
            earlier = self._held.pop(weight, None)
            if earlier is not None and earlier.device == gradient.device:
                gradient = earlier.add_(gradient)
            elif earlier is not None:
                self._send(weight, earlier)
            if hold:
                self._held[weight] = gradient
            else:
                self._send(weight, gradient)

    def send_held(self, but: list[Tensor]) -> None:
        with self._lock:
            for weight in self._held.keys() - set(but):
                self._send(weight, self._held.pop(weight))

    def end(self, succeeded: bool) -> None:
        """Gives each weight its offloaded gradient as `.grad`."""
        try:
            if succeeded:
                self.send_held([])
        finally:
            self._held, self.is_collecting = {}, False
            self._writer.submit(lambda: None).result()
            sums, under_way, self._sums, self._under_way = self._sums, self._under_way, {}, deque()
        for write in under_way if succeeded else ():
            write.result()
        for weight, total in sums.items() if succeeded else ():
            weight.grad = total if weight.grad is None else total.add_(weight.grad)

    def put_back(self, weight: Tensor) -> None:
        """Offloads `weight.grad` again, after the user's hook has made a new one."""
        self.take(weight)
        self.end(succeeded=True)

    def norm_of(self, weight: Tensor) -> float | None:
        """The norm that was taken on the way out, if `weight.grad` is still that gradient."""
        gradient, size = self._norms.get(weight, (None, None))
        return size if gradient is weight.grad else None

    def close(self) -> None:
        self._writer.shutdown()

    def _send(self, weight: Tensor, gradient: Tensor) -> None:
        """On a CPU this writes at once, since the cores are busy anyway, and Linux writes to the disk behind it."""
        began = time.perf_counter()
        if gradient.device == CPU and self._tiers.weights[weight] == CPU:
            self._write(weight, gradient, None)
        else:
            while self._under_way:  # One at a time, so that the device holds at most two.
                self._under_way.popleft().result()
            self._under_way.append(self._writer.submit(self._write, weight, gradient, transfers.ready(gradient.device)))
        self._tiers.waited += time.perf_counter() - began

    def _write(self, weight: Tensor, gradient: Tensor, after: Any) -> None:
        tiers, adds, norms = self._tiers, weight in self._sums, []
        total = self._sums[weight] if adds else tiers.empty_like(weight, key=weight)
        size = pages.PIECE // gradient.element_size()
        with torch.no_grad(), transfers.on_own_stream(gradient.device, after):
            entries = transfers.flat(gradient, weight).split(size)
            for part, piece in zip(transfers.flat(total, weight).split(size), entries, strict=True):
                if adds:
                    pages.load(part, to_write=True)
                    piece = part.add_(transfers.to_host(piece))
                    tiers.count(part)
                else:
                    tiers.write(part, piece)
                norms.append(exact_norm(piece))
                pages.release(part)
        self._sums[weight], self._norms[weight] = total, (total, math.hypot(*norms))


def exact_norm(piece: Tensor) -> float:
    """It is finite unless an entry is not."""
    return size if math.isfinite(size := norm(piece)) else float(piece.abs().double().norm())
