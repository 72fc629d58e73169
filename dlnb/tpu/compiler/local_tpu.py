"""Whether this machine has a TPU, from local evidence alone. The frameworks' own ways ask the network."""

import contextlib
import importlib.util
import os
from dataclasses import dataclass
from pathlib import Path

from dlnb.tpu.compiler import targets

ROOT = Path("/")
# With these, libtpu doesn't ask the cloud's metadata address.
OFFLINE = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
}
_GOOGLE = "0x1ae0"
# By PCI id: the generation, and what one such function counts in a target's name. v2 and v3 share an id.
_CHIPS = {"0x0027": ("v3", 2), "0x005e": ("v4", 2), "0x0062": ("v5p", 2), "0x0063": ("v5e", 1), "0x006f": ("v6e", 1)}
_CHIPS |= {"0x0076": ("tpu7x", 1)}


@dataclass(frozen=True)
class Attached:
    name: str  # "" if nothing tells.
    address: str = "local"


def find() -> Attached | None:
    found = []
    for device in (ROOT / "sys/bus/pci/devices").glob("*"):
        with contextlib.suppress(OSError, KeyError):
            if (device / "vendor").read_text().strip() == _GOOGLE:
                found.append(_CHIPS[(device / "device").read_text().strip()])
    # This variable alone is no evidence, since those who only compile set it too.
    named = targets.spelled(os.environ.get("TPU_ACCELERATOR_TYPE", ""))
    if found:
        return Attached(named or f"{found[0][0]}-{sum(count for _, count in found)}")
    remote = os.environ.get("TPU_NAME", "")
    return Attached(named, remote) if remote.startswith("grpc://") else None


def keep_libtpu_offline() -> None:
    """JAX and TensorFlow load an installed libtpu even where there is no TPU, and it then prints errors."""
    if importlib.util.find_spec("libtpu") and find() is None:
        for name, value in OFFLINE.items():
            os.environ.setdefault(name, value)
