"""Runs one job on one worker: prepare, run, retry, upload. It needs neither the agent nor a connection."""

import contextlib
import itertools
import json
import shutil
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dlnb.workers.agent import daemon
from dlnb.workers.agent.execution import processes, user_processes
from dlnb.workers.agent.execution.user_processes import Rank
from dlnb.workers.agent.jobs.job_sync import JobSync
from dlnb.workers.agent.storage.worker_folder import JobFolder, WorkerFolder
from dlnb.workers.protocol import file_stream
from dlnb.workers.protocol.hide_secrets import SecretMask

Outcome = dict[str, Any]  # A "status", the time "at" which it arose, and a "reason" unless the job finished.
_WORST_FIRST = ("cancelled", "stopped", "lost", "failed", "halted", "finished")  # Halted: another worker failed.
_GRACE = 5.0  # Seconds between SIGTERM and SIGKILL, where the machine is not about to end.


def _outcome(status: str, reason: str = "", **more: Any) -> Outcome:
    return {"status": status, "reason": reason, "at": time.time(), **more}


class Supervisor:
    def __init__(self, home: WorkerFolder, job: JobFolder) -> None:
        self._home, self._job, self._spec = home, job, job.spec
        self._sync, self._phases = JobSync(None), itertools.count()
        self._results = job.folder / "results"
        self._is_shell = bool(job.spec["script"]) and job.spec["script"][0].endswith(".sh")
        self._next_beat = 0.0

    def run(self, orphaned: bool) -> None:
        """`orphaned` means that an earlier supervisor of this job died, so only the upload is left to do."""
        self._home.limits.hold(self._job.number)
        try:
            outcome = _outcome("failed", "Its supervisor died, or the machine restarted.")
            if orphaned and self._home.limits.is_fetch_only():
                outcome = _outcome("stopped", "Its worker stopped while it ran.")
            elif not orphaned:
                self._sync = JobSync(self._spec["gang"])
                outcome = self._work()
        except Exception as error:
            outcome = _outcome("failed", f"The worker could not run it: {error}")
            self._sync.close()
            self._sync = JobSync(None)
        processes.end(self._job.mark, descendants=True)
        self._finish(outcome)

    def _work(self) -> Outcome:
        outcome = self._run_phase([self._step("prepare")], step=True)
        for attempt in range(1, self._spec["retries"] + 2):
            if outcome["status"] != "finished":
                break
            self._job.update(attempt=attempt)
            shutil.rmtree(self._results, ignore_errors=True)
            self._results.mkdir()
            outcome = self._run_phase([self._rank(env | {"DLNB_ATTEMPT": str(attempt)}) for env in self._spec["ranks"]])
            if outcome["status"] != "failed" or attempt > self._spec["retries"]:
                break
            self._log(f"dlnb: attempt {attempt} failed, and attempt {attempt + 1} begins.\n")
            outcome = self._run_phase([])  # Waits until every worker has freed its ports and GPUs.
        return outcome

    def _step(self, name: str) -> tuple[list[str], dict[str, str]]:
        command = processes.module("jobs.job_steps", name, self._home.folder, self._job.number)
        return command, user_processes.environment(self._home, {}, sys.executable)

    def _rank(self, rank: dict[str, str]) -> tuple[list[str], dict[str, str]]:
        python, script, cache = self._job.state()["python"], self._spec["script"], self._home.folder / "modules"
        # The runner may be an older dlnb's, so its module name and its arguments must never change.
        paths = [*(str(cache / each) for each in self._spec["modules"]), self._home.code_of(self._job)]
        env = user_processes.environment(self._home, rank, python, paths)
        if not script:
            return processes.module("runner", cache, self._job.folder / "parcel", self._results, python=python), env
        return ["bash" if self._is_shell else python, f"./{script[0]}", *script[1:]], env

    def _start(self, commands: Sequence[tuple[list[str], dict[str, str]]]) -> list[Rank]:
        return [Rank(command, env, self._job.work, SecretMask(self._home.env())) for command, env in commands]

    def _run_phase(self, commands: Sequence[tuple[list[str], dict[str, str]]], step: bool = False) -> Outcome:
        """Runs the commands, waits for the other workers to finish the same phase, and returns the worst outcome."""
        phase = next(self._phases)
        mine = self._stop_request()
        procs = [] if mine else self._start(commands)
        while not (mine := mine or self._stop_request() or self._result(procs, step)):
            self._tick(procs)
            if (theirs := _worst(self._sync.received(phase)))["status"] != "finished":
                mine = _outcome("halted", grace=theirs.get("grace", _GRACE))
        self._sync.send(phase, mine)
        self._stop(procs, mine)
        while len(heard := self._sync.received(phase)) < self._sync.size:
            if self._job.cancel.exists():  # Every worker gets the cancel request, so none has to wait for another.
                return _outcome("cancelled")
            self._tick([])
        returned = bool(procs) and not step and all(rank.process.returncode == 0 for rank in procs)
        return _worst(heard) | {"clean": returned}

    def _stop_request(self) -> Outcome | None:
        if self._job.cancel.exists():
            return _outcome("cancelled")
        warned = self._home.shutdown_notice()
        return warned and _outcome("stopped", f"It was stopped, since {warned.reason}.", grace=warned.grace)

    def _result(self, procs: Sequence[Rank], step: bool) -> Outcome | None:
        failed = [self._failure(rank, step) for rank in procs if rank.process.poll()]
        if failed:
            return min(failed, key=lambda each: each["at"])
        return _outcome("finished") if all(rank.process.returncode == 0 for rank in procs) else None

    def _failure(self, rank: Rank, step: bool) -> Outcome:
        self._copy_output([rank], last=True)
        path = self._results / f"{rank.number}.json"
        if path.exists() and not step:
            error = json.loads(path.read_bytes())
            error["traceback"] = SecretMask(self._home.env())(error["traceback"])[-20_000:]
            self._log("".join(f"{rank.outputs[0].prefix}{line}\n" for line in error["traceback"].splitlines()))
            return _outcome("failed", failure=error | {"rank": rank.number}) | {"at": error["at"]}
        recent, _ = file_stream.read_piece(self._job.log, -4000, 4000)
        tail = "\n".join(recent.decode(errors="replace").splitlines()[-15:])
        what = "It could not be prepared" if step else f"Rank {rank.number} {rank.ending()}"
        return _outcome("failed", f"{what}." + (f" Its log ends:\n{tail}" if tail else ""))

    def _stop(self, procs: Sequence[Rank], outcome: Outcome) -> None:
        if outcome["status"] == "stopped":
            self._log(f"dlnb: {outcome['reason']}\n")
        # Only a shell's children get SIGTERM. Killing a DataLoader's processes would abort the job's saving.
        shell = self._is_shell and any(rank.running() for rank in procs)
        for rank in procs:
            rank.signal(signal.SIGTERM, group=shell)
        limit = time.monotonic() + outcome.get("grace", _GRACE)
        while time.monotonic() < limit and any(rank.running(group=shell) for rank in procs):
            if self._job.cancel.exists():
                limit = min(limit, time.monotonic() + _GRACE)
            self._tick(procs)
        if procs:
            processes.end(self._job.mark, descendants=True)
        self._copy_output(procs, last=True)
        for rank in procs:
            rank.close()

    def _finish(self, outcome: Outcome) -> None:
        self._job.update(outcome=outcome["status"])
        report = {"holds": True, "problems": ["The worker could not look at the job's outputs."]}
        with contextlib.suppress(Exception):
            procs = self._start([self._step("upload")])
            while procs[0].running():
                self._tick(procs)
            self._copy_output(procs, last=True)
            report = json.loads((self._job.folder / "uploaded.json").read_bytes())
        if not report["holds"]:
            self._home.limits.release(self._job.number)
        # Every worker learns which ones hold results, since those without may be gone when the notebook asks.
        self._sync.send(-1, {"status": "finished", "holds": report["holds"], "clean": outcome.get("clean", False)})
        limit = time.monotonic() + _GRACE
        while len(heard := self._sync.received(-1)) < self._sync.size:
            # A worker that never reported was cancelled while queued. Wait for the others, to keep the queues in step.
            if outcome["status"] == "cancelled" and time.monotonic() > limit and self._sync.senders() <= set(heard):
                break
            self._tick([])
        self._sync.close()
        empty = [worker for worker, message in heard.items() if message.get("holds") is False]
        more = {"failure": outcome.get("failure"), "at": outcome["at"], "empty": empty if self._sync.size > 1 else []}
        clean = all(message.get("clean") for message in heard.values())
        self._job.end(outcome["status"], outcome["reason"], clean=clean, **more, **report)

    def _tick(self, procs: Sequence[Rank]) -> None:
        user_processes.wait(procs, seconds=0.05)
        self._copy_output(procs)
        self._sync.poll()
        if time.monotonic() > self._next_beat:
            self._next_beat = time.monotonic() + 1
            self._home.limits.mark_busy()
            if not self._job.folder.exists():
                processes.end(self._job.mark, descendants=True)
                sys.exit()
            with contextlib.suppress(OSError):
                daemon.ensure_running(self._home)

    def _copy_output(self, procs: Sequence[Rank], last: bool = False) -> None:
        self._log("".join(text for _, text in user_processes.printed(procs, last)))

    def _log(self, text: str) -> None:
        if text:
            with contextlib.suppress(OSError), self._job.log.open("ab") as log:  # A full disk is the job's to report.
                log.write(text.encode(errors="replace"))


def _worst(heard: dict[int, Outcome]) -> Outcome:
    """The worst outcome. Among equals it is the earliest, since the later failures may follow from it."""
    outcomes = heard.values() or [_outcome("finished")]
    return min(outcomes, key=lambda each: (_WORST_FIRST.index(each["status"]), each["at"]))


def main(folder: str, number: str, start: str) -> None:
    home = WorkerFolder(Path(folder))
    processes.adopt_orphans()
    Supervisor(home, JobFolder(home, int(number))).run(orphaned=start != "1")
    daemon.ensure_running(home)


if __name__ == "__main__":
    main(*sys.argv[1:])
