"""Turns a worker's description of an exception into an exception to raise in the notebook."""

import builtins
from functools import cache
from typing import Any

from dlnb.core.errors import Failed


def raised(failure: dict[str, Any], what: str = "Rank") -> Failed:
    """The error also inherits the built-in class that was raised remotely, so `except ValueError` works."""
    if "traceback" not in failure:
        return Failed(f"{what} {failure['rank']} {failure['ending']}.")
    error = _like(tuple(failure["kinds"]))(f"{what} {failure['rank']} failed.\n{failure['traceback'].rstrip()}")
    vars(error)["missing"] = failure["name"] if "NameError" in failure["kinds"] else None
    if failure["name"] and failure["kinds"][0] == "ModuleNotFoundError":
        error.add_note(f"The workers don't have {failure['name']}. Add its package to `requirements`.")
    return error


@cache
def _like(kinds: tuple[str, ...]) -> type[Failed]:
    # Skip the classes that need other arguments, or that would end a loop or the kernel.
    special = ("Unicode", "Stop", "Syntax", "Indentation", "Tab", "ExceptionGroup")
    for kind in (getattr(builtins, name, None) for name in kinds if not name.startswith(special)):
        if isinstance(kind, type) and issubclass(kind, Exception) and not issubclass(Failed, kind):
            bases = (Failed, kind)
            return type("Failed", bases, {"__module__": Failed.__module__, "__str__": lambda error: error.args[0]})
    return Failed
