"""Starts, watches and signals a process that runs the user's code as one rank."""

import contextlib
import os
import select
import signal
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil

from dlnb.machine.cores import usable_cores
from dlnb.workers.agent.execution import processes
from dlnb.workers.agent.execution.output import Output
from dlnb.workers.agent.storage.worker_folder import WorkerFolder
from dlnb.workers.protocol.hide_secrets import SecretMask


def interfaces(address: str) -> dict[str, str]:
    """The variables that choose the network interface. gloo's default is loopback on Debian and Ubuntu."""
    address = "127.0.0.1" if address.startswith("127.") else address
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == address for each in addresses):
            return dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), name)
    return {}


def environment(home: WorkerFolder, rank: dict[str, str], python: str, modules: Sequence[str] = ()) -> dict[str, str]:
    settings = home.settings
    sharing = settings["sharing"] * int(rank.get("LOCAL_WORLD_SIZE", 1))
    defaults = {"OMP_NUM_THREADS": str(max(1, usable_cores() // sharing))} if sharing > 1 else {}
    defaults |= interfaces(settings["address"])
    env: dict[str, str] = defaults | dict(os.environ) | {"MPLBACKEND": "agg"} | settings["devices"] | home.env() | rank
    paths = filter(None, [*modules, *home.env().get("PYTHONPATH", "").split(os.pathsep)])
    return env | {
        "PATH": f"{Path(python).parent}{os.pathsep}{env.get('PATH', os.defpath)}",
        "PYTHONPATH": processes.python_path(*paths),
        "PYTHONUNBUFFERED": "1",
        "PYTHONIOENCODING": "utf-8:backslashreplace",
    }


class Rank:
    def __init__(
        self, command: Sequence[str], env: dict[str, str], folder: Path, mask: SecretMask, keep: Sequence[int] = ()
    ) -> None:
        pipes: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        self.process = subprocess.Popen(command, env=env, cwd=folder, start_new_session=True, pass_fds=keep, **pipes)
        self.outputs = [Output(getattr(self.process, name), name, mask) for name in ("stdout", "stderr")]
        self.assign(env)

    def assign(self, env: dict[str, str]) -> None:
        self.number = int(env.get("RANK", 0))
        for output in self.outputs:
            output.prefix = f"[{self.number}] " if env.get("WORLD_SIZE", "1") != "1" else ""

    def signal(self, number: int, group: bool = False) -> None:
        if self.process.poll() is None:
            with contextlib.suppress(OSError):
                (os.killpg if group else os.kill)(self.process.pid, number)

    def running(self, group: bool = False) -> bool:
        """With `group`, any process in the group counts: a shell exits at once, while its child is saving."""
        if self.process.poll() is None:
            return True
        return group and any(_group_of(process) == self.process.pid for process in psutil.process_iter())

    def ending(self) -> str:
        """Waits for the process, and describes how it ended."""
        code = self.process.wait()
        if code >= 0:
            return f"exited with status {code}"
        cause = ", as happens when memory runs out" if code == -signal.SIGKILL else ""
        return f"was killed by signal {-code} ({signal.strsignal(-code)}){cause}"

    def close(self) -> None:
        self.signal(signal.SIGKILL, group=True)
        self.process.wait()
        for output in self.outputs:
            output.pipe.close()


def _group_of(process: psutil.Process) -> int | None:
    try:
        return None if process.status() == psutil.STATUS_ZOMBIE else os.getpgid(process.pid)
    except (psutil.Error, OSError):
        return None


def wait(ranks: Sequence[Rank], others: Sequence[Any] = (), seconds: float = 0.1) -> list[Any]:
    """Waits until a rank has printed or one of `others` is readable. Returns the readable `others`."""
    pipes = [output.pipe for rank in ranks for output in rank.outputs if output.open]
    return [each for each in select.select([*pipes, *others], [], [], seconds)[0] if each in others]


def printed(ranks: Sequence[Rank], last: bool = False) -> Iterator[tuple[str, str]]:
    for rank in ranks:
        for output in rank.outputs:
            if text := output.read(last):
                yield output.name, text
