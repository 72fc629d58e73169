"""Runs each case in a child process with a time limit, and makes the table."""

import contextlib
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import NamedTuple

import dlnb
from dlnb.core.home import PACKAGE
from dlnb.core.units import format_duration
from dlnb.machine.processes import kill_group
from dlnb.ui.drawing import markup

CASES = {
    "recomputation": "Dropout under recomputation",
    "checkpointing": "A model's own checkpointing",
    "lstm": "An LSTM with dropout",
    "own_loop": "%%gpipe on a plain loop",
    "half_precision": "Half precision",
    "offloading": "Offloading",
    "two_devices": "Two devices",
    "two_processes": "Two processes",
    "peak": "Peak against the budget",
    "step_time": "A step's time",
    "counting": "bincount",
    "recording": "%%dperf",
}
LIMIT = 120.0  # Seconds for one case.


class Row(NamedTuple):
    case: str
    result: str  # "passed", "FAILED" or "skipped".
    detail: str


class Results:
    def __init__(self, say: Callable[[str], None]) -> None:
        """Runs the cases. `say` gets a line as each one begins."""
        start, self.rows = time.monotonic(), []
        result, self.machine = _in_child("machine")
        if result == "FAILED":
            self.rows.append(Row("torch on this machine", result, self.machine))
        for number, (name, title) in enumerate(CASES.items(), 1):
            say(f"Case {number} of {len(CASES)}: {title}")
            self.rows.append(Row(title, *_in_child(name)))
        self._seconds = time.monotonic() - start

    @property
    def passed(self) -> bool:
        return all(row.result != "FAILED" for row in self.rows)

    def __repr__(self) -> str:
        """As Markdown, which a bug report takes."""
        failed = sum(row.result == "FAILED" for row in self.rows)
        system = f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"
        lines = [
            f"dlnb {dlnb.__version__}, {system}, {self.machine}",
            "",
            "| Case | Result | Detail |",
            "|---|---|---|",
        ]
        lines += [f"| {row.case} | {row.result} | {row.detail.replace('|', '/')} |" for row in self.rows]
        verdict = f"{failed} of {len(self.rows)} cases FAILED" if failed else "No case failed"
        return "\n".join([*lines, "", f"{verdict}, in {format_duration(self._seconds)}."])

    def _repr_html_(self) -> str:
        top = markup.heading("doctor", "finished" if self.passed else "failed", "Paste this into a report.")
        return markup.result(top + markup.code(repr(self)))


def _in_child(name: str) -> tuple[str, str]:
    with tempfile.TemporaryDirectory(prefix="dlnb-doctor-") as folder, tempfile.TemporaryFile() as log:
        path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(PACKAGE.parent)]))
        command = [sys.executable, "-Pm", "dlnb.app.self_test.cases", name, answer := f"{folder}/answer"]
        env = os.environ | {"PYTHONPATH": path, "DLNB_HOME": folder}
        with subprocess.Popen(command, stdout=log, stderr=log, env=env, cwd=folder, start_new_session=True) as process:
            try:
                status = process.wait(LIMIT)
            except subprocess.TimeoutExpired:
                return "FAILED", f"It did not end within {format_duration(LIMIT)}."
            finally:
                kill_group(process)
        with contextlib.suppress(OSError, ValueError), open(answer, "rb") as file:  # noqa: PTH123
            result, detail = json.load(file)
            return result, detail
        log.seek(0)
        last = log.read().decode(errors="replace").strip().rpartition("\n")[2]
        return "FAILED", f"Its process ended with status {status}. {last[:200]}".strip()
