"""How to install what the TPU checks need."""

import platform
import sys


def libtpu_exists_here() -> bool:
    return (sys.platform, platform.machine()) == ("linux", "x86_64")


# The extra's packages by name, since whoever installed a wheel has no folder to take the extra from.
INSTALL = "Run: pip install 'keras>=3.16' 'jax>=0.7'" + " libtpu" * libtpu_exists_here()
