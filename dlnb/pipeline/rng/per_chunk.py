"""Makes a block's random numbers depend only on the seed, the step, the block and the chunk.

Threads share torch's default generator. Without this module, a recomputed dropout would get another mask.
"""

import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from enum import Enum
from functools import partial
from typing import Any, Self

import torch
from torch import nn

from dlnb.pipeline.common.torch_internals import RANDOM_OPS, Dropout, schema
from dlnb.pipeline.rng import generators, per_thread, random_ops
from dlnb.pipeline.rng.per_thread import default_generator

_NO_GUARD = nullcontext()
# Older torch takes no generator in these.
_FILLS = {"aten::randn_like": "normal_", "aten::rand_like": "uniform_"}


class RngMode(Enum):
    """What a block needs for its random numbers to be repeatable, cheapest first."""

    NONE = "built of torch's own layers, and draws nothing"
    WATCHED = "the user's code, and has drawn nothing so far"
    PRIVATE = "draws through torch's operators, which get a generator of their own"
    EXCLUSIVE = "uses the process-wide generators, so it runs alone with them seeded"


def is_random(layer: nn.Module, at_any_rate: bool = False) -> bool:
    """Whether this is one of torch's own random layers. With `at_any_rate`, dropout that is turned off counts too."""
    if not isinstance(layer, Dropout | nn.MultiheadAttention | nn.RNNBase | nn.RReLU):
        return isinstance(layer, nn.FractionalMaxPool2d | nn.FractionalMaxPool3d)
    return at_any_rate or (layer.training and bool(getattr(layer, "p", getattr(layer, "dropout", 1))))


def cudnn_dropout_weights(model: nn.Module) -> set[nn.Parameter]:
    """The weights of the RNNs that have dropout. On a GPU, a block that has one of them must be EXCLUSIVE.

    cuDNN keeps a random state of its own for these, which only a change of the default generator's state resets.
    """
    layers = [layer for layer in model.modules() if isinstance(layer, nn.RNNBase) and layer.dropout]
    return {weight for layer in layers for weight in layer.parameters()}


class ChunkRng:
    """For stages in processes. `rng_modes` has the RngMode of each block, and last that of the loss."""

    def __init__(self, seed: int, rng_modes: Iterable[RngMode]) -> None:
        self.seed, self.rng_modes = seed, list(rng_modes)
        if RANDOM_OPS.problem:
            self.rng_modes = [mode if mode is RngMode.NONE else RngMode.EXCLUSIVE for mode in self.rng_modes]
        self.constant_rng = False  # If set, every random number is a constant.
        self.upgrades = 0  # How often a block has turned out to need EXCLUSIVE. That pass must be run again.

    def guard(
        self, block: int, key: tuple[object, ...], device: torch.device, calls: int | None = None
    ) -> AbstractContextManager[Any]:
        """The context to run a block in. A traced block counts its random calls on from `calls`, as if unsplit."""
        mode = self.rng_modes[block]
        if self.constant_rng:
            return ConstantRandom()
        if mode is RngMode.PRIVATE:
            seed = generators.derive_seed(self.seed, block if calls is None else 0, *key)
            return PrivateGenerators(seed, calls or 0, on_checkpoint=partial(self._upgrade, block))
        if mode is RngMode.EXCLUSIVE:
            return exclusive(generators.derive_seed(self.seed, block, *key), device)
        return _NO_GUARD

    @contextmanager
    def guard_loss(self, key: tuple[object, ...], device: torch.device) -> Iterator[None]:
        """Planning can't tell whether the user's loss uses NumPy's or Python's generator, so each call is watched."""
        watched = self.rng_modes[-1] in (RngMode.WATCHED, RngMode.PRIVATE)
        before = generators.python_and_numpy() if watched else None
        with self.guard(-1, key, device):
            yield
        if watched and generators.python_and_numpy() != before:
            self._upgrade(-1)

    def _upgrade(self, block: int) -> None:
        self.rng_modes[block] = RngMode.EXCLUSIVE
        self.upgrades += 1

    def fingerprint(self, devices: Iterable[torch.device]) -> tuple[int, list[bytes]]:
        """A value that changes when a WATCHED block or the loss turns out to use a global generator."""
        defaults = [default_generator(device) for device in (torch.device("cpu"), *devices)]
        watched = dict.fromkeys(defaults if RngMode.WATCHED in self.rng_modes else [])
        return self.upgrades, [generator.get_state().numpy().tobytes() for generator in watched]

    def give_private_generators(self) -> None:
        self.rng_modes = [RngMode.PRIVATE if mode is RngMode.WATCHED else mode for mode in self.rng_modes]


