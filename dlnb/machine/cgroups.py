"""The control groups that limit this process, as in a container."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def folders(controller: str, root: Path) -> Iterator[tuple[Path, int]]:
    """The folders of this process's cgroup and its ancestors, each with its cgroup version. Some may not exist."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        own = PurePosixPath(path.lstrip("/"))
        for group in [own, *own.parents]:
            yield root / "sys/fs/cgroup" / (controller if controllers else "") / group, 1 if controllers else 2
