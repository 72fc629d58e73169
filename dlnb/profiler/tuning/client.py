"""Runs the trials in a child process, where nothing that they do can reach the kernel's own objects."""

import contextlib
import json
import multiprocessing
import queue
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from dlnb.core.home import PACKAGE
from dlnb.core.interrupts import deferred
from dlnb.machine.memory import free_memory, memory_limit
from dlnb.machine.processes import kill_group
from dlnb.profiler.tuning import changes, copies
from dlnb.profiler.tuning.changes import Change
from dlnb.profiler.tuning.code_lines import CodeLines
from dlnb.profiler.tuning.loading import changes_loader
from dlnb.profiler.tuning.observed_loop import Loop

_START = """
import json, sys
setup = json.loads(sys.stdin.readline())
sys.path[:] = setup["imports"]
from dlnb.profiler.tuning.main import main
main(setup)
"""
_NO_TIME = "no time was left"
_RESERVE = 0.03  # The child is stopped if less than this share of the RAM is free.


class Tuner:
    def __init__(self, loop: Loop, lines: CodeLines, seconds: float, show: Callable[[dict[str, Any]], None]) -> None:
        """`show` gets the state of the trials whenever it changes."""
        self._loop, self._lines, self._seconds, self._show = loop, lines, seconds, show
        self._until = time.monotonic() + seconds
        self._step = loop.usual_step() | {"epochs": 0, "per_epoch": 0}
        if loading := loop.loading:
            self._step |= {"epochs": loading.epochs, "per_epoch": loading.batches / loading.epochs}
        self._changes = {each.name: each for each in changes.likely(loop, self._step)}
        self._trials: dict[str, dict[str, Any]] = {}
        self._best: list[dict[str, Any]] = []

    def run(self) -> None:
        reason = "it was interrupted"
        try:
            self._update("copies of the model and its batches")
            with tempfile.TemporaryDirectory(prefix="dlnb-tune-") as folder:
                reason = self._copy(Path(folder)) or self._search(folder)
        finally:
            for name, change in self._changes.items():
                if name not in self._trials:
                    self._skip(change, reason)
            self._update("")

    def _copy(self, folder: Path) -> str:
        loader_changes = [each for each in self._changes.values() if changes_loader(each.settings)]
        for change in self._changes.values():
            if change.skipped:
                self._skip(change, change.skipped)
        if problem := copies.copy_model(self._loop, folder, self._seconds):
            return problem
        if loader_changes and (problem := copies.copy_loader(self._loop, folder, self._seconds)):
            for change in loader_changes:
                self._skip(change, problem)
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()  # The child needs the memory that torch only keeps for later.
        return ""

    def _search(self, folder: str) -> str:
        """Returns why the changes that are still open were not tried."""
        wanted = [each._asdict() for name, each in self._changes.items() if name not in self._trials]
        setup = {"folder": folder, "step": self._step, "changes": wanted, "flags": _flags()}
        setup |= {"imports": [*(each for each in sys.path if isinstance(each, str)), str(PACKAGE.parent)]}
        reason, limit = _NO_TIME, memory_limit()
        with _child(setup | {"seconds": self._until - time.monotonic() - 0.5}) as answers:
            while time.monotonic() < self._until:
                if free_memory() < _RESERVE * limit:
                    return "there is no room for it"
                with contextlib.suppress(queue.Empty):
                    if (answer := answers.get(timeout=0.1)) is None:
                        return "the process for the trials has ended"
                    if "done" in answer:
                        break
                    reason = answer.get("failed", reason)
                    self._take(answer)
        return reason

    def _take(self, answer: dict[str, Any]) -> None:
        if "skipped" in answer:
            self._skip(self._changes[answer["skipped"]], answer["why"])
        elif names := answer.get("changes"):
            settings = {key: value for name in names for key, value in self._changes[name].settings.items()}
            speedup, *interval = (round(each, 3) for each in answer["speedup"])
            trial = {"change": " + ".join(names), "speedup": speedup, "interval": interval}
            trial |= {name: answer[name] for name in ("helps", "same_result", "note")} | {
                "code": self._lines.of(settings)
            }
            if answer["is_best"]:
                self._best.append(trial | {"is_lossy": any(self._changes[name].is_lossy for name in names)})
            if len(names) == 1:  # A winner's second contest replaces its first.
                self._trials[names[0]] = trial
        if "trying" in answer:
            self._update(answer["trying"])

    def _skip(self, change: Change, why: str) -> None:
        self._trials[change.name] = {"change": change.name, "note": f"Skipped: {why.rstrip('.')}."}

    def _update(self, trying: str) -> None:
        trials = sorted(self._trials.values(), key=lambda each: -each.get("speedup", 0))
        self._show({"trying": trying, "trials": trials, "best": self._winners(), "seconds": self._seconds})

    def _winners(self) -> list[dict[str, Any]]:
        """The best combination at full precision, and then one with fewer bits if that is faster still."""
        confirmed = {each["change"] for each in self._best}
        alone = (each | {"is_lossy": self._changes[name].is_lossy} for name, each in self._trials.items())
        found = [
            each for each in (*self._best, *(x for x in alone if x["change"] not in confirmed)) if each.get("helps")
        ]
        winners: list[dict[str, Any]] = []
        for is_lossy in (False, True):
            own = [each for each in found if each["is_lossy"] == is_lossy]
            # A combination that was timed anew comes before a change that only won its first contest.
            best = max(own, key=lambda each: (each["change"] in confirmed, each["speedup"]), default=None)
            if best and all(best["speedup"] > each["speedup"] for each in winners):
                winners.append(best)
        return [{name: value for name, value in each.items() if name != "is_lossy"} for each in winners]


def _flags() -> dict[str, Any]:
    return {
        "threads": torch.get_num_threads(),
        "dtype": str(torch.get_default_dtype()).removeprefix("torch."),
        "matmul": torch.get_float32_matmul_precision(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "benchmark": torch.backends.cudnn.benchmark,
        "start_method": multiprocessing.get_start_method(allow_none=True),
    }


@contextlib.contextmanager
def _child(setup: dict[str, Any]) -> Iterator[queue.SimpleQueue[Any]]:
    """Yields its answers, and None when it has ended. At the end, its workers and compilers are killed with it."""
    answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
    with contextlib.ExitStack() as stack:
        with deferred():
            pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
            process = stack.enter_context(
                subprocess.Popen([sys.executable, "-P", "-c", _START], start_new_session=True, text=True, **pipes)
            )
            reader = threading.Thread(target=_read, args=(process.stdout, answers), name="dlnb-tune", daemon=True)
            reader.start()
            stack.callback(reader.join, 2)
            stack.callback(kill_group, process)
        with contextlib.suppress(OSError):
            print(json.dumps(setup), file=process.stdin, flush=True)
        yield answers


def _read(lines: Any, answers: queue.SimpleQueue[Any]) -> None:
    with contextlib.suppress(ValueError):
        for line in lines:
            answers.put(json.loads(line))
    answers.put(None)
