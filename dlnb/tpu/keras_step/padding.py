"""Which rows of the batch a traced step sees, and which of them are padding."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

from keras import ops, tree

from dlnb.tpu.keras_step.keras_internals import STEP


class Peers(Protocol):
    """The replicas that each run a slice. JAX has none: its step is written for the whole batch."""

    count: int

    def sum(self, tensor: Any) -> Any: ...

    def gather(self, tensor: Any) -> Any: ...


@dataclass
class Limits:
    """What a trace found. Each names the first part of the model that is the cause."""

    no_padding: str = ""
    no_slices: str = ""
    assumed_mean: str = ""


@dataclass(frozen=True)
class Rows:
    real: Any  # 1 for each real row and 0 for padding.
    limits: Limits
    peers: Peers | None = None

    @property
    def size(self) -> int:
        return int(self.real.shape[0])

    @property
    def replicas(self) -> int:
        return self.peers.count if self.peers else 1

    def sum(self, tensor: Any) -> Any:
        return self.peers.sum(tensor) if self.peers else tensor

    def lead(self, tensor: Any) -> bool:
        """Whether its first axis is these rows."""
        return len(tensor.shape) > 0 and tensor.shape[0] == self.size

    def like(self, tensor: Any, dtype: Any = None) -> Any:
        """`real`, shaped to multiply that tensor."""
        return ops.cast(ops.reshape(self.real, (-1,) + (1,) * (len(tensor.shape) - 1)), dtype or tensor.dtype)

    def refuse_padding(self, cause: str) -> None:
        self.limits.no_padding = self.limits.no_padding or cause

    def gathered(self, structure: Any) -> tuple["Rows", Any]:
        """The whole batch, on every replica."""
        if (peers := self.peers) is None:
            return self, structure

        def gather(tensor: Any) -> Any:
            if not (ops.is_tensor(tensor) and self.lead(tensor)):
                return tensor
            whole = peers.gather(tensor)
            if (mask := STEP.get_mask(tensor)) is not None:
                STEP.set_mask(whole, ops.cast(peers.gather(ops.cast(mask, "int32")), "bool"))
            if (logits := getattr(tensor, "_keras_logits", None)) is not None:
                whole._keras_logits = peers.gather(logits)
            return whole

        return Rows(peers.gather(self.real), self.limits), tree.map_structure(gather, structure)


_local = threading.local()  # TensorFlow traces each replica in a thread.


def current() -> Rows | None:
    return getattr(_local, "rows", None)


@contextmanager
def seeing(rows: Rows | None) -> Iterator[None]:
    """With None, Keras behaves as it always does."""
    outer, _local.rows = current(), rows
    try:
        yield
    finally:
        _local.rows = outer
