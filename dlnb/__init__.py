"""Deep learning from a notebook. Load the magics with ``%load_ext dlnb``."""

from typing import TYPE_CHECKING, Any

from dlnb.core import public
from dlnb.core.errors import Error

if TYPE_CHECKING:
    from dlnb.kernels.api import bincount, confusion_matrix
    from dlnb.pipeline.api import compare, fit, last_run, load, pipelined, plan
    from dlnb.pipeline.gpipe import GPipe
    from dlnb.pipeline.offload.on_disk import on_disk
    from dlnb.profiler.api import profile

__version__ = "0.2.0.dev0"
__all__ = [
    "Error",
    "GPipe",
    "bincount",
    "compare",
    "confusion_matrix",
    "fit",
    "last_run",
    "load",
    "on_disk",
    "pipelined",
    "plan",
    "profile",
]

_LOCATIONS = {
    "GPipe": "pipeline.gpipe",
    "bincount": "kernels.api",
    "compare": "pipeline.api",
    "confusion_matrix": "kernels.api",
    "fit": "pipeline.api",
    "last_run": "pipeline.api",
    "load": "pipeline.api",
    "on_disk": "pipeline.offload.on_disk",
    "pipelined": "pipeline.api",
    "plan": "pipeline.api",
    "profile": "profiler.api",
}
__getattr__, __dir__ = public.lazy_names(__name__, _LOCATIONS, ("pipeline", "profiler", "tpu", "workers"))


def load_ipython_extension(shell: Any) -> None:
    """Register the magics. IPython calls this for ``%load_ext dlnb``."""
    from dlnb.app.extension import register

    register(shell)
