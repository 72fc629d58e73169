"""Deep learning from a notebook. Load the magics with ``%load_ext dlnb``."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dlnb.core.errors import Error

if TYPE_CHECKING:
    from dlnb.kernels.api import bincount, confusion_matrix
    from dlnb.pipeline.api import fit, load, plan
    from dlnb.pipeline.gpipe import GPipe
    from dlnb.pipeline.run import last_run
    from dlnb.profiler.api import profile

__version__ = "0.1.0"
__all__ = ["Error", "GPipe", "bincount", "confusion_matrix", "fit", "last_run", "load", "plan", "profile"]

# Loaded on first use, because torch takes seconds to import.
_HOMES = {
    "GPipe": "dlnb.pipeline.gpipe",
    "bincount": "dlnb.kernels.api",
    "confusion_matrix": "dlnb.kernels.api",
    "fit": "dlnb.pipeline.api",
    "last_run": "dlnb.pipeline.run",
    "load": "dlnb.pipeline.api",
    "plan": "dlnb.pipeline.api",
    "profile": "dlnb.profiler.api",
}


def __getattr__(name: str) -> Any:
    if name in ("kernels", "pipeline", "profiler", "tpu", "workers"):
        return import_module(f"dlnb.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'dlnb' has no attribute {name!r}")
    globals()[name] = getattr(import_module(_HOMES[name]), name)  # This lookup takes as long as a small count.
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def load_ipython_extension(shell: Any) -> None:
    """Register the magics. IPython calls this for ``%load_ext dlnb``."""
    from dlnb.app.extension import register

    register(shell)
