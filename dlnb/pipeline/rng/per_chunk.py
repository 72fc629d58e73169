"""Random draws that depend only on the seed, step, block and chunk.

Threads share torch's default generator, so a recomputed dropout would get another mask.
"""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from enum import Enum
from typing import Any, Self

import torch
from torch import nn

from dlnb.pipeline.common.torch_internals import RANDOM_OPS, Dropout
from dlnb.pipeline.rng import generators, per_thread, random_ops
from dlnb.pipeline.rng.per_thread import default_generator

_NO_GUARD = nullcontext()
_FILLS = {"aten::randn_like": "normal_", "aten::rand_like": "uniform_"}  # In older torch they take no generator.


class RngMode(Enum):
    """What a block needs for its draws to be repeatable, cheapest first."""

    NONE = "built of torch's own layers, and draws nothing"
    WATCHED = "the user's code, and has drawn nothing so far"
    PRIVATE = "draws through torch's operators, which get a generator of their own"
    EXCLUSIVE = "uses the process-wide generators, so it runs alone with them seeded"


def is_random(layer: nn.Module, at_any_rate: bool = False) -> bool:
    """Whether this is one of torch's own layers, and draws random numbers. `at_any_rate` counts dropout that is off."""
    if not isinstance(layer, Dropout | nn.MultiheadAttention | nn.RNNBase | nn.RReLU):
        return isinstance(layer, nn.FractionalMaxPool2d | nn.FractionalMaxPool3d)
    return at_any_rate or (layer.training and bool(getattr(layer, "p", getattr(layer, "dropout", 1))))


class ChunkRng:
    def __init__(self, seed: int, guards: Iterable[RngMode]) -> None:
        self.seed = seed
        # The loss's guard is last.
        self.guards = [
            RngMode.EXCLUSIVE if RANDOM_OPS.problem and kind is not RngMode.NONE else kind for kind in guards
        ]
        self.stilled = False
        self._upsets = 0

    def guard(
        self, block: int, key: tuple[object, ...], device: torch.device, drawn: int | None = None
    ) -> AbstractContextManager[Any]:
        """A traced model's blocks count their draws on from `drawn`, so that they equal the whole model's."""
        kind = self.guards[block]
        if self.stilled:
            return ConstantRandom()
        if kind is RngMode.PRIVATE:
            return PrivateGenerators(generators.derive_seed(self.seed, block if drawn is None else 0, *key), drawn or 0)
        if kind is RngMode.EXCLUSIVE:
            return exclusive(generators.derive_seed(self.seed, block, *key), device)
        return _NO_GUARD

    @contextmanager
    def guard_loss(self, key: tuple[object, ...], device: torch.device) -> Iterator[None]:
        """No trial calls the user's loss, so its draws from NumPy or `random` show only here."""
        watched = self.guards[-1] in (RngMode.WATCHED, RngMode.PRIVATE)
        before = generators.outside_torch() if watched else None
        with self.guard(-1, key, device):
            yield
        if watched and generators.outside_torch() != before:
            self.guards[-1] = RngMode.EXCLUSIVE
            self._upsets += 1

    def fingerprint(self, devices: Iterable[torch.device]) -> tuple[int, list[bytes]]:
        """Changes when a watched block draws after all."""
        defaults = [default_generator(device) for device in (torch.device("cpu"), *devices)]
        watched = dict.fromkeys(defaults if RngMode.WATCHED in self.guards else [])
        return self._upsets, [generator.get_state().numpy().tobytes() for generator in watched]

    def distrust(self) -> None:
        self.guards = [RngMode.PRIVATE if kind is RngMode.WATCHED else kind for kind in self.guards]


@contextmanager
def exclusive(seed: int, device: torch.device) -> Iterator[None]:
    lent = per_thread.standing_in(_generator(seed, device), default_generator(device))
    with lent, generators.using(generators.seeded(seed)):
        yield


class PrivateGenerators:
    """Gives each of this thread's random operations a generator of its own, seeded by how many came before."""

    def __init__(self, seed: int, drawn: int = 0) -> None:
        self._seed, self.drawn = seed, drawn

    def __enter__(self) -> Self:
        self._scope = random_ops.random_operators(self._draw)
        self._scope.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._scope.__exit__(None, None, None)
        del self._scope

    def _draw(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if random_ops.has_generator(args, kwargs):
            return func(*args, **kwargs)
        generator = _generator(generators.derive_seed(self._seed, self.drawn), random_ops.device_of(args, kwargs))
        before = generator.get_state()
        if not random_ops.with_generator(func) and (fill := _FILLS.get(func.name())):
            result = getattr(torch.ops.aten.empty_like(*args, **kwargs), fill)(generator=generator)
        else:
            result = per_thread.call_with(generator, func, args, kwargs)
        self.drawn += not torch.equal(before, generator.get_state())  # Attention without dropout draws nothing.
        return result


class ConstantRandom(PrivateGenerators):
    """Every draw gives the same number, so that a row's result doesn't depend on the rows before it."""

    def __init__(self) -> None:
        super().__init__(0)

    def _draw(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        before = self.drawn
        result = super()._draw(func, args, kwargs)
        if self.drawn > before and isinstance(result, torch.Tensor):
            result.detach().fill_(0.5 if result.is_floating_point() else result.dtype is torch.bool)
        return result


def _generator(seed: int, device: torch.device) -> torch.Generator:
    return torch.Generator(device).manual_seed(seed)
