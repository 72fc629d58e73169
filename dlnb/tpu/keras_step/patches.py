"""Attributes that are replaced while a step is traced."""

from contextlib import ExitStack
from typing import Any

_ABSENT = object()


class Patches(ExitStack):
    def put(self, owner: Any, name: str, new: Any) -> None:
        """On a class, or on an object without Keras's tracking."""
        old = vars(owner).get(name, _ABSENT)
        if isinstance(owner, type):
            setattr(owner, name, new)
            self.callback(delattr, owner, name) if old is _ABSENT else self.callback(setattr, owner, name, old)
        else:
            own = vars(owner)
            own[name] = new
            self.callback(own.pop, name, None) if old is _ABSENT else self.callback(own.update, {name: old})
