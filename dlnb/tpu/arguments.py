"""Checks of plain arguments, made before Keras is imported."""

from numbers import Integral
from typing import Any

from dlnb.core.errors import BadValue, one_of

_MIXED = {"bf16": True, "bfloat16": True, "mixed_bfloat16": True, "float32": False, "fp32": False}


def positive(**given: Any) -> None:
    for name, value in given.items():
        if value is not None and (isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1):
            raise BadValue(f"`{name}` must be a whole number, 1 or more; got {value!r:.60}.")


def is_mixed(precision: Any) -> bool:
    return precision is not None and _MIXED[one_of("precision", precision, _MIXED)]
