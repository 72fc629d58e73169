"""Sums gradients over the ranks that share a weight, as replicas and tied weights need, and pools BatchNorm moments."""

from collections import defaultdict
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dlnb.pipeline.common.trees import map_tensors, to_device
from dlnb.pipeline.distributed.protocol.messages import in_buckets
from dlnb.pipeline.distributed.protocol.process_group import Group
from dlnb.pipeline.model.batchnorm import Seen

_BUCKET = 1 << 24  # Bytes. Smaller gradients travel together.
_NONE, _SPARSE, _DENSE = range(3)


def any_rank(group: Group, ranks: tuple[int, ...], says: bool) -> bool:
    votes = torch.tensor([int(says)])
    dist.all_reduce(votes, group=group.for_control[ranks])
    return bool(votes)


def add_gradients(group: Group, ranks: tuple[int, ...], weights: Sequence[Tensor]) -> None:
    """A weight that no rank has a gradient for keeps None, so the optimizer leaves it alone."""
    kinds = torch.tensor([_NONE if w.grad is None else _SPARSE if w.grad.is_sparse else _DENSE for w in weights])
    dist.all_reduce(kinds, dist.ReduceOp.MAX, group.for_control[ranks])
    dense = defaultdict(list)
    for weight, kind in zip(weights, kinds.tolist(), strict=True):
        if kind == _SPARSE:  # NCCL can't reduce sparse tensors.
            first, *rest = (each for each in _gathered(group, ranks, weight.grad) if each is not None)
            weight.grad = sum(rest, first).to(weight.device)
        elif kind == _DENSE:
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad.to_dense()
            dense[weight.dtype].append(weight.grad)
    for bucket in (each for alike in dense.values() for each in in_buckets(alike, attrgetter("nbytes"), _BUCKET)):
        flat = torch.cat([each.reshape(-1) for each in bucket]) if bucket[1:] else bucket[0].reshape(-1)
        flat = flat.to(group.comm_device)
        dist.all_reduce(flat, group=group.for_tensors[ranks])
        for gradient, summed in zip(bucket, flat.split([each.numel() for each in bucket]), strict=True):
            gradient.copy_(summed.view(gradient.shape))


def pool_moments(group: Group, ranks: tuple[int, ...], norms: list[Any], seen: Seen) -> None:
    own = {key: (norms.index(norm), chunks) for key, (norm, chunks) in seen.items()}
    for theirs in _gathered(group, ranks, own):
        for key, (index, chunks) in to_device(theirs, group.device).items():
            seen.setdefault(key, (norms[index], {}))[1].update(chunks)


def _gathered(group: Group, ranks: tuple[int, ...], value: Any) -> list[Any]:
    found: list[Any] = [None] * len(ranks)
    dist.all_gather_object(found, map_tensors(Tensor.cpu, value), group.for_control[ranks])
    return found
