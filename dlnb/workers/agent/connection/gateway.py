"""Answers the requests of one connection, over stdin and stdout. A request names the method to call."""

import contextlib
import json
import math
import os
import random
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from dlnb.core import files
from dlnb.core.errors import Error, Missing
from dlnb.workers.agent import daemon
from dlnb.workers.agent.connection.file_requests import FileRequests
from dlnb.workers.agent.connection.job_requests import JobRequests
from dlnb.workers.agent.connection.warm_processes import WarmProcesses
from dlnb.workers.agent.execution import processes
from dlnb.workers.agent.jobs import job_sync
from dlnb.workers.agent.storage.results import Results
from dlnb.workers.agent.storage.worker_folder import WorkerFolder, write
from dlnb.workers.protocol import file_stream
from dlnb.workers.protocol.job_status import FILES
from dlnb.workers.protocol.wire import every_second, over_standard_streams

# The machine doesn't count as idle during these requests.
_WORK = ("configure", "wake", "put", "get", "get_save", "list_unfetched", "get_unfetched", "call", "stage", "fetch")
# Seconds to look for results, where the answer must be quick.
_REVIEW_AFTER_CALL, _REVIEW_AT_STATUS = 0.005, 0.05


class Gateway:
    def __init__(self, folder: Path) -> None:
        self._home = WorkerFolder(folder)
        self._wire, source = over_standard_streams()
        self._calls, self._results = WarmProcesses(self._home, self._wire, source), Results(self._home)
        self._queue = JobRequests(self._home, self._wire, self._results)
        self._files = FileRequests(self._home, self._wire, self._results, self._queue)
        self._doing = ""
        self._listener: socket.socket | None = None

    def serve(self) -> None:
        every_second(self._beat)
        try:
            self._keep_up()
            while True:
                request, _ = self._wire.receive()
                self._doing = request.pop("do")
                if self._doing != "stop":  # A "stop" here arrived just after its call had ended.
                    self._answer(request)
                self._doing = ""
        except (EOFError, BrokenPipeError, ConnectionResetError):
            pass
        except (Error, OSError) as error:
            # The request may be half read, so the connection can't be used again.
            kind = type(error).__name__ if isinstance(error, Error) else "Failed"
            self._wire.send({"error": kind, "text": str(error)})
        finally:
            self._calls.close()

    def _answer(self, request: dict[str, Any]) -> None:
        if not self._home.folder.exists():
            raise Missing("The worker's folder is gone, so the cluster was terminated. Launch it again.")
        server = next(each for each in (self, self._queue, self._files) if hasattr(each, self._doing))
        answer = getattr(server, self._doing)(**request)
        if self._doing in _WORK:
            self._home.limits.mark_busy()
        self._wire.send({"done": answer})

    def _beat(self) -> None:
        if self._doing:
            self._wire.send({"beat": self._home.last_heartbeat()})
        self._keep_up()

    def _keep_up(self) -> None:
        if self._home.settings_file.exists() and self._doing != "dissolve":
            if self._doing in _WORK:
                self._home.limits.mark_busy()
            daemon.ensure_running(self._home)

    def configure(self, settings: dict[str, Any], env: dict[str, str] | None, limits: dict[str, float]) -> Any:
        """Stores the settings, starts the agent, and describes the hardware. `env=None` keeps the old `env`."""
        from dlnb.workers.agent.execution.resource_use import Meter

        home = self._home
        before = home.settings if home.settings_file.exists() else {"env": None}
        home.files.mkdir(exist_ok=True)
        ssh = os.environ.get("SSH_CONNECTION", "").split()  # The client's address and port, and then this machine's.
        address = ssh[2] if len(ssh) > 2 and not settings["local"] else "127.0.0.1"
        path = before["env"] if env is None else self._keep_env(env, before["env"], settings["local"])
        after = before | settings | {"env": path, "address": address, "recording_code": settings["code"]}
        if before.get("code") != before.get("recording_code"):  # dlnb 0.1.0 did not record its folder in its jobs.
            after["unrecorded_code"] = before["code"]
        write(home.settings_file, after)
        self.set_limits(limits)
        daemon.ensure_running(home)
        hardware = Meter(home.folder, dict(os.environ) | settings["devices"] | (env or {})).hardware()
        return hardware | {"address": address, "problem": _cuda_problem(settings) if hardware["gpus"] else ""}

    def _keep_env(self, env: dict[str, str], before: str | None, local: bool) -> str | None:
        path = Path(before) if before and Path(before).exists() else self._home.folder / "env.json"
        if not env:
            path.unlink(missing_ok=True)
            return None
        if local and not path.exists():  # A local worker's folder is in the state folder, which people back up.
            descriptor, name = tempfile.mkstemp(prefix="dlnb-env-")
            os.close(descriptor)
            path = Path(name)
        files.write_private(path, json.dumps(env).encode())
        return str(path)

    def set_limits(self, limits: dict[str, float]) -> None:
        for name, seconds in limits.items():
            self._home.limits.set(name, seconds)
        if limits.keys() & {"deadline", "idle"}:
            self._home.limits.mark_busy()

    def is_set_to_stop(self) -> bool:
        return bool(self._home.limits.get("stops"))

    def ping(self) -> None:
        """Does nothing. The answer shows that the connection works."""

    def wake(self) -> None:
        """Does nothing. The request makes the machine count as busy."""

    def status(self) -> dict[str, Any]:
        jobs = self._queue.list_jobs()  # Before the review, so that the holds cover every job listed as ended.
        self._results.review(math.inf if self._results.needs_review() else _REVIEW_AT_STATUS)
        limits, warned = self._home.limits, self._home.shutdown_notice()
        about = {"idle_for": limits.age("busy"), "guard_age": limits.age("alive"), "holds": limits.holds()}
        return about | {"use": self._home.last_heartbeat(), "warned": warned and warned.reason, "jobs": jobs}

    def ports(self, count: int) -> list[int]:
        """Finds free ports below the system's ephemeral range, so that they stay free while a job is queued."""
        found: list[int] = []
        for port in random.sample(range(20_000, 32_000), 1000):
            with contextlib.suppress(OSError), socket.socket() as trial:
                trial.bind((self._home.settings["address"] if ":" not in self._home.settings["address"] else "", port))
                found.append(port)
            if len(found) == count:
                break
        return found

    def listen(self, port: int | None) -> None:
        """Opens a port, or closes it with None, so that the other workers can test that they `reach` this one."""
        if self._listener:
            self._listener.close()
        self._listener = job_sync.listen(self._home.settings["address"], port) if port else None

    def reach(self, address: str, port: int) -> bool:
        try:
            socket.create_connection((address, port), 5).close()
        except OSError:
            return False
        return True

    def begin_work(self, origin: str) -> None:
        """Before a call, or before ranks start. `origin` is the notebook's folder."""
        self._home.require_working()
        self._home.files.mkdir(exist_ok=True)
        self._results.set_origin(origin)

    def call(self, envs: list[dict[str, str]], origin: str) -> dict[str, Any]:
        self.begin_work(origin)
        with tempfile.TemporaryDirectory(prefix="call-", dir=self._home.folder, ignore_cleanup_errors=True) as name:
            payload, results = Path(name, "parcel"), Path(name, "results")
            file_stream.receive(self._wire, payload)
            results.mkdir()
            with self._results.working():
                outcome = self._calls.run(envs, payload, results)
            self._wire.send({"results": True})
            file_stream.send(self._wire, file_stream.list_entries(results, skip=lambda path: path.suffix != ".pkl"))
        self._results.review(_REVIEW_AFTER_CALL, jobs=False)
        return outcome | {"has_files": FILES in self._home.limits.holds()}

    def dissolve(self) -> None:
        """Ends all that this worker runs, and removes its folder."""
        home = self._home
        with contextlib.suppress(Error, OSError):
            if env := home.settings["env"]:
                Path(env).unlink()
        home.settings_file.unlink(missing_ok=True)  # Keeps other connections from restarting the agent.
        for _ in range(20):
            processes.end(home.mark())
            shutil.rmtree(home.folder, ignore_errors=True)
            if not home.folder.exists():
                return
            time.sleep(0.1)


def _cuda_problem(settings: dict[str, Any]) -> str:
    """Why torch can't use the GPU, or "". With an old driver, torch silently falls back to the CPU."""
    code = "import torch; torch.cuda.init()"
    tried = subprocess.run([sys.executable, "-c", code], env=os.environ | settings["devices"], capture_output=True)
    return tried.stderr.decode(errors="replace").strip().rpartition("\n")[2] if tried.returncode else ""


if __name__ == "__main__":
    Gateway(Path(sys.argv[1])).serve()
