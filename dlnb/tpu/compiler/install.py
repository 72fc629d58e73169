"""Says how to install what the TPU check needs."""

import platform
import sys


def libtpu_exists_here() -> bool:
    return (sys.platform, platform.machine()) == ("linux", "x86_64")


# This names the packages of the extra `tpu`, since a user who installed a wheel has no folder for '.[tpu]'.
INSTALL = "Run: pip install 'keras>=3.16' 'jax>=0.7'" + " libtpu" * libtpu_exists_here()
