"""Defines what each of the two backends must provide."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import keras

from dlnb.tpu.compiler.local_tpu import AttachedTpu
from dlnb.tpu.keras_step.padding import Limits
from dlnb.tpu.keras_step.step import Step


@dataclass
class Compiled:
    """`run(batch, real)` takes one step. `looped(count)` returns a function that takes `count` steps in one call."""

    run: Callable[[Any, Any], Any]
    looped: Callable[[int], Callable[[list[Any]], Any]]
    limits: Limits


class Devices(Protocol):
    count: int
    platform: str
    slices: bool  # Whether each replica runs the model's code on its own slice.

    def place(self, variables: list[Any]) -> None:
        """Gives each Keras variable its own copy on the devices, unless it has one already."""

    def compile(self, step: Step, kind: str, batch: Any, split: bool) -> Compiled:
        """Unless `split` is set, every replica runs the whole batch, and losses and metrics are left as they are."""

    def write(self, variables: list[Any], values: list[Any]) -> None: ...

    def wait(self, outputs: Any) -> None: ...

    def release(self, variables: list[Any]) -> None:
        """Moves the variables' values to the host."""


class Operation(NamedTuple):
    scope: str
    kind: str  # The kind of finding that the operation leads to.
    what: str


class Traced(NamedTuple):
    operations: Iterator[Operation]  # The operations that a TPU can't run, or runs badly.
    lower: Callable[[], str]  # Returns StableHLO for one device. The batch's arrays are its first arguments.
    batch_arguments: int


class Backend(Protocol):
    def devices(self, replicas: int | None, tpu: AttachedTpu | None) -> Devices: ...

    def trace(self, step: Step, batch: Any) -> Traced:
        """Traces the training step. The batch holds only shapes and types."""

    def trace_layer(self, layer: Any, args: Any, keywords: Any) -> Traced:
        """Traces one layer's forward and backward pass by itself."""

    def scope(self, name: str) -> AbstractContextManager[Any]: ...


def tensor_arguments(args: Any, keywords: Any) -> tuple[list[Any], Callable[[Any], Any]]:
    """Returns the tensors in a call's arguments, and a function that rebuilds (args, keywords) with other tensors."""
    flat = keras.tree.flatten((args, keywords))
    places = [place for place, each in enumerate(flat) if isinstance(each, keras.KerasTensor)]

    def fill(tensors: Any) -> Any:
        given = dict(zip(places, tensors, strict=True))
        return keras.tree.pack_sequence_as((args, keywords), [given.get(n, each) for n, each in enumerate(flat)])

    return [flat[place] for place in places], fill
