"""Tells the code that is being traced which rows of the batch it has, and which of those are padding."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

from keras import ops, tree

from dlnb.core.patches import Patches
from dlnb.tpu.keras_step import accept_model
from dlnb.tpu.keras_step.keras_internals import STEP


class Collectives(Protocol):
    """Collective operations between replicas that each run a slice. JAX needs none: its step has the whole batch."""

    count: int

    def sum(self, tensor: Any) -> Any: ...

    def gather(self, tensor: Any) -> Any: ...


@dataclass
class Limits:
    """What tracing found that rules out an exact result. Each field names the first part of the model that does."""

    no_padding: str = ""  # Padding would change this part's result.
    no_slices: str = ""  # So would giving each replica a slice of the batch.
    assumed_mean: str = ""  # With slices, this part is exact only if it is a mean over rows.


@dataclass(frozen=True)
class Rows:
    real: Any  # 1 for each real row and 0 for padding.
    limits: Limits
    collectives: Collectives | None = None

    @property
    def size(self) -> int:
        return int(self.real.shape[0])

    @property
    def replicas(self) -> int:
        return self.collectives.count if self.collectives else 1

    def sum(self, tensor: Any) -> Any:
        return self.collectives.sum(tensor) if self.collectives else tensor

    def is_batched(self, tensor: Any) -> bool:
        """Whether the tensor's first axis is the batch."""
        return len(tensor.shape) > 0 and tensor.shape[0] == self.size

    def mask_for(self, tensor: Any, dtype: Any = None) -> Any:
        """The mask `real`, shaped to broadcast against the tensor."""
        return ops.cast(ops.reshape(self.real, (-1,) + (1,) * (len(tensor.shape) - 1)), dtype or tensor.dtype)

    def refuse_padding(self, cause: str) -> None:
        self.limits.no_padding = self.limits.no_padding or cause

    def gathered(self, structure: Any) -> tuple["Rows", Any]:
        """Gathers the replicas' slices, so that each has the whole batch. Returns its rows and its tensors."""
        if (collectives := self.collectives) is None:
            return self, structure

        def gather(tensor: Any) -> Any:
            if not (ops.is_tensor(tensor) and self.is_batched(tensor)):
                return tensor
            whole = collectives.gather(tensor)
            if (mask := STEP.get_mask(tensor)) is not None:
                STEP.set_mask(whole, ops.cast(collectives.gather(ops.cast(mask, "int32")), "bool"))
            if (logits := getattr(tensor, "_keras_logits", None)) is not None:
                whole._keras_logits = collectives.gather(logits)
            return whole

        return Rows(collectives.gather(self.real), self.limits), tree.map_structure(gather, structure)


_local = threading.local()  # TensorFlow traces each replica in a thread.


def current() -> Rows | None:
    return getattr(_local, "rows", None)


@contextmanager
def using_rows(rows: Rows | None) -> Iterator[None]:
    """Sets what `current` returns. With None, the patched losses and metrics behave as plain Keras does."""
    outer, _local.rows = current(), rows
    try:
        yield
    finally:
        _local.rows = outer


def give_whole_batch(patches: Patches, model: Any, name: str) -> None:
    """If the user has overridden this method of the model, it gets the whole batch, and rules out padding."""
    method = getattr(model, name)

    def call(*args: Any, **keywords: Any) -> Any:
        if rows := current():
            rows.refuse_padding(f"the model's own {name}")
            args, keywords = rows.gathered((args, keywords))[1]
        with using_rows(None):
            return method(*args, **keywords)

    if accept_model.overrides(model, name):
        patches.put(model, name, call)
