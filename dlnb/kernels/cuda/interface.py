"""What Triton's kernels and the torch fallback share: the description of a count, and the calls that run it."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

RAISE, DROP_NEGATIVE, DROP_OUTSIDE = 0, 1, 2
UNBOUNDED = 2**62  # The size while the largest value is sought.


class Job(NamedTuple):
    values: Tensor  # 2-D, with any strides. Each row is counted separately.
    weights: Tensor | None = None
    predicted: Tensor | None = None  # If given, `values` are the targets, and each pair has a bin.
    mode: int = RAISE

    def keys(self, size: int) -> int:
        """The number of bins for one row."""
        return size if self.predicted is None else size * size

    @property
    def sum_type(self) -> torch.dtype:
        return torch.float64 if self.weights is not None and self.weights.is_floating_point() else torch.int64


class Backend(Protocol):
    """Neither call synchronises. Each returns a flag, which is not 0 if a value was neither counted nor dropped."""

    def length(self, job: Job) -> Tensor:
        """Two numbers: the largest value plus one, and the flag."""

    def count(self, job: Job, size: int) -> tuple[Tensor, Tensor]:
        """The bins of all rows in one 1-D tensor, and the flag."""
