"""Keeps two runs from updating the same weights."""

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass

from torch import Tensor

from dlnb.core.errors import Busy
from dlnb.pipeline.training.run import Run, latest


@dataclass(eq=False)
class ModelLock:
    weights: set[int]  # The id() of each weight.
    run: Run | None = None


_held: set[ModelLock] = set()


def lock_weights(weights: Iterable[Tensor], cleanup: ExitStack) -> ModelLock:
    """Locks the weights until `cleanup` closes. Waits for a run that was asked to stop and is in its last step."""
    own = ModelLock({id(weight) for weight in weights})
    for other in list(_held):
        if other.weights & own.weights:
            if other.run and other.run._stop_asked:
                other.run._join()
            if other in _held:
                earlier = "press Stop in its view, or call stop() on the Run that its line returned (see Out)"
                how = "dlnb.last_run().stop()" if other.run is latest() else earlier
                raise Busy(f"Another run is training this model. Wait for it, or end it: {how}.")
    cleanup.callback(_held.discard, own)  # Registered first, so that no interrupt can leave the lock held.
    _held.add(own)
    return own
