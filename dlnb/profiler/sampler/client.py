"""Starts the sampler's process, and exchanges records with it from the kernel."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import psutil

from dlnb.core.home import PACKAGE
from dlnb.machine.processes import SAMPLER
from dlnb.profiler.store import recordings_folder, records
from dlnb.profiler.store.records import Facts, Record

ROOT = Path("/")  # Where /proc and /sys are, which hold the container's limits.
_PREFIXES = (str(Path(sys.base_prefix, "lib")), str(Path(sys.prefix, "lib")))
# The child forks and exits, so the sampler is an orphan. Otherwise a user's os.wait() would wait for it.
_START = """
import os, sys
if hasattr(os, "fork") and (pid := os.fork()):
    os.write(1, b"%d\\n" % pid)
    os._exit(0)
import importlib, json
setup = json.loads(sys.argv[2])
sys.path[:] = setup["imports"]
importlib.import_module(sys.argv[1]).main(setup)
"""


class SamplerClient:
    def __init__(self, start_time: float, interval: float, facts: dict[str, Any]) -> None:
        # The user's own files must not shadow a module, as a random.py beside their script would.
        libraries = [path for path in sys.path if isinstance(path, str) and path.startswith(_PREFIXES)]
        imports = [*libraries, *(path for path in sys.path if isinstance(path, str)), str(PACKAGE.parent)]
        self._process: subprocess.Popen[bytes] | None = None
        self._sampler: psutil.Process | None = None
        self._fault = ""
        self.path: Path | None = None  # Of the recording's file.
        try:
            setup = {"origin": start_time, "interval": interval, "facts": facts, "imports": imports}
            self.path = recordings_folder.new_path()
            setup |= {"path": str(self.path), "root": str(ROOT)}
            self._process = subprocess.Popen(
                [sys.executable, "-S", "-P", "-c", _START, SAMPLER, json.dumps(setup)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # So that interrupting the notebook doesn't end the sampler.
            )
        except (OSError, RuntimeError) as error:
            self._fault = f"could not start ({error})"

    def wait_until_detached(self) -> None:
        """Waits until the sampler is no longer this process's child. Only then may the user's code run."""
        process = self._process
        if process and process.stdout and not self._sampler and not self._fault:
            try:
                pid = process.pid
                if hasattr(os, "fork"):
                    process.wait()
                    pid = int(process.stdout.readline())
                self._sampler = psutil.Process(pid)
            except (ValueError, psutil.Error):
                self._fault = "has ended"

    def exchange(self, sent: list[Record], fresh: bool) -> list[Record]:
        """Sends the kernel's records, and returns the sampler's. With `fresh`, the sampler takes a sample first."""
        process = self._process
        if process and process.stdin and process.stdout and not self._fault:
            try:
                message = {"records": list(map(records.encode, sent)), "fresh": fresh}
                process.stdin.write(json.dumps(message).encode() + b"\n")
                process.stdin.flush()
                return list(map(records.decode, json.loads(process.stdout.readline())))
            except (OSError, ValueError):
                self._fault = "has ended"
        return [Facts({"no_sampler": self._fault})]

    def kill(self) -> None:
        if self._sampler:
            with contextlib.suppress(psutil.Error):  # psutil notices if another process has got its id.
                self._sampler.kill()

    def close(self) -> None:
        self.wait_until_detached()
        self.kill()  # The sampler has written everything by now.
        with contextlib.suppress(psutil.Error):
            if self._sampler and self._sampler.ppid() == os.getpid():  # A container's first process gets all orphans.
                self._sampler.wait(2)
        if self._process:
            self._process.poll()
            for pipe in filter(None, (self._process.stdin, self._process.stdout)):
                with contextlib.suppress(OSError):
                    pipe.close()
