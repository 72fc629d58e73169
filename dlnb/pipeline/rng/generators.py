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


def python_and_numpy() -> object:
    """The state of Python's and NumPy's generators, as a value that can be compared."""
    numpy = np.random.get_state(False)["state"]
    return random.getstate(), [np.asarray(part).tobytes() for part in numpy.values()]


def fingerprint() -> object:
    """A value that changes whenever one of the three generators is used."""
    return torch.get_rng_state().numpy().tobytes(), python_and_numpy()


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


@contextmanager
def using(state: State) -> Iterator[None]:
    """Inside, the three generators start from `state`. Afterwards they are as they were before."""
    before = capture()
    try:
        restore(state)
        yield
    finally:
        restore(before)


@contextmanager
def advancing() -> Iterator[None]:
    """Makes sure that torch's generator ends in a new state, so that the next run takes a new seed from it."""
    before = torch.get_rng_state()
    try:
        yield
    finally:
        if torch.equal(before, torch.get_rng_state()):
            torch.rand((), device="cpu")


class PrivateState:
    """A private state of the generators, which replaces the global state inside `with`. Re-entrant."""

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
