"""Runs a model in train mode with dropout off and BatchNorm frozen, so that a batch and its chunks can be compared."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from dlnb.pipeline.common.torch_internals import BatchNorm, Dropout
from dlnb.pipeline.model.attributes import plain
from dlnb.pipeline.model.sandbox import sandboxed


@contextmanager
def without_graph() -> Iterator[None]:
    """`no_grad` for a model in train mode, whose own checkpointing would warn that it gets no gradients."""
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        yield


@contextmanager
def without_dropout(*roots: nn.Module) -> Iterator[None]:
    """Undoes all changes at the end. Other layers keep their mode, since a loss may have terms for training only."""
    with sandboxed(*roots):
        for root in roots:
            for module in root.modules():
                rates = [value for name, value in plain(module) if "drop" in name and isinstance(value, float)]
                drops = any(rates) or any(isinstance(child, Dropout) for child in module.children())
                if isinstance(module, nn.RNNBase):
                    module.dropout = 0.0  # cuDNN has no backward pass in eval mode.
                elif isinstance(module, BatchNorm | Dropout) or (drops and module is not root):
                    module.training = False
        yield
