"""Workers: local processes, SSH hosts or EC2 instances, behind one `Cluster`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dlnb.workers.api import attach, clusters, ec2, local, ssh

__all__ = ["attach", "clusters", "ec2", "local", "ssh"]


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that the agent's processes start quickly.
    if name not in __all__:
        raise AttributeError(f"module 'dlnb.workers' has no attribute {name!r}")
    return getattr(import_module("dlnb.workers.api"), name)


def __dir__() -> list[str]:
    return __all__
