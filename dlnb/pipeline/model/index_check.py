"""Raises IndexError for an index that is out of range on a GPU, as a CPU would.

A trial runs the model on a part of a batch, whose indices may point at rows that the part lacks. CUDA answers that
with an assertion on the device, after which the process can't use the GPU or read its tensors any more.
"""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from dlnb.pipeline.common.torch_internals import DISPATCH_MODE
from dlnb.pipeline.model.sandbox import ModeInOneThread

_ALONG_A_DIMENSION = {"gather", "scatter", "scatter_add", "scatter_reduce"} | {
    f"index_{each}" for each in ("select", "add", "copy", "reduce", "fill")
}


def checking_indices(devices: Iterable[torch.device]) -> AbstractContextManager[Any]:
    has_gpu = any(device.type == "cuda" for device in devices)
    return IndexCheck() if has_gpu and not DISPATCH_MODE.problem else nullcontext()


class IndexCheck(ModeInOneThread):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for index, lowest, size in indices(func.name().removeprefix("aten::").partition(".")[0].strip("_"), args):
            wide = _values(index)
            if (outside := wide[(wide < lowest) | (wide >= size)]).numel():
                raise IndexError(f"Index {int(outside[0])} is out of range for size {size}, in {func.name()}.")
        return func(*args, **(kwargs or {}))


def indices(name: str, args: Any) -> Iterator[tuple[Tensor, int, int]]:
    """An operator's tensors of indices, each with the lowest index that it may hold and the size that it indexes."""
    if name in _ALONG_A_DIMENSION and args[0].dim() and _is_plain(args[0]):
        size = args[0].shape[args[1]]
        yield args[2], -size * (name == "index_fill"), size
    elif name in ("index", "index_put", "index_put_impl") and _is_plain(args[0]):
        sizes = iter(args[0].shape)
        for index in args[1]:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            for size in [next(sizes, 0) for _ in range(index.dim() if is_mask else 1)]:
                if index is not None and not is_mask:
                    yield index, -size, size
    elif name == "take":
        yield args[1], -args[0].numel(), args[0].numel()
    elif name in ("embedding", "embedding_bag", "embedding_bag_forward_only", "embedding_renorm"):
        yield args[1], 0, len(args[0])
    elif name in ("nll_loss_forward", "nll_loss2d_forward"):
        scores, target, _, _, ignored = args
        yield (wide := _values(target))[wide != ignored], 0, scores.shape[scores.dim() > 1]


def _is_plain(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_meta)


def _values(index: Tensor) -> Tensor:
    """As int64, since a size would wrap around in a smaller type. Empty if they can't be read."""
    return index.long() if _is_plain(index) else torch.empty(0, dtype=torch.int64, device="cpu")
