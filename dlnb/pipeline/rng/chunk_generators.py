"""The random generators of one chunk in this process. They draw the numbers that `per_chunk` gives it in a rank.

A *unit* is what has a seed of its own: a layer of a Sequential, the whole of any other model, or the loss. In a unit,
each of torch's random operations gets a generator that is seeded by the number of such operations before it. That
fails for a unit that saves and restores a generator, as gradient checkpointing does, or that draws from Python or
NumPy. Such a unit draws from a *stream* instead: ordinary generators, which are seeded at its start.
"""

import copy
import random
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch

from dlnb.pipeline.common.torch_internals import RANDOM_OPS
from dlnb.pipeline.rng import per_chunk, per_thread, random_ops
from dlnb.pipeline.rng.generators import derive_seed

LOSS = -1  # The loss's unit.


@dataclass
class Seeds:
    """What all chunks of one pass over a batch share."""

    seed: int
    step: object
    streams: set[int] = field(default_factory=set)  # The units that need a stream. Drawing adds to them.
    constant: bool = False  # Every random number of torch is a constant.
    like_chunk: int | None = None  # If set, every chunk takes the branches that this chunk took by chance.
    counted: set[int] = field(default_factory=set)  # The units that have drawn without a stream.

    @property
    def outdated(self) -> bool:
        """Whether a unit turned out to need a stream after it had drawn without one. The pass must then run again."""
        return not self.counted.isdisjoint(self.streams)


class _Unit:
    def __init__(self, index: int, seed: int) -> None:
        self.index, self.seed, self.calls = index, seed, 0
        self.on: dict[torch.device, torch.Generator] = {}

    @cached_property
    def python(self) -> random.Random:
        return random.Random(self.seed)

    @cached_property
    def numpy(self) -> np.random.RandomState:
        return np.random.RandomState(self.seed % 2**32)

    def generator(self, device: torch.device) -> torch.Generator:
        if device not in self.on:
            self.on[device] = per_chunk.seeded_generator(self.seed, device)
        return self.on[device]

    def copy(self) -> "_Unit":
        made = copy.copy(self)
        made.on = {device: each.clone_state() for device, each in self.on.items()}
        vars(made).update({name: copy.deepcopy(vars(self)[name]) for name in vars(self).keys() & {"python", "numpy"}})
        return made


class ChunkGenerators(per_thread.Generators):
    """Set `unit` before a unit runs. Its generators are made when it first uses them, since most units never do."""

    def __init__(self, seeds: Seeds, chunk: int, unit: int = 0, backward: bool = False) -> None:
        self.unit, self.draws = unit, 0
        self._seeds, self._backward, self._current = seeds, backward, _Unit(-2, 0)
        number = seeds.like_chunk if seeds.like_chunk is not None else 0 if seeds.constant else chunk
        self._key = (seeds.step, number, *["backward"] * backward)

    def active(self) -> AbstractContextManager[None]:
        """Inside, this thread draws from these generators. `per_thread.routing` must be on."""
        return nullcontext() if RANDOM_OPS.problem else per_thread.using(self, self._run_operator)

    def copy(self) -> Self:
        """Generators that will draw what these will."""
        made = copy.copy(self)
        made._current = self._current.copy()
        return made

    @property
    def python(self) -> random.Random:  # type: ignore[override]
        return self._stream().python

    @property
    def numpy(self) -> np.random.RandomState:  # type: ignore[override]
        return self._stream().numpy

    def on(self, device: torch.device) -> torch.Generator:
        is_unnumbered = device.type == "cuda" and device.index is None
        return self._unit().generator(torch.device("cuda", torch.cuda.current_device()) if is_unnumbered else device)

    def carry(self, source: torch.device, target: torch.device) -> torch.Tensor | None:
        """Lets a stream go on from `source` on `target`, as it would on one device. Returns its state there."""
        unit = self._unit()
        if source in unit.on and source.type == target.type:
            unit.generator(target).set_state(unit.on[source].get_state())
        return unit.generator(target).get_state() if unit.on else None

    def for_block(self, index: int, device: torch.device, in_cudnn: bool) -> AbstractContextManager[None]:
        """Seeds the process's own generators, for a block whose random operations can't be given others."""
        if RANDOM_OPS.problem:
            return per_chunk.exclusive(derive_seed(self._seeds.seed, index, *self._key), device)
        if in_cudnn:
            generator = per_chunk.seeded_generator(derive_seed(self._seeds.seed, index, *self._key, "cudnn"), device)
            return per_thread.swapped_state(generator, per_thread.process_generator(device))
        return nullcontext()

    def _unit(self) -> _Unit:
        if self._current.index != self.unit:
            self._current = _Unit(self.unit, derive_seed(self._seeds.seed, self.unit, *self._key))
        return self._current

    def _stream(self) -> _Unit:
        self.draws += 1
        if not self._backward:
            self._seeds.streams.add(self.unit)
        return self._unit()

    def _run_operator(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # While torch.compile traces a function, nothing is drawn. The compiled code draws through here later.
        if random_ops.has_generator(args, kwargs) or torch.compiler.is_compiling():
            return func(*args, **kwargs)
        seeds, unit, device = self._seeds, self._unit(), random_ops.device_of(args, kwargs)
        streams = self._backward or unit.index in seeds.streams
        private: per_chunk.PrivateGenerators
        if seeds.constant:
            private = per_chunk.ConstantRandom(None if seeds.like_chunk is None else unit.seed, unit.calls)
        elif streams or self._was_touched(unit):
            generator = self.on(device)
            before, result = generator.get_state(), per_thread.call_with(generator, func, args, kwargs)
            if not torch.equal(before, generator.get_state()):  # Attention without dropout doesn't count.
                self._stream()
            return result
        else:
            private = per_chunk.PrivateGenerators(unit.seed, unit.calls)
        result = private.run_operator(func, args, kwargs)
        if private.calls > unit.calls:
            unit.calls, self.draws = private.calls, self.draws + 1
            if not seeds.constant:
                seeds.counted.add(unit.index)
        return result

    def _was_touched(self, unit: _Unit) -> bool:
        """Whether the user's code has seeded one of the unit's generators, or has saved it to draw the same again."""
        reseeded = any(each.initial_seed() != unit.seed for each in unit.on.values())
        return reseeded or (bool(unit.on) and per_chunk.is_in_checkpoint())
