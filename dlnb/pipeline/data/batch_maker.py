"""Turns what the data gives into a `Batch`, with `prepare` and `augment`."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from dlnb.pipeline.data.batch import TARGETS, Batch


@dataclass(frozen=True)
class BatchMaker:
    functions: tuple[Callable[[Any], Any], ...]
    dtype: torch.dtype
    withholds: Callable[[str], bool] | None  # Whether a key of a mapping is for the loss alone.

    def __call__(self, raw: Any) -> Batch:
        for function in self.functions:
            raw = function(raw)
        return Batch.of(raw, self.dtype, self.withholds)


def for_the_loss(model: nn.Module) -> Callable[[str], bool]:
    """With a `loss` of the user's, the model gets no labels, and no keyword that its forward doesn't take."""
    try:
        taken = inspect.signature(model.forward).parameters
    except ValueError:  # A scripted module has no signature.
        return TARGETS.__contains__
    takes_any = any(each.kind is each.VAR_KEYWORD for each in taken.values())
    # A translation model makes its decoder's input from the labels.
    needs_labels = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    required = {name for name, each in taken.items() if each.default is each.empty}

    def withholds(name: str) -> bool:
        if name in TARGETS:
            return not (needs_labels or name in required)
        return not (takes_any or name in taken)

    return withholds
