"""Checks a Keras model with the TPU compiler, and converts it to train on a TPU."""

from typing import TYPE_CHECKING

from dlnb.core import public

if TYPE_CHECKING:
    from dlnb.tpu.api import check, convert

__all__ = ["check", "convert"]
__getattr__, __dir__ = public.lazy_names(__name__, dict.fromkeys(__all__, "api"))
