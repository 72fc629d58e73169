"""Detects an attached TPU from device files and variables. JAX's and TensorFlow's own detection asks the network."""

import contextlib
import importlib.util
import os
from dataclasses import dataclass
from pathlib import Path

from dlnb.tpu.compiler import targets

ROOT = Path("/")
# With these variables, libtpu doesn't contact the cloud's metadata server.
OFFLINE = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
}
_GOOGLE = "0x1ae0"
# By PCI id: the generation, and how much one such device adds to the number in a target's name.
_CHIPS = {"0x0027": ("v3", 2), "0x005e": ("v4", 2), "0x0062": ("v5p", 2), "0x0063": ("v5e", 1), "0x006f": ("v6e", 1)}
_CHIPS |= {"0x0076": ("tpu7x", 1)}  # v2 is missing, since it has the same id as v3.


@dataclass(frozen=True)
class AttachedTpu:
    name: str  # The target's name, or "" if that is unknown.
    address: str = "local"


def find() -> AttachedTpu | None:
    found = []
    for device in (ROOT / "sys/bus/pci/devices").glob("*"):
        with contextlib.suppress(OSError, KeyError):
            if (device / "vendor").read_text().strip() == _GOOGLE:
                found.append(_CHIPS[(device / "device").read_text().strip()])
    # This variable doesn't show that there is a TPU, since people who only compile set it too.
    named = targets.normalise(os.environ.get("TPU_ACCELERATOR_TYPE", ""))
    if found:
        return AttachedTpu(named or f"{found[0][0]}-{sum(count for _, count in found)}")
    remote = os.environ.get("TPU_NAME", "")
    return AttachedTpu(named, remote) if remote.startswith("grpc://") else None


def keep_libtpu_offline() -> None:
    """JAX and TensorFlow load an installed libtpu even without a TPU, and libtpu then prints errors."""
    if importlib.util.find_spec("libtpu") and find() is None:
        for name, value in OFFLINE.items():
            os.environ.setdefault(name, value)
