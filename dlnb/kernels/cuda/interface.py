"""A count on a GPU, as Triton's kernels and torch's stand-in both take it."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

RAISE, DROP_NEGATIVE, DROP_OUTSIDE = 0, 1, 2
UNBOUNDED = 2**62  # The size while the largest value is sought.


class Job(NamedTuple):
    values: Tensor  # Rows, each counted by itself, with any strides.
    weights: Tensor | None = None
    predicted: Tensor | None = None  # With these, the values are targets, and each pair has a bin.
    mode: int = RAISE

    def keys(self, size: int) -> int:
        """The bins of one row."""
        return size if self.predicted is None else size * size

    @property
    def sum_type(self) -> torch.dtype:
        return torch.float64 if self.weights is not None and self.weights.is_floating_point() else torch.int64


class Backend(Protocol):
    """Neither call waits for the device. "Wrong" is not 0 if a value could neither be counted nor dropped."""

    def length(self, job: Job) -> Tensor:
        """The largest value plus one, and wrong."""

    def count(self, job: Job, size: int) -> tuple[Tensor, Tensor]:
        """The bins of each row in turn, and wrong."""
