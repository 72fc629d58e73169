"""Checks of arguments that several features take."""

import inspect
import math
import numbers
import operator
from contextlib import suppress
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


def positive(name: str, value: Any, or_zero: bool = False) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise BadType(f"`{name}` must be a number; got {value!r:.60}.")
    if not (0 < float(value) < math.inf or (or_zero and value == 0)):
        raise BadValue(f"`{name}` must be a finite number above zero; got {value!r}.")
    return float(value)


def function(name: str, value: Any, signature: str) -> Any:
    if value is not None and not callable(value):
        raise BadType(f"`{name}` must be a function({signature}); got a {type(value).__name__}.")
    if value is None:
        return None
    try:
        with suppress(ValueError):  # It has no signature.
            inspect.signature(value).bind(None)
    except TypeError as error:
        raise BadType(f"`{name}` is called as function({signature}), and yours doesn't take that: {error}.") from None
    return value


def switch(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise BadType(f"`{name}` is True or False; got {value!r:.60}.")
    return bool(value)
