"""Runs calls in processes that stay alive between calls. They belong to one connection, and end with it."""

import json
import secrets
import shutil
import signal
import socket
import sys
import time
from pathlib import Path
from typing import Any

from dlnb.workers.agent import pictures
from dlnb.workers.agent.execution import processes, user_processes
from dlnb.workers.agent.execution.resource_use import CallMeter
from dlnb.workers.agent.storage.worker_folder import WorkerFolder
from dlnb.workers.protocol.hide_secrets import SecretMask
from dlnb.workers.protocol.wire import Wire

_GRACE = 3.0  # Seconds that an interrupted call may take to stop, before its process is killed.


class _Runner(user_processes.Rank):
    def __init__(self, home: WorkerFolder, rank: dict[str, str], mark: str) -> None:
        self.mark = f"{mark}{secrets.token_hex(4)}/"
        self.control, theirs = socket.socketpair()
        with theirs:
            env = user_processes.environment(home, rank, sys.executable) | {processes.MARK: self.mark}
            command = processes.module("runner", home.folder / "modules", theirs.fileno())
            before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])  # The runner unblocks it.
            try:
                super().__init__(command, env, home.files, SecretMask(home.env()), [theirs.fileno()])
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def close(self) -> None:
        processes.end(self.mark)
        super().close()
        self.control.close()


class WarmProcesses:
    def __init__(self, home: WorkerFolder, wire: Wire, source: int) -> None:
        self._home, self._wire, self._source = home, wire, source
        self._mark = home.mark(f"calls-{secrets.token_hex(4)}")
        self._runners: dict[int, _Runner] = {}
        self._count = 0
        self._pictures = home.folder / f"pictures-{secrets.token_hex(4)}"
        self._observed: dict[Path, int] = {}  # The bytes that were sent of each file that an observer writes.

    def run(self, envs: list[dict[str, str]], payload: Path, results: Path) -> dict[str, Any]:
        """Runs one call on every local rank. Returns the first `failure`, and the ranks that are `gone`."""
        self._count += 1
        self._pictures.mkdir(exist_ok=True)
        procs = [self._runner(local, env) for local, env in enumerate(envs)]
        for runner, env in zip(procs, envs, strict=True):
            runner.assign(env)
            for output in runner.outputs:  # The cluster's `env` may have changed since the last call.
                output.mask = SecretMask(self._home.env())
            env = {name: value for name, value in self._home.env().items() if not name.endswith("PATH")} | env
            env |= {processes.MARK: f"{runner.mark}{self._count}/", pictures.FOLDER: str(self._pictures)}
            call = {"env": env, "parcel": str(payload), "results": str(results)}
            runner.control.sendall(json.dumps(call).encode() + b"\n")
        self._observed = {}
        failure, stopped = self._watch(procs, results)
        self._relay_observed(results)
        for path in self._observed:
            path.unlink()
        self._relay(procs, last=True)
        for runner in procs if stopped else ():
            processes.end(f"{runner.mark}{self._count}/")
        return {"failure": failure, "gone": [runner.number for runner in procs if runner.process.poll() is not None]}

    def _runner(self, local: int, env: dict[str, str]) -> _Runner:
        if local in self._runners and self._runners[local].process.poll() is not None:
            self._runners.pop(local).close()
        if local not in self._runners:
            self._runners[local] = _Runner(self._home, env, self._mark)
        return self._runners[local]

    def _watch(self, procs: list[_Runner], results: Path) -> tuple[dict[str, Any] | None, bool]:
        busy, failure, limit, warned = list(procs), None, None, self._home.shutdown_notice()
        meter = CallMeter(self._home, procs)
        while busy:
            if use := meter.read_if_due():
                self._wire.send({"use": use})
                self._relay_observed(results)
            ready = user_processes.wait(procs, [self._source, *(runner.control for runner in busy)])
            self._relay(procs)
            stop = self._source in ready and self._wire.receive()[0].get("do") == "stop"
            for runner in [each for each in busy if each.control in ready or each.process.poll() is not None]:
                busy.remove(runner)
                if (found := self._failure(runner, runner.control in ready, results)) and limit is None and not stop:
                    failure, stop = found, True
                    self._wire.send({"failing": found["rank"]})  # So that the other workers stop at once.
            if stop and limit is None:
                limit = time.monotonic() + _GRACE
                for runner in busy:
                    runner.signal(signal.SIGINT, group=True)
            if not warned and (warned := self._home.shutdown_notice()):
                self._wire.send({"stream": "stderr"}, f"dlnb: sending SIGTERM, since {warned.reason}.\n".encode())
                for runner in busy:
                    runner.signal(signal.SIGTERM)
            for runner in busy if limit and time.monotonic() > limit else ():
                processes.end(runner.mark)
                runner.signal(signal.SIGKILL)
        return failure, limit is not None

    def _failure(self, runner: _Runner, spoke: bool, results: Path) -> dict[str, Any] | None:
        try:
            lives = spoke and bool(runner.control.recv(1))
        except OSError:
            lives = False
        if not lives:
            return {"rank": runner.number, "at": time.time(), "ending": runner.ending()}
        path = results / f"{runner.number}.json"
        if not path.exists():
            return None
        error = json.loads(path.read_bytes())
        path.unlink()
        return {**error, "rank": runner.number, "traceback": SecretMask(self._home.env())(error["traceback"])}

    def _relay(self, procs: list[_Runner], last: bool = False) -> None:
        for name, text in user_processes.printed(procs, last):
            for part in filter(None, pictures.split(text, self._pictures)):
                if isinstance(part, str):
                    self._wire.send({"stream": name}, part.encode())
                else:
                    self._wire.send({"displayed": True}, json.dumps(part).encode())

    def _relay_observed(self, results: Path) -> None:
        for path in results.glob("*.observed"):
            with path.open("rb") as file:
                file.seek(self._observed.setdefault(path, 0))
                lines = [line for line in file if line.endswith(b"\n")]
            self._observed[path] += sum(map(len, lines))
            if lines:
                self._wire.send({"observed": list(map(json.loads, lines)), "rank": int(path.stem)})

    def close(self) -> None:
        if self._runners:
            processes.end(self._mark)
        for runner in self._runners.values():
            runner.signal(signal.SIGKILL, group=True)
        shutil.rmtree(self._pictures, ignore_errors=True)
