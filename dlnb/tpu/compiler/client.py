"""Sends steps to the TPU compiler's process, and caches its answers on disk."""

import contextlib
import hashlib
import importlib.util
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dlnb.core import files
from dlnb.core.errors import Error
from dlnb.core.home import state_folder
from dlnb.machine import packages
from dlnb.tpu.compiler import install, local_tpu
from dlnb.tpu.compiler.targets import Target

_SERVER = Path(__file__).with_name("server.py")
_FORMAT, _KEPT = "dlnb compiler answer", 500
_ENVIRONMENT = {
    **local_tpu.OFFLINE,
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",  # Compiling uses no TPU, so it needn't hold libtpu's lock.
    "TPU_LOG_DIR": "disabled",
    "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0",
    "JAX_PLATFORMS": "cpu",
    "JAX_ENABLE_X64": "1",  # Otherwise JAX would narrow a module's 64-bit types.
    "JAX_ENABLE_COMPILATION_CACHE": "0",
}
_UNITS = {"": 1, "B": 1, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


@dataclass(frozen=True)
class Answer:
    """The compiler's answer for one step. The figures are for one device."""

    memory: int | None = None
    state: int | None = None  # Bytes of weights and optimizer state.
    flops: float | None = None
    error: str = ""  # The compiler's message, if it refused the step.
    unavailable: str = ""  # Why the compiler gave no verdict, if it gave none.

    @property
    def is_too_large(self) -> bool:
        return "RESOURCE_EXHAUSTED" in self.error and not re.search(r"\b(vmem|smem|sflag)\b", self.error[:200], re.I)

    @property
    def need(self) -> int | None:
        found = re.search(r"(?:\(|Used |size=)([\d.]+)([BKMGT]?)\b", self.error) if self.is_too_large else None
        return round(float(found[1]) * _UNITS[found[2]]) if found else self.memory


def why_unavailable() -> str:
    """Why the compiler can't run here, or ''."""
    if not install.libtpu_exists_here():
        return f"The TPU compiler exists only for Linux on x86-64, and this is {sys.platform} on {platform.machine()}."
    has_library = importlib.util.find_spec("libtpu") or os.environ.get("TPU_LIBRARY_PATH")
    missing = "jax" if not importlib.util.find_spec("jax") else "" if has_library else "libtpu"
    return missing and f"The TPU compiler needs {missing}, which is not installed. {install.INSTALL}"


def can_estimate() -> bool:
    return importlib.util.find_spec("jax") is not None


class Compiler:
    """The compiler's process, which starts only when the cache has no answer."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[str] | None = None
        self._folder = tempfile.TemporaryDirectory(prefix="dlnb-tpu-")

    def ask(self, module: str, batch_arguments: int, target: Target) -> Answer:
        """Without the TPU compiler, XLA compiles the same step for as many CPU devices."""
        topology = "cpu" if why_unavailable() else target.topology
        request = {"topology": topology, "devices": target.devices, "batch_arguments": batch_arguments}
        path = state_folder() / "compiled" / f"{_key(module, request)}.json"
        with contextlib.suppress(OSError, Error, KeyError, TypeError):
            return Answer(**files.read_document(path, _FORMAT, 1)["answer"])
        fields = self._compile(module, request)
        if "unavailable" not in fields:
            with contextlib.suppress(OSError):
                path.parent.mkdir(parents=True, exist_ok=True)
                files.write_document(path, _FORMAT, 1, {"answer": fields})
                for old in sorted(path.parent.iterdir(), key=os.path.getmtime)[:-_KEPT]:
                    old.unlink()
        return Answer(**fields)

    def close(self) -> None:
        self._end()
        self._folder.cleanup()

    def _compile(self, module: str, request: dict[str, Any]) -> dict[str, Any]:
        path, log = (Path(self._folder.name, name) for name in ("step.mlir", "log"))
        path.write_text(module, "utf-8")
        process = self._process = self._process or _start(log)
        assert process.stdin and process.stdout
        try:
            print(json.dumps(request | {"path": str(path)}), file=process.stdin, flush=True)
            return dict(json.loads(process.stdout.readline()))
        except (OSError, ValueError):
            status = process.wait()
        self._end()
        lines = log.read_text("utf-8", "replace").splitlines()
        last = next((line for line in lines if "Check failed" in line), "".join(lines[-1:]))
        words = "It was killed, perhaps because this machine ran out of memory." if status == -9 else last[-300:]
        return {"unavailable": f"The compiler crashed, with status {status}. {words}"}

    def _end(self) -> None:
        if process := self._process:
            self._process = None
            process.kill()
            with contextlib.suppress(OSError, ValueError):
                process.communicate()


def _start(log: Path) -> "subprocess.Popen[str]":
    # A TPU machine's TPU_ variables describe its own topology, and not the target's.
    kept = {name: value for name, value in os.environ.items() if not name.startswith("TPU_") or "LIBRARY" in name}
    with log.open("w") as errors:
        return subprocess.Popen(
            [sys.executable, "-P", str(_SERVER)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
            env=kept | _ENVIRONMENT,
            start_new_session=True,  # An interrupt reaches only the kernel, which then ends this process.
        )


def _key(module: str, request: dict[str, Any]) -> str:
    """The cache key. It leaves out source locations and function numbers, which differ between two traces."""
    scopes = re.findall(r"dlnb\d+_", module)  # The layers' scopes count, since a cached error message names them.
    bare = re.sub(r" loc\((?:#loc\d*|unknown|\"[^\"]*\")\)|^#loc.*\n|(?<=^module )@\S+", "", module, flags=re.M)
    names: dict[str, str] = {}
    bare = re.sub(r"(?<!custom_call )@[\w.$]+", lambda name: names.setdefault(name[0], f"@{len(names)}"), bare)
    settings = [os.environ.get(name) for name in ("LIBTPU_INIT_ARGS", "XLA_FLAGS", "TPU_LIBRARY_PATH")]
    versions = map(packages.version, ("jax", "libtpu", "libtpu-nightly"))
    about = json.dumps([request, settings, sorted(set(scopes)), *versions])
    return hashlib.sha256(_SERVER.read_bytes() + about.encode() + bare.encode()).hexdigest()
