"""Undoes a launch when its process ends first. A restart leaves a kernel too little time to do that itself."""

import contextlib
import subprocess
import sys
from collections.abc import Iterator

from dlnb.core.errors import Error
from dlnb.workers.cluster import cluster_of
from dlnb.workers.launch import any_cluster
from dlnb.workers.protocol.events import ignore
from dlnb.workers.state import cluster_record


@contextlib.contextmanager
def if_this_process_ends(name: str) -> Iterator[None]:
    """A shell waits for a line from this process. If the pipe closes without one, the shell runs `undo`."""
    command = ["sh", "-c", 'read -r line || exec "$@"', "sh", sys.executable, "-Pm", __name__, name]
    quiet = subprocess.DEVNULL
    # In a session of its own, since a restart kills the kernel's whole group.
    shell = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True)
    line = b""  # Any other exception may come from the interpreter's shutdown.
    try:
        yield
        line = b"\n"
    except (Error, KeyboardInterrupt):  # The launch has undone itself, or has said that it could not.
        line = b"\n"
        raise
    finally:
        shell.communicate(line)


def undo(name: str) -> None:
    """A cluster that is ready is left alone: it was up before, or a new kernel has completed it."""
    with any_cluster.name_lock(name, ignore):
        if (record := cluster_record.named(name)) and not record.ready:
            cluster_of(record)._terminate(ignore, fetch=False)


if __name__ == "__main__":
    undo(sys.argv[1])