@contextmanager
def exclusive(seed: int, *devices: torch.device) -> Iterator[None]:
    with ExitStack() as stack:
        for device in dict.fromkeys(devices):
            stack.enter_context(per_thread.swapped_state(seeded_generator(seed, device), default_generator(device)))
        with generators.using(generators.seeded(seed)):
            yield


class PrivateGenerators:
    """Gives each random operation of this thread its own generator, seeded by the number of random `calls` before.

    torch.utils.checkpoint can't repeat such an operation, since it rewinds only the default generators. So
    `on_checkpoint` is called if an operation draws inside it.
    """

    def __init__(self, seed: int, calls: int = 0, on_checkpoint: Callable[[], None] | None = None) -> None:
        self._seed, self.calls, self._on_checkpoint = seed, calls, on_checkpoint

    def __enter__(self) -> Self:
        self._scope = random_ops.random_operators(self.run_operator)
        self._scope.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._scope.__exit__(None, None, None)
        del self._scope

    def run_operator(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if random_ops.has_generator(args, kwargs):
            return func(*args, **kwargs)
        generator = seeded_generator(generators.derive_seed(self._seed, self.calls), random_ops.device_of(args, kwargs))
        before = generator.get_state()
        if not random_ops.with_generator(func) and (fill := _FILLS.get(func.name())):
            result = getattr(torch.ops.aten.empty_like(*args, **kwargs), fill)(generator=generator)
        else:
            result = per_thread.call_with(generator, func, args, kwargs)
        if not torch.equal(before, generator.get_state()):  # Attention without dropout doesn't count.
            self.calls += 1
            if self._on_checkpoint and is_in_checkpoint():
                self._on_checkpoint()
        return result


class ConstantRandom(PrivateGenerators):
    """Makes every random number the same constant, so that a row's result doesn't depend on the rows before it.

    With a `seed`, `torch.rand` repeats its first number instead, so a branch that is taken by chance is taken again.
    """

    def __init__(self, seed: int | None = None, calls: int = 0) -> None:
        super().__init__(seed or 0, calls)
        self._repeats_first = seed is not None

    def run_operator(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        before, args = self.calls, _without_inner_draws(func, args)
        result = super().run_operator(func, args, kwargs)
        if self.calls > before and isinstance(result, torch.Tensor):
            if result.requires_grad and not schema(func).is_mutable:  # Autograd may have saved it, as for Gamma.
                result = torch.empty_like(result)
            if self._repeats_first and func.name() == "aten::rand":
                return result.fill_(result.flatten()[0].item())
            result.detach().fill_(0.5 if result.is_floating_point() else result.dtype is torch.bool)
        return result


def _without_inner_draws(func: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """RReLU and a GPU's fused dropout and attention don't return their random numbers, so those are switched off."""
    off = {"dropout_p": 0.0, "training": False} | ({"p": 0.0} if func.name() == "aten::native_dropout" else {})
    return tuple(off.get(each.name, value) for each, value in zip(schema(func).arguments, args, strict=False))


def is_in_checkpoint() -> bool:
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_globals.get("__name__") == "torch.utils.checkpoint" for frame, _ in frames)


def seeded_generator(seed: int, device: torch.device) -> torch.Generator:
    return torch.Generator(device).manual_seed(seed)
