"""How many cores this process may use."""

import math
import os
from functools import cache
from pathlib import Path

from dlnb.machine import cgroups

_NAMES = {1: ("cpu.cfs_quota_us", "cpu.cfs_period_us"), 2: ("cpu.max",)}


def usable_cores(root: Path = Path("/")) -> int:
    """The cores that this process may run on, or fewer if a container's CPU quota allows fewer."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([allowed, *_quotas(root)])


@cache
def _quotas(root: Path) -> list[int]:
    found = []
    for folder, version in cgroups.folders("cpu", root):
        try:
            quota, period = (int(word) for name in _NAMES[version] for word in (folder / name).read_text().split())
        except (OSError, ValueError):  # Not mounted here, or the quota is "max".
            continue
        if quota > 0:
            found.append(math.ceil(quota / period))
    return found
