"""What a call inherits from the last one with the same optimizer, so that two calls equal one longer call."""

import weakref
from dataclasses import dataclass, field

import torch
from torch.optim import Optimizer

from dlnb.pipeline.optim.update import LossScale
from dlnb.pipeline.rng import generators


@dataclass
class CarryOver:
    seed: int
    shuffle: torch.Generator  # For the batches that we cut ourselves.
    stream: generators.Stream | None  # For the user's loader, if a seed was given.
    steps: int = 0
    epochs: int = 0  # That were begun.
    chunks: int | None = None
    scale: LossScale = field(default_factory=LossScale)


_KNOWN: weakref.WeakKeyDictionary[Optimizer, CarryOver] = weakref.WeakKeyDictionary()


def begin(seed: int | None) -> CarryOver:
    """Without a seed, the run follows torch's generator, so torch.manual_seed repeats it."""
    stream = None if seed is None else generators.Stream(generators.seeded(seed))
    if seed is None:
        seed = generators.derive_seed(torch.get_rng_state().numpy().tobytes()) % 2**32
    return CarryOver(seed, torch.Generator().manual_seed(seed), stream)


def inherit(optimizer: Optimizer, seed: int | None) -> CarryOver:
    known = _KNOWN.get(optimizer)
    return known if known and seed in (None, known.seed) else begin(seed)


def remember(optimizer: Optimizer, carried: CarryOver) -> None:
    _KNOWN[optimizer] = carried
