"""How much memory this process may still take, and whether an error says that it has run out."""

import contextlib
import sys
from pathlib import Path
from typing import Any

import psutil

from dlnb.machine import cgroups

# By cgroup version: the files with the limit and the usage, and the statistic for cache that Linux can reclaim.
_NAMES = {
    1: ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
    2: ("memory.max", "memory.current", "inactive_file"),
}
_KILLS = {1: "memory.oom_control", 2: "memory.events"}


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an allocation failed in a way that the process survives."""
    text = str(error) if isinstance(error, RuntimeError) else ""  # torch has no error type for the CPU's memory.
    on_gpu = getattr(sys.modules.get("torch"), "OutOfMemoryError", MemoryError)
    return isinstance(error, MemoryError | on_gpu) or "DefaultCPUAllocator" in text or "bad_alloc" in text


def free_memory(root: Path = Path("/")) -> int:
    """Bytes of RAM left. psutil reports the host's, so a container's tightest limit counts too."""
    rooms = [int(psutil.virtual_memory().available)]
    for folder, version in cgroups.folders("memory", root):
        limit, used, cache = _NAMES[version]
        with contextlib.suppress(OSError, ValueError):  # Not mounted here, or the limit is "max".
            stat = dict(row.split() for row in (folder / "memory.stat").read_text().splitlines())
            room = int((folder / limit).read_text()) - int((folder / used).read_text())
            rooms.append(max(0, room + int(stat.get(cache, 0))))
    return min(rooms)


def room_for_process() -> int:
    """Like `free_memory`, and within this process's own limits, as `ulimit` sets them."""
    rooms, process = [free_memory()], psutil.Process()
    if psutil.LINUX:
        used = process.memory_info()
        limits = [(process.rlimit(psutil.RLIMIT_AS)[0], used.vms), (process.rlimit(psutil.RLIMIT_DATA)[0], used.data)]
        rooms += [max(0, limit - size) for limit, size in limits if limit != psutil.RLIM_INFINITY]
    return min(rooms)


def processes_killed_for_memory(root: Path = Path("/")) -> int:
    """How many processes Linux has killed for lack of memory: in this container if it says, or else on the machine."""
    paths = [folder / _KILLS[version] for folder, version in cgroups.folders("memory", root)]
    for path in (*paths, root / "proc/vmstat"):
        with contextlib.suppress(OSError, KeyError, ValueError):
            return int(dict(row.split() for row in path.read_text().splitlines())["oom_kill"])
    return 0


def free_on(device: Any) -> int:
    """Bytes that new tensors can take on one of torch's devices."""
    if device.type != "cuda":
        return free_memory()
    cuda = sys.modules["torch"].cuda
    return int(cuda.mem_get_info(device)[0] + cuda.memory_reserved(device) - cuda.memory_allocated(device))


def memory_limit(root: Path = Path("/")) -> int:
    """Bytes of RAM in all, or a container's tightest limit."""
    limits = [int(psutil.virtual_memory().total)]
    for folder, version in cgroups.folders("memory", root):
        with contextlib.suppress(OSError, ValueError):
            limits.append(int((folder / _NAMES[version][0]).read_text()))
    return min(limits)
