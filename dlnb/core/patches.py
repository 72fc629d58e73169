"""Replaces attributes of other libraries for a while, and puts the originals back."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import wrapt

_ABSENT = object()


class Patches(ExitStack):
    """Closing it undoes its patches, the latest first."""

    def put(self, owner: Any, name: str, new: Any) -> None:
        """Sets an attribute of a class, a module or an object.

        If other code replaces the attribute again, its value stays after closing, and may go on calling `new`.
        """
        old = vars(owner).get(name, _ABSENT)
        _write(owner, name, new)
        self.callback(lambda: _write(owner, name, old) if vars(owner).get(name) is new else None)

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Like `put`, and gives `wrapper` the name, signature and docstring of the function that it replaces."""
        self.put(owner, name, functools.wraps(getattr(owner, name))(wrapper))

    def when_imported(self, module: str, then: Callable[[], None]) -> None:
        """Calls `then` now if `module` is imported, or else right after its import, unless this is closed by then."""
        waiting = [then]
        self.callback(waiting.clear)  # wrapt can't unregister a hook.
        wrapt.register_post_import_hook(lambda _: waiting.pop()() if waiting else None, module)


def _write(owner: Any, name: str, value: Any) -> None:
    """Bypasses an object's own `__setattr__`, with which Keras would track the value as part of the model."""
    if isinstance(owner, type):
        delattr(owner, name) if value is _ABSENT else setattr(owner, name, value)
    else:
        vars(owner).pop(name) if value is _ABSENT else vars(owner).update({name: value})
