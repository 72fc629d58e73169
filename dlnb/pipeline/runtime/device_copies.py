"""Copies tensors between devices. On CUDA the copies run on their own streams, beside the computation."""

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from dlnb.pipeline.common.trees import detach, map_tensors


@dataclass
class PendingCopy:
    value: Any
    device: torch.device
    # Each copied tensor, and the CUDA event at its end.
    arrivals: list[tuple[Tensor, Any]] = field(default_factory=list)

    def open(self) -> Any:
        """The value, as leaves that are safe to use on this thread's stream."""
        for tensor, event in self.arrivals:
            if self.device.type == "cuda":
                stream = torch.cuda.current_stream(self.device)
                stream.wait_event(event)
                tensor.record_stream(stream)
            else:
                event.synchronize()
        return self.value


class DeviceCopier:
    def __init__(self, devices: Iterable[torch.device]) -> None:
        # A pair of streams for each direction, so that activations and gradients don't queue for each other.
        everywhere = {*devices, torch.device("cpu")}
        self._streams = {
            (source, target): [torch.cuda.Stream(end) for end in (source, target) if end.type == "cuda"]
            for source in everywhere
            for target in everywhere - {source}
        }

    def send(self, value: Any, device: torch.device, source_lives_on: bool = False) -> PendingCopy:
        """Start copying `value` to `device`, cut off from the graph that made it.

        If the `source_lives_on`, it may be overwritten next, so its device's later work waits for the copy.
        """
        pending = PendingCopy(None, device)
        pending.value = map_tensors(lambda tensor: self._copy(tensor, pending, source_lives_on), value)
        return pending

    def _copy(self, tensor: Tensor, pending: PendingCopy, source_lives_on: bool) -> Tensor:
        if tensor.device == pending.device:
            return detach(tensor)
        streams = self._streams.get((tensor.device, pending.device), [])
        if streams and tensor.device.type == "cuda":
            streams[0].wait_stream(torch.cuda.current_stream(tensor.device))
            tensor.record_stream(streams[0])  # Otherwise the allocator could reuse its memory during the copy.
        with ExitStack() as stack:
            for stream in streams:
                stack.enter_context(torch.cuda.stream(stream))
            copy = tensor.detach().to(pending.device, non_blocking=bool(streams))
        if streams and source_lives_on and tensor.device.type == "cuda":
            torch.cuda.current_stream(tensor.device).wait_stream(streams[0])
        if streams:
            pending.arrivals.append((copy, streams[-1].record_event()))
        return copy.requires_grad_(tensor.requires_grad)
