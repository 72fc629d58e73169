"""Registers every feature's magic with IPython."""

from typing import Any

from dlnb.kernels.magic import BINCOUNT
from dlnb.pipeline.magic import GPIPE
from dlnb.profiler import magic as dperf
from dlnb.tpu import magic as tpu
from dlnb.workers import magic as workers


def register(shell: Any) -> None:
    for magic in (GPIPE, BINCOUNT):
        magic.register(shell)
    dperf.register(shell)
    tpu.register(shell)
    workers.register(shell)
