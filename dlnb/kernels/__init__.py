"""`bincount`, `confusion_matrix` and `%bincount`."""

from typing import TYPE_CHECKING

from dlnb.core import lazy

if TYPE_CHECKING:
    from dlnb.kernels.census import distribution

__all__ = ["distribution"]
__getattr__, __dir__ = lazy.names(__name__, dict.fromkeys(__all__, "census"))
