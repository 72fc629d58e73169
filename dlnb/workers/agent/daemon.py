"""A worker's agent: starts queued jobs in order, writes heartbeats, and watches for results and spot notices.

It opens no port. It exits when there is no job and no connection. A connection or a running job restarts it.
"""

import contextlib
import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil

from dlnb.core import files
from dlnb.core.errors import Busy, Error, Missing
from dlnb.workers.agent.execution import processes
from dlnb.workers.agent.storage.results import Results
from dlnb.workers.agent.storage.worker_folder import JobFolder, WorkerFolder, locked
from dlnb.workers.protocol.job_status import ENDED

_LINGER = 60.0  # Seconds without a job or a connection, after which the agent exits.
_FROZEN = 60.0  # Seconds without a heartbeat, after which the agent is replaced.
_children: list[subprocess.Popen[bytes]] = []


def ensure_running(home: WorkerFolder) -> None:
    """Starts an agent unless one is running. An agent that is frozen or runs an outdated dlnb is replaced."""
    (home.folder / "wanted").touch()
    _children[:] = [child for child in _children if child.poll() is None]
    # The lock is taken right after the kill. Otherwise an older job's supervisor could restart the older agent.
    for pause in [0] + [0.01] * 100 if _kill_if_unfit(home) else [0]:
        time.sleep(pause)
        with locked(home.folder / "agent.lock", wait=False) as lock:
            if lock:
                home.heartbeat.touch()  # So that it doesn't count as frozen while it starts.
                command, log = processes.module("daemon", home.folder, lock), home.folder / "agent.log"
                _children.append(processes.detach(command, home.mark("agent"), log, [lock]))
                return


def _kill_if_unfit(home: WorkerFolder) -> bool:
    with contextlib.suppress(OSError, ValueError, psutil.Error):
        agent = psutil.Process(json.loads(home.heartbeat.read_bytes())["pid"])
        env, is_frozen = agent.environ(), time.time() - home.heartbeat.stat().st_mtime > _FROZEN
        is_outdated = env.get("PYTHONPATH", "").split(os.pathsep)[0] != processes.CODE == home.settings["code"]
        if env.get(processes.MARK) == home.mark("agent") and (is_frozen or is_outdated):
            agent.kill()
            return True
    return False


class _Agent:
    def __init__(self, home: WorkerFolder) -> None:
        from dlnb.workers.agent.execution.resource_use import Meter

        self._home, self._ended = home, set[int]()
        self._meter = Meter(home.folder, dict(os.environ) | home.settings["devices"])

    def serve(self, linger: float) -> None:
        threading.Thread(target=self._review, daemon=True).start()
        next_beat = next_question = 0.0
        while self._home.folder.exists():
            with contextlib.suppress(OSError):  # A full disk may have room again in a moment.
                if time.monotonic() > next_beat:
                    next_beat = time.monotonic() + 1
                    beat = {"pid": os.getpid(), "time": time.time(), **self._meter.read()}
                    files.replace(self._home.heartbeat, json.dumps(beat).encode(), durable=False)
                if time.monotonic() > next_question and (address := self._home.settings["metadata"]):
                    next_question = time.monotonic() + 2
                    if _has_spot_notice(address):
                        self._home.spot_notice.touch()
                if not self._advance() and time.time() - (self._home.folder / "wanted").stat().st_mtime > linger:
                    return
            time.sleep(0.1)

    def _review(self) -> None:
        """Keeps looking for results, which a process left by a call may write at any time. Uses 2% of a core."""
        results = Results(self._home)
        while True:
            began = time.monotonic()
            with contextlib.suppress(OSError, Error):
                results.review()
            time.sleep(max(2, 50 * (time.monotonic() - began)))

    def _advance(self) -> bool:
        """Starts the next job unless one is running. Returns whether any job is queued or running."""
        _children[:] = [child for child in _children if child.poll() is None]
        for job in self._home.jobs():
            if job.number in self._ended:
                continue
            with locked(job.lock, wait=False) as lock:
                if lock and job.state()["status"] in ENDED:
                    self._ended.add(job.number)
                    continue
                if lock:
                    self._start(job, lock)
            return True
        return False

    def _start(self, job: JobFolder, lock: int) -> None:
        state = job.state()
        start = state["starts"] + 1
        if start == 1 and self._home.limits.is_fetch_only():
            job.end("stopped", "Its worker stopped before the job began.")
            return
        if start > 2:
            processes.end(job.mark)
            job.end("failed", "Its supervisor died twice. See agent.log in the worker's folder.", holds=True)
            return
        job.update(status="running", starts=start, started=state.get("started", time.time()))
        command = processes.module("jobs.supervisor", self._home.folder, job.number, start)
        _children.append(processes.detach(command, job.mark, self._home.folder / "agent.log", [lock]))


def _has_spot_notice(address: str) -> bool:
    from http.client import HTTPException
    from urllib.request import ProxyHandler, Request, build_opener

    ask = build_opener(ProxyHandler({})).open
    try:
        lifetime = {"X-aws-ec2-metadata-token-ttl-seconds": "60"}
        with ask(Request(f"{address}/latest/api/token", headers=lifetime, method="PUT"), timeout=1) as reply:
            token = {"X-aws-ec2-metadata-token": reply.read().decode()}
        ask(Request(f"{address}/latest/meta-data/spot/instance-action", headers=token), timeout=1).close()
    except (OSError, HTTPException):  # The metadata service answers 404 until there is a notice.
        return False
    return True


def serve_in_front(folder: Path) -> None:
    """Runs the agent in the foreground until it is killed, for `dlnb worker`."""
    if not (folder / "worker.json").exists():
        raise Missing(f"{folder} is not a worker's folder. Those are in workers/ in dlnb's state folder.")
    home = WorkerFolder(folder.resolve())
    (home.folder / "wanted").touch()
    with locked(home.folder / "agent.lock", wait=False) as lock:
        if not lock:
            raise Busy(f"An agent is already running in {folder}.")
        _Agent(home).serve(float("inf"))


if __name__ == "__main__":
    _Agent(WorkerFolder(Path(sys.argv[1]))).serve(_LINGER)  # This process inherited agent.lock.
