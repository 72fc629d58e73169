"""Finds or builds a Python environment with the given packages, and caches what it builds.

A worker's set-up runs this file under whatever Python the machine has, so it must work on Python 3.8.
"""

from __future__ import annotations

import fcntl
import hashlib
import json
import os
import platform
import shutil
import subprocess
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

_DESCRIBE = """
import json, site, sys
from importlib import metadata
def version(name):
    try:
        return metadata.version(name).partition("+")[0]
    except metadata.PackageNotFoundError:
        return None
print(json.dumps({
    "python": sys.executable,
    "minor": "%d.%d" % sys.version_info[:2],
    "versions": {name: version(name) for name in sys.argv[1:]},
    "sites": [path for path in sys.path if path.endswith(("site-packages", "dist-packages"))],
}))
"""


class NotBuilt(Exception):
    pass


class Environments:
    def __init__(self, root: Path, pip: Path, say: Callable[[str], None]) -> None:
        """`pip` is a folder that Python can run as pip, since an image may have none."""
        self._root, self._pip, self._say = root, pip, say

    def provide(self, minor: str, pins: dict[str, str], requirements: Sequence[str], known: Sequence[str]) -> str:
        """Returns the path of a Python of version `minor` with the packages. `known` Pythons are tried first."""
        base = self._best(minor, pins, [*known, f"python{minor}", "python3"]) or _describe(self._fetch(minor), pins)
        if not base:
            raise NotBuilt(f"Python {minor} was fetched, but doesn't run on this machine. Install it there.")
        if base["versions"] == pins and not requirements:
            return str(base["python"])
        key = json.dumps([platform.machine(), base, pins, requirements], sort_keys=True)
        folder = self._root / "environments" / hashlib.sha256(key.encode()).hexdigest()[:16]
        folder.parent.mkdir(parents=True, exist_ok=True)
        with folder.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if (folder / "built").exists():
                self._say("The environment is cached.")
            else:
                self._build(folder, base, pins, requirements)
        return str(folder / "bin" / "python")

    def _best(self, minor: str, pins: dict[str, str], candidates: Sequence[str]) -> dict[str, Any] | None:
        suitable = []
        for path in dict.fromkeys(filter(None, map(shutil.which, candidates))):
            found = _describe(path, pins)
            if found and found["minor"] == minor:
                if found["versions"] == pins:
                    return found
                suitable.append(found)
        return max(suitable, key=lambda found: len(found["versions"].items() & pins.items()), default=None)

    def _fetch(self, minor: str) -> str:
        self._say(f"Fetching Python {minor}.")
        tools = self._root / f"uv-{platform.machine()}"
        uv = shutil.which("uv") or str(tools / "bin" / "uv")
        if not Path(uv).exists():
            self._run(["python3", str(self._pip), "install", "--upgrade", "--target", str(tools), "uv"], "uv")
        self._run([uv, "python", "install", minor], f"Python {minor}")
        return self._run([uv, "python", "find", "--no-project", minor], f"Python {minor}")

    def _build(self, folder: Path, base: dict[str, Any], pins: dict[str, str], requirements: Sequence[str]) -> None:
        shutil.rmtree(folder, ignore_errors=True)
        self._run([base["python"], "-m", "venv", "--without-pip", str(folder)], "an environment")
        # The environment sees its base's packages, so that one more package doesn't mean downloading torch again.
        below = "".join(f"import site; site.addsitedir({path!r})\n" for path in base["sites"])
        (folder / "lib" / f"python{base['minor']}" / "site-packages" / "zz-base.pth").write_text(below)
        missing = [f"{name}=={version}" for name, version in pins.items() if base["versions"][name] != version]
        (folder / "pins.txt").write_text("".join(f"{name}=={version}\n" for name, version in pins.items()))
        hashed = any("--hash" in line for line in requirements)  # If one line has a hash, pip wants one on all.
        listed = folder / "requirements.txt"
        for lines in filter(None, [missing, requirements] if hashed else [["-c pins.txt", *missing, *requirements]]):
            self._say("Installing packages.")
            listed.write_text("\n".join(lines), encoding="utf-8-sig")
            try:
                install = ["install", "--progress-bar=off", "--no-input", "--no-warn-script-location", "-r"]
                self._run([str(folder / "bin" / "python"), str(self._pip), *install, str(listed)], "the packages")
            finally:
                listed.unlink()  # Its URLs may hold passwords.
        (folder / "built").touch()

    def _run(self, command: Sequence[str], what: str) -> str:
        """Runs a command, relays its output, and returns the last line of that output."""
        last: deque[str] = deque([""], maxlen=8)
        pipe, joined = subprocess.PIPE, subprocess.STDOUT
        with subprocess.Popen(command, stdout=pipe, stderr=joined, errors="replace", env=_environment()) as process:
            try:
                for line in process.stdout or ():
                    last.append(line.rstrip())
                    self._say(last[-1])
            except BaseException:
                process.kill()
                raise
        if process.returncode:
            raise NotBuilt(f"Could not install {what}:\n" + "\n".join(filter(None, last)))
        return last[-1]


def _describe(python: str, pins: dict[str, str]) -> dict[str, Any] | None:
    try:
        command = [python, "-c", _DESCRIBE, *pins]
        printed = subprocess.run(command, capture_output=True, env=_environment(), cwd="/", timeout=120).stdout
        return dict(json.loads(printed.splitlines()[-1]))
    except (OSError, ValueError, IndexError, subprocess.TimeoutExpired):
        return None


def _environment() -> dict[str, str]:
    quiet = {"PIP_DISABLE_PIP_VERSION_CHECK": "1", "PIP_ROOT_USER_ACTION": "ignore"}
    return {**{name: value for name, value in os.environ.items() if name != "PYTHONPATH"}, **quiet}
