"""Copies offloaded tensors to a device and back. On CUDA that goes through pinned buffers, on streams of its own."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from dlnb.pipeline.common import disk, pages

_HERE = threading.local()


def flat(tensor: Tensor, like: Tensor | None = None) -> Tensor:
    """The entries in the order in which `like` has its own in memory. For `like` itself, that is a view."""
    return tensor.detach().permute(_order(tensor if like is None else like)).reshape(-1)


def shaped(entries: Tensor, like: Tensor) -> Tensor:
    """The inverse of `flat`."""
    order = _order(like)
    return entries.view([like.shape[dim] for dim in order]).permute(list(map(order.index, range(len(order)))))


def is_dense(tensor: Tensor) -> bool:
    """Whether its entries fill a stretch of memory in some order, as those of a channels-last weight do."""
    if tensor.layout is not torch.strided or tensor.is_nested:
        return False
    return tensor.is_contiguous() or tensor.detach().permute(_order(tensor)).is_contiguous()


def ready(device: torch.device) -> Any:
    """An event for the work that this thread has given the device so far."""
    return torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None


@contextmanager
def on_own_stream(device: torch.device, after: Any = None) -> Iterator[None]:
    """Inside, a helper thread's work runs beside the model's, `after` an event. It is complete at the end."""
    if device.type != "cuda":
        yield
        return
    streams = vars(_HERE).setdefault("streams", {})
    stream = streams[device] = streams.get(device) or torch.cuda.Stream(device)
    if after:
        stream.wait_event(after)
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        stream.synchronize()


def hand_over(tensor: Tensor) -> Tensor:
    """Call this for a helper thread's result. Otherwise that thread could reuse the memory while this one reads it."""
    if tensor.is_cuda:
        tensor.record_stream(torch.cuda.current_stream(tensor.device))
    return tensor


def to_device(source: Tensor, device: torch.device) -> Tensor:
    """A copy on `device` of a dense tensor, which may be in a file."""
    entries = flat(source)
    if not pages.is_plain(source):
        return shaped(entries.to(device).clone(), source)
    if device.type != "cuda":
        return shaped(disk.copy_in_ram(entries).to(device), source)
    result, done, events = torch.empty_like(entries, device=device), 0, list[Any]()
    for piece in pages.pieces(entries):
        # torch reuses a pinned buffer once its copy is done. So two are enough, if no more copies are under way.
        result[done : done + len(piece)].copy_(piece.pin_memory(), non_blocking=True)
        done, events = done + len(piece), [*events[-1:], ready(device)]
        if len(events) > 1:
            events[0].synchronize()
    return shaped(result, source)


def write(target: Tensor, entries: Tensor) -> None:
    """Copies flat `entries`, from any device, into a flat `target`."""
    if not pages.is_plain(target):
        target.copy_(entries.to(target.device))
        return
    size = pages.PIECE // entries.element_size()
    for part, piece in zip(target.split(size), entries.split(size), strict=True):
        disk.write(part, to_host(piece))


def to_host(piece: Tensor) -> Tensor:
    return torch.empty_like(piece, device="cpu", pin_memory=True).copy_(piece) if piece.is_cuda else piece.to("cpu")


def _order(tensor: Tensor) -> list[int]:
    dims = range(tensor.dim())
    return list(dims) if tensor.is_contiguous() else sorted(dims, key=lambda dim: -tensor.stride()[dim])
