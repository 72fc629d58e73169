"""Looks up the private names of other libraries, which any release may rename or remove."""

import pkgutil
import sys
from collections.abc import Callable
from functools import cached_property
from typing import Any

from dlnb.core.errors import NotInstalled, one_line


class PrivateNames:
    """The private names of `library` that dlnb needs for one `purpose`, such as "trace a model".

    Each keyword is a dotted path, and becomes an attribute that is imported on first use. Attributes of instances have
    no such path, so `probe` tries them on a small example, and returns whether they still mean the same.
    """

    def __init__(self, library: str, purpose: str, probe: Callable[[], object] = lambda: True, /, **paths: str) -> None:
        self.library, self.purpose, self.probe, self.paths = library, purpose, probe, paths

    @cached_property
    def problem(self) -> str:
        """Why dlnb can't serve the purpose, as a clause for a message. Empty if every name is there."""
        try:
            for path in self.paths.values():
                pkgutil.resolve_name(path)
            if self.probe():
                return ""
            cause = "they no longer give the expected result"
        except Exception as error:
            cause = one_line(error)
        library = f"{self.library} {getattr(sys.modules.get(self.library), '__version__', '')}".strip()
        return f"dlnb can't {self.purpose} with {library}, whose private names have changed ({cause})"

    def require(self) -> None:
        if self.problem:
            raise NotInstalled(f"{self.problem}. Install a newer dlnb, or an older {self.library}.")

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("paths", ()):
            raise AttributeError(name)
        self.require()
        return vars(self).setdefault(name, pkgutil.resolve_name(self.paths[name]))
