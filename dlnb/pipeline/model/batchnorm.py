"""Updates BatchNorm's running statistics once a step, from all chunks together."""

import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dlnb.pipeline.common.torch_internals import BatchNorm

CHANGED_BY_BATCH_NORM = "BatchNorm normalises each chunk by its own statistics"
_Moments = tuple[int, Tensor, Tensor]  # A chunk's count, mean and variance.
Seen = dict[tuple[int, int, int], tuple[BatchNorm, dict[int, _Moments]]]
_HERE = threading.local()


def batch_norms(model: nn.Module) -> list[BatchNorm]:
    """The layers that normalise by the statistics of the rows they are given."""
    norms = [module for module in model.modules() if isinstance(module, BatchNorm)]
    return [norm for norm in norms if norm.training or norm.running_mean is None]


@contextmanager
def without_running_stats(norms: Collection[BatchNorm]) -> Iterator[None]:
    try:
        for norm in norms:
            norm.track_running_stats = False
        yield
    finally:
        for norm in norms:
            norm.track_running_stats = True


class Statistics:
    def __init__(self, model: nn.Module) -> None:
        self.norms = [module for module in model.modules() if isinstance(module, BatchNorm)]
        self._numbers = {norm: number for number, norm in enumerate(self.norms)}
        # The moments so far, by block, by layer, and by call within the block, since a layer may be called twice.
        self._seen: Seen | None = None

    def at(self, block: int | None, chunk: int) -> None:
        """Says which block and chunk this thread is about to run forward. None is for any other work."""
        if self.norms:
            _HERE.place = (
                None if block is None or self._seen is None else (self._seen, self._numbers, block, chunk, Counter())
            )

    @contextmanager
    def deferred(self, pool: Callable[[Seen], None] = lambda seen: None) -> Iterator[None]:
        """Collects the chunks' moments inside, and updates at the end. `pool` may add the moments of other replicas."""
        norms = [norm for norm in self.norms if norm.training and norm.track_running_stats]
        seen = self._seen = {}
        hooks = [norm.register_forward_pre_hook(partial(_hook, norm), with_kwargs=True) for norm in norms]
        try:
            with without_running_stats(norms):
                yield
        finally:
            self._seen = _HERE.place = None
            for hook in hooks:
                hook.remove()
        pool(seen)
        for key in sorted(seen):
            norm, by_chunk = seen[key]
            _update(norm, [by_chunk[chunk] for chunk in sorted(by_chunk)])


def observe(norm: BatchNorm, values: Tensor) -> None:
    """Records a chunk's moments. A traced model calls this function where the real model has a hook."""
    if place := getattr(_HERE, "place", None):
        seen, numbers, block, chunk, calls = place
        calls[norm] += 1
        by_chunk = seen.setdefault((block, numbers.get(norm, -1), calls[norm]), (norm, {}))[1]
        if chunk not in by_chunk and values.dim() > 1:  # A recomputation must not count again.
            values = values.detach().to(torch.promote_types(values.dtype, torch.float32))
            variance, mean = torch.var_mean(values, [0, *range(2, values.dim())], correction=0)
            by_chunk[chunk] = values.numel() // values.size(1), mean, variance


def _hook(norm: BatchNorm, _called: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    observe(norm, (*args, *kwargs.values())[0])


def _update(norm: Any, chunks: list[_Moments]) -> None:
    total = sum(count for count, _, _ in chunks)
    mean: Any = sum(count * part for count, part, _ in chunks) / total
    squares: Any = sum(count * (variance + (part - mean) ** 2) for count, part, variance in chunks)
    norm.num_batches_tracked += 1
    momentum = 1 / float(norm.num_batches_tracked) if norm.momentum is None else norm.momentum
    norm.running_mean.lerp_(mean.to(norm.running_mean), momentum)
    norm.running_var.lerp_((squares / (total - 1)).to(norm.running_var), momentum)
