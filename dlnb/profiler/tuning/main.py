"""Runs in the child process: loads the copies, searches, and writes each result as a line of JSON."""

import contextlib
import json
import multiprocessing
import os
import signal
import sys
import threading
import time
import warnings
from pathlib import Path
from typing import Any

from dlnb.core.errors import one_line
from dlnb.machine.memory import is_out_of_memory, room_for_process

_COPIES = 10  # Fresh processes need room for this many times the model's file: their copies, gradients and activations.


def main(setup: dict[str, Any]) -> None:
    until, answers = time.monotonic() + setup["seconds"], os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # The user's code may print.
    threading.Thread(target=_end_with_the_kernel, args=(os.dup(0),), daemon=True).start()
    with contextlib.suppress(OSError):  # If memory runs out, Linux must kill this process and not the kernel.
        Path("/proc/self/oom_score_adj").write_text("1000")
    warnings.simplefilter("ignore")

    def say(**values: Any) -> None:
        print(json.dumps(values), file=answers)

    try:
        _search(setup, until, say)
    except Exception as error:
        is_full = is_out_of_memory(error)
        say(failed="there is no room for a copy" if is_full else f"its copy fails with {one_line(error)[:300]}")
    say(done=True)


def _search(setup: dict[str, Any], until: float, say: Any) -> None:
    import torch

    from dlnb.profiler.tuning.fresh_processes import FreshProcesses
    from dlnb.profiler.tuning.loading import Loading, changes_loader
    from dlnb.profiler.tuning.replay import Replay
    from dlnb.profiler.tuning.search import Search
    from dlnb.profiler.tuning.turns import Copies

    flags, folder, step, changes = setup["flags"], Path(setup["folder"]), setup["step"], setup["changes"]
    torch.set_num_threads(1)  # A process that is forked after torch has started its threads would hang.
    torch.set_default_dtype(getattr(torch, flags["dtype"]))
    torch.set_float32_matmul_precision(flags["matmul"])
    torch.use_deterministic_algorithms(flags["deterministic"], warn_only=True)
    torch.backends.cudnn.benchmark = flags["benchmark"]
    stored, arguments = torch.load(folder / "model", weights_only=False), None

    def skip_loader_changes(error: Exception) -> None:
        for change in [each for each in changes if changes_loader(each["settings"])]:
            say(skipped=change["name"], why=f"the loader's copy fails with {one_line(error)[:200]}")
            changes.remove(change)

    def prepare() -> Copies:
        multiprocessing.set_start_method(flags["start_method"], force=True)
        torch.set_num_threads(flags["threads"])
        replay = Replay(*stored)
        return Copies(replay, arguments and Loading(replay, arguments, step["batches"], step["per_epoch"]))

    try:
        arguments = torch.load(folder / "loader", weights_only=False) if (folder / "loader").exists() else None
    except Exception as error:
        skip_loader_changes(error)
    has_room = _COPIES * (folder / "model").stat().st_size < room_for_process()
    on_cpu = all(model.device.type == "cpu" for model in stored[0])
    fresh = FreshProcesses(prepare) if sys.platform == "linux" and on_cpu and has_room else None
    copies = prepare()
    try:
        if copies.loading:
            copies.loading.first_batches({})
    except Exception as error:
        skip_loader_changes(error)
        copies = copies._replace(loading=None)
    Search(copies, fresh, step, until, say).run(changes)


def _end_with_the_kernel(pipe: int) -> None:
    os.read(pipe, 1)
    os.killpg(0, signal.SIGKILL) if hasattr(os, "killpg") else os._exit(1)
