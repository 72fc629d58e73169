"""Frees what the last error's traceback holds, for `%dperf free`."""

import contextlib
import gc
import sys

from dlnb.profiler.memory.roots import last_frames, last_tracebacks
from dlnb.profiler.source.frames import variables


def release_last_traceback() -> None:
    """A debugger finds nothing in it afterwards."""
    _clear_frames()
    for trace in last_tracebacks():  # IPython holds each by its first entry. A cleared frame still has its closure.
        trace.tb_next = None
    gc.collect()
    if (cuda := sys.modules.get("torch.cuda")) and cuda.is_initialized():
        cuda.empty_cache()


def _clear_frames() -> None:
    for frame in last_frames():
        with contextlib.suppress(RuntimeError):  # The frame is still running.
            frame.clear()
            variables(frame)  # Also drops the copy of them that printing the traceback has left on the frame.
