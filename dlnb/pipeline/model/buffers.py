"""Copies a model's buffers, which a forward pass may change, and puts them back."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn


class Buffers:
    """A copy of the buffers of `modules`."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._saved = [
            (module, name, buffer, None if buffer is None else buffer.detach().clone())
            for module in modules
            for name, buffer in module._buffers.items()
        ]

    def changed(self) -> bool:
        return not all(_equal(module._buffers[name], copy) for module, name, _, copy in self._saved)

    def restore(self) -> None:
        for module, name, buffer, copy in self._saved:
            if buffer is not None and copy is not None:
                _overwrite(buffer, copy)
            module._buffers[name] = buffer

    @contextmanager
    def replayed(self) -> Iterator[None]:
        """Inside, the modules see the saved values, and what they write is dropped."""
        current = [module._buffers[name] for module, name, _, _ in self._saved]
        try:
            for module, name, _, copy in self._saved:
                module._buffers[name] = None if copy is None else copy.clone()
            yield
        finally:
            for (module, name, _, _), buffer in zip(self._saved, current, strict=True):
                module._buffers[name] = buffer


def _overwrite(buffer: Tensor, values: Tensor) -> None:
    """Writes through `.data`, so that autograd sees no change, and in place if possible, so that views stay valid."""
    alike = buffer.layout is torch.strided and (buffer.shape, buffer.dtype) == (values.shape, values.dtype)
    if alike and buffer.is_contiguous() and not buffer.is_inference():
        buffer.data.copy_(values)
    else:
        buffer.data = values.clone()


def _equal(first: Tensor | None, second: Tensor | None) -> bool:
    if first is None or second is None:
        return first is second
    if first.layout is not torch.strided:
        first, second = first.to_dense(), second.to_dense()
    return first.shape == second.shape and bool(((first == second) | (first != first)).all())
