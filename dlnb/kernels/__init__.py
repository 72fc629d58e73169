"""`bincount`, `confusion_matrix` and `%bincount`."""

from typing import TYPE_CHECKING

from dlnb.core import public

if TYPE_CHECKING:
    from dlnb.kernels.census import distribution

__all__ = ["distribution"]
__getattr__, __dir__ = public.lazily(__name__, dict.fromkeys(__all__, "census"))
