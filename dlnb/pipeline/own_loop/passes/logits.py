"""Keeps lazy logits right once the user's code has them, which may change the head's weights before it reads them."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from dlnb.core.patches import Patches
from dlnb.pipeline.common import pages
from dlnb.pipeline.common.digests import quick_digest
from dlnb.pipeline.common.trees import tensors, to_device
from dlnb.pipeline.loss.lazy_logits import Head, LazyLogits
from dlnb.pipeline.offload.tiers import Tiers

_Copy = tuple[str, list[Tensor | None]]  # A digest of a head's weight and bias, and offloaded copies of them.


class LastingHead(Head):
    copy: _Copy | None = None

    def before_use(self) -> None:
        hidden, *weights = self.inputs
        if self.copy and self.copy[0] != _digest(weights):
            weight, bias = to_device(self.copy[1], hidden.device)
            self.inputs, self.copy = (hidden, weight, bias), None


class LazyHeads:
    def __init__(self) -> None:
        self._new: list[tuple[nn.Module, weakref.ref[LastingHead]]] = []  # Made in the running call.
        self._copies: dict[nn.Module, _Copy] = {}

    def make(self, layer: nn.Module, hidden: Tensor, weight: Tensor, bias: Tensor | None, slice_bytes: int) -> Tensor:
        self._new.append((layer, weakref.ref(head := LastingHead(hidden, weight, bias, slice_bytes))))
        return head.logits()

    def keep_weights(self, tiers: Tiers) -> None:
        """Call this when a model returns. A head is copied once for each change of its weights."""
        new, self._new = self._new, []
        for layer, reference in new:
            if (head := reference()) and not head.is_real and any(each() is not None for each in head.made):
                weights, copy = head.inputs[1:], tiers.copy_of if pages.SUPPORTED else torch.clone
                if self._copies.get(layer, ("",))[0] != (digest := _digest(weights)):
                    self._copies.pop(layer, None)
                    self._copies[layer] = digest, [None if each is None else copy(each.detach()) for each in weights]
                head.copy = self._copies[layer]

    def install(self, patches: Patches) -> None:
        """A custom autograd function takes its tensors without asking them, so it has to be given real ones."""
        apply = vars(torch.autograd.Function)["apply"].__func__

        def with_real_logits(kind: Any, *args: Any, **kwargs: Any) -> Any:
            return apply(kind, *(each.as_real() if isinstance(each, LazyLogits) else each for each in args), **kwargs)

        patches.put(torch.autograd.Function, "apply", classmethod(with_real_logits))
        patches.callback(self._copies.clear)


def _digest(weights: Any) -> str:
    return quick_digest(dict(enumerate(tensors(weights))))
