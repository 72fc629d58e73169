"""Frees what the last error's traceback holds, for `%dperf free`."""

import contextlib
import gc
import sys

from dlnb.profiler.memory.roots import last_frames
from dlnb.profiler.source.frames import variables


def release_last_traceback() -> None:
    """The traceback can still be printed afterwards, but a debugger finds no variables in it."""
    for frame in last_frames():
        with contextlib.suppress(RuntimeError):  # The frame is still running.
            frame.clear()
            variables(frame)  # Also drops the copy of them that printing the traceback has left on the frame.
    gc.collect()
    if (cuda := sys.modules.get("torch.cuda")) and cuda.is_initialized():
        cuda.empty_cache()
