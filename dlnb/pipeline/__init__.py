"""`%gpipe`: training as a pipeline. For torchgpipe's users, this package stands where that one stood."""

from typing import TYPE_CHECKING

from dlnb.core import public

if TYPE_CHECKING:
    from dlnb.pipeline.gpipe import GPipe, is_checkpointing, is_recomputing

__all__ = ["GPipe", "is_checkpointing", "is_recomputing"]
__getattr__, __dir__ = public.lazy_names(__name__, dict.fromkeys(__all__, "gpipe"), ("balance", "skip"))
