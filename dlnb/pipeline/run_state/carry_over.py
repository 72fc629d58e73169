"""Carries counters and RNG state from one `fit` to the next with that optimizer, so two calls equal one longer call."""

import weakref
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.optim import Optimizer

from dlnb.pipeline.optim.update import LossScale
from dlnb.pipeline.rng import generators


@dataclass
class CarryOver:
    seed: int
    shuffle: torch.Generator  # Shuffles a Dataset or arrays, which dlnb batches itself.
    stream: generators.PrivateState | None  # The RNG of the user's loader, if a seed was given.
    steps: int = 0
    epochs: int = 0  # Counts an unfinished epoch too.
    chunks: int | None = None
    scale: LossScale = field(default_factory=LossScale)


_KNOWN: weakref.WeakKeyDictionary[Optimizer, CarryOver] = weakref.WeakKeyDictionary()


def begin(seed: int | None) -> CarryOver:
    """Without a seed, the run follows torch's generator, so torch.manual_seed repeats it."""
    stream = None if seed is None else generators.PrivateState(generators.seeded(seed))
    if seed is None:
        seed = generators.derive_seed(torch.get_rng_state().numpy().tobytes()) % 2**32
    return CarryOver(seed, torch.Generator().manual_seed(seed), stream)


def resumed(saved: dict[str, Any]) -> CarryOver:
    return replace(begin(saved["seed"]), steps=saved["earlier_steps"], epochs=saved["earlier_epochs"])


def inherit(optimizer: Optimizer, seed: int | None) -> CarryOver:
    known = _KNOWN.get(optimizer)
    return known if known and seed in (None, known.seed) else begin(seed)


def remember(optimizer: Optimizer, carried: CarryOver) -> None:
    _KNOWN[optimizer] = carried
