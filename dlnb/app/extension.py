"""Registers every feature's magic with IPython."""

from typing import Any

import dlnb
from dlnb.app import magic as overview
from dlnb.core.interrupts import deferred
from dlnb.kernels import magic as bincount
from dlnb.pipeline import magic as gpipe
from dlnb.profiler import magic as dperf
from dlnb.tpu import magic as tpu
from dlnb.workers import magic as workers


def register(shell: Any) -> None:
    # Our messages suggest lines such as dlnb.last_run(), which must work when they are pasted.
    if "dlnb" not in shell.user_ns:
        shell.push({"dlnb": dlnb}, interactive=False)
    with deferred():
        for feature in (gpipe, dperf, bincount, tpu, workers):
            feature.register(shell)
    overview.register(
        shell, (gpipe.GPIPE_CELL, gpipe.GPIPE, dperf.DPERF, bincount.BINCOUNT, tpu.TPU, workers.EC2, workers.REMOTE)
    )
