"""Saves and restores the random generators of torch, Python and NumPy."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

State = dict[str, Any]
GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


def derive_seed(*key: object) -> int:
    """A seed that depends on every part of `key`, the same on every machine."""
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest(), "little") >> 1


def capture() -> State:
    return {"torch": torch.get_rng_state(), "python": random.getstate(), "numpy": np.random.get_state(False)}


def outside_torch() -> object:
    """Changes with every draw from Python's or NumPy's generator."""
    numpy = np.random.get_state(False)["state"]
    return random.getstate(), [np.asarray(part).tobytes() for part in numpy.values()]


def restore(state: State) -> None:
    torch.set_rng_state(state["torch"])
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])


def seeded(seed: int) -> State:
    """What `capture` would give after all three were seeded."""
    return {
        "torch": torch.Generator().manual_seed(seed).get_state(),
        "python": random.Random(seed).getstate(),
        "numpy": np.random.RandomState(seed % 2**32).get_state(False),
    }


def same(first: State, second: State) -> bool:
    def plain(state: State) -> object:
        numpy = {name: np.asarray(part).tolist() for name, part in state["numpy"]["state"].items()}
        return state["torch"].tolist(), state["python"], numpy

    return plain(first) == plain(second)


@contextmanager
def using(state: State) -> Iterator[None]:
    """Draw from `state` inside, and leave the generators as they were."""
    before = capture()
    try:
        restore(state)
        yield
    finally:
        restore(before)


@contextmanager
def advancing() -> Iterator[None]:
    """See that torch's generator ends in another state, so that the next run gets another seed from it."""
    before = torch.get_rng_state()
    try:
        yield
    finally:
        if torch.equal(before, torch.get_rng_state()):
            torch.rand((), device="cpu")


class Stream:
    """A private copy of the generators, which stands in for them inside `with`. Re-entrant."""

    def __init__(self, state: State) -> None:
        self.state = state
        self._depth = 0

    def __enter__(self) -> None:
        if not self._depth:
            self._outside = capture()
            restore(self.state)
        self._depth += 1

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if not self._depth:
            self.state = capture()
            restore(self._outside)


def get_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)
