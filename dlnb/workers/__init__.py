"""Workers: local processes, SSH hosts or EC2 instances, behind one `Cluster`."""

from typing import TYPE_CHECKING

from dlnb.core import public

if TYPE_CHECKING:
    from dlnb.workers.api import attach, clusters, ec2, local, ssh

__all__ = ["attach", "clusters", "ec2", "local", "ssh"]
__getattr__, __dir__ = public.lazy_names(__name__, dict.fromkeys(__all__, "api"))
