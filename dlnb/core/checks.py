"""Checks of arguments that several features take."""

import math
import numbers
import operator
from typing import Any

from dlnb.core.errors import BadType, BadValue


def whole(name: str, value: Any, least: int = 1) -> int:
    """The argument `name` as a plain int. NumPy's integers, integer tensors and floats such as 1e4 are accepted."""
    try:
        number: Any = operator.index(value)
    except TypeError:
        number = value
    if isinstance(value, bool) or not (type(number) is int or isinstance(value, numbers.Real)):
        raise BadType(f"`{name}` must be a whole number; got {value!r:.60}.")
    if not least <= number < math.inf or number != int(number):
        raise BadValue(f"`{name}` must be a whole number, {least} or more; got {value!r}.")
    return int(number)


def whole_or_none(name: str, value: Any, least: int = 1) -> int | None:
    return None if value is None else whole(name, value, least)
