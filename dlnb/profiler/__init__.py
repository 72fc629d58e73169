"""Profiles a cell, a block or a script: `dlnb.profile` and `%dperf`."""

from typing import TYPE_CHECKING

from dlnb.core import public

if TYPE_CHECKING:
    from dlnb.profiler.api import compare, load

__all__ = ["compare", "load"]
__getattr__, __dir__ = public.lazy_names(__name__, dict.fromkeys(__all__, "api"))
