"""What JAX and TensorFlow each provide."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import keras

from dlnb.tpu.compiler.local_tpu import Attached
from dlnb.tpu.keras_step.padding import Limits
from dlnb.tpu.keras_step.step import Step


@dataclass
class Compiled:
    """`run(batch, real)` takes one step, and `looped(count)` gives a function that takes a list of so many."""

    run: Callable[[Any, Any], Any]
    looped: Callable[[int], Callable[[list[Any]], Any]]
    limits: Limits


class Devices(Protocol):
    count: int
    platform: str
    slices: bool  # Whether each replica runs the model's code on its own slice.

    def place(self, variables: list[Any]) -> None:
        """Gives each Keras variable a value of its own on the devices, unless it has one."""

    def compile(self, step: Step, kind: str, batch: Any, split: bool) -> Compiled:
        """Unless `split`, every replica runs the whole batch, and the model's code is left as it is."""

    def write(self, variables: list[Any], values: list[Any]) -> None: ...

    def wait(self, outputs: Any) -> None: ...

    def release(self, variables: list[Any]) -> None:
        """Moves their values to the host."""


class Operation(NamedTuple):
    scope: str
    kind: str  # Of the finding that it gives.
    what: str


class Traced(NamedTuple):
    operations: Callable[[], Iterator[Operation]]  # Those that trouble a TPU.
    lower: Callable[[], str]  # To StableHLO for one device, whose first arguments are the batch's.
    batch_arguments: int


class Backend(Protocol):
    def devices(self, replicas: int | None, tpu: Attached | None) -> Devices: ...

    def trace(self, step: Step, batch: Any) -> Traced:
        """The training step. The batch holds shapes and types only."""

    def trace_layer(self, layer: Any, args: Any, keywords: Any) -> Traced:
        """Its forward and backward pass alone."""

    def scope(self, name: str) -> AbstractContextManager[Any]: ...


def slots(args: Any, keywords: Any) -> tuple[list[Any], Callable[[Any], Any]]:
    """The tensors of a layer's call, and a function that gives its (args, keywords) with others in their places."""
    flat = keras.tree.flatten((args, keywords))
    places = [place for place, each in enumerate(flat) if isinstance(each, keras.KerasTensor)]

    def fill(tensors: Any) -> Any:
        given = dict(zip(places, tensors, strict=True))
        return keras.tree.pack_sequence_as((args, keywords), [given.get(n, each) for n, each in enumerate(flat)])

    return [flat[place] for place in places], fill
