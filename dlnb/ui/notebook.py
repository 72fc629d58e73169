"""Whether this is a notebook's kernel, and which cell it runs."""

import contextlib
import sys
from pathlib import Path
from typing import Any


def shell() -> Any:
    ipython = sys.modules.get("IPython")
    return ipython and ipython.get_ipython()


def in_notebook() -> bool:
    return getattr(shell(), "kernel", None) is not None


def drops_late_updates() -> bool:
    """Whether the page misses what a thread changes in a widget once the cell has ended, as Colab's does."""
    return "google.colab" in sys.modules


def cell_number() -> int | None:
    return shell().execution_count if in_notebook() else None


def prompt_number() -> int:
    """The number of the running cell. IPython's own count is one ahead in some versions."""
    return len(shell().history_manager.input_hist_raw) - 1


def is_this_cell(number: int | None) -> bool:
    return number is not None and number == cell_number()


def connection_file() -> str:
    """The name of the kernel's connection file, by which the server identifies the kernel."""
    with contextlib.suppress(ImportError, RuntimeError):
        from ipykernel.connect import get_connection_file

        return Path(get_connection_file()).name
    return ""
