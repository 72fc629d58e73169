"""Keeps a small random projection of each gradient in its place, so that a trial never holds all gradients.

A projection is linear, and roughly keeps norms. So the chunks' add up to the whole batch's just if the gradients do.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from dlnb.pipeline.common import pages

_ROWS = 16


class GradientSketches:
    def __init__(self, model: nn.Module) -> None:
        self._weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self._sums: dict[str, Tensor] = {}

    @contextmanager
    def adding(self, factor: float) -> Iterator[None]:
        """Inside, each gradient is added `factor` times to its weight's sum, and dropped."""
        with ExitStack() as hooks:
            for name, weight in self._weights.items():
                hooks.enter_context(weight.register_post_accumulate_grad_hook(partial(self._take, name, factor)))
            yield
        for name, weight in self._weights.items():  # A gradient that a GPU has offloaded passes no hook.
            self._take(name, factor, weight)

    def norms(self) -> dict[str, float]:
        return {name: float(each.norm()) for name, each in self._sums.items()}

    def _take(self, name: str, factor: float, weight: Tensor) -> None:
        if (gradient := weight.grad) is not None:
            weight.grad, found = None, factor * _projected(gradient.detach().to_dense())
            self._sums[name] = self._sums[name] + found.to(self._sums[name].device) if name in self._sums else found


def _projected(gradient: Tensor) -> Tensor:
    wide = torch.promote_types(gradient.dtype, torch.float32)
    if gradient.dim() < 2 or len(gradient) <= _ROWS:
        return gradient.to(wide)
    noise = torch.randn(len(gradient), _ROWS, generator=torch.Generator().manual_seed(0), device="cpu")
    noise, done, total = noise.to(gradient.device).to(wide) / math.sqrt(_ROWS), 0, cast(Tensor, 0)
    for part in pages.by_rows(gradient):
        total = total + noise[done : done + len(part)].T @ part.flatten(1).to(wide)
        done += len(part)
    return total
