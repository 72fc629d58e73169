"""Modules of the user's own, in files beside the notebook."""

import contextlib
import importlib
import sys

import pytest


@contextlib.contextmanager
def written(folder, **sources):
    """Imports them from `folder`, which is the working folder meanwhile."""
    folder.mkdir(exist_ok=True)
    for name, text in sources.items():
        (folder / f"{name}.py").write_text(text)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.syspath_prepend(folder)
        try:
            yield list(map(importlib.import_module, sources))
        finally:
            for name in sources:
                sys.modules.pop(name, None)
