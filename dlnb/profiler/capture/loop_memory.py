"""Takes snapshots of what holds the memory: now and then during a loop, and once when it has run out."""

import contextlib
import sys
from collections.abc import Callable, Iterable
from time import thread_time
from types import FrameType
from typing import Any

from dlnb.core.errors import one_line
from dlnb.machine.memory import free_on, room_for_process
from dlnb.profiler.capture.model_calls import ModelCalls
from dlnb.profiler.memory import roots, snapshot, summary
from dlnb.profiler.memory.growth import Growth
from dlnb.profiler.memory.summary import Summary
from dlnb.profiler.source.frames import from_users_code, stack
from dlnb.profiler.torch_internals import NEW_STATE

Describe = Callable[[str, int], list[str]]

_FIRST, _PAUSE = 0.2, 0.4  # Seconds until the first snapshot, and the fewest between two.
_LONGEST_PAUSE = 20.0
_ALLOWANCE, _SHARE = 0.1, 0.002  # Snapshots may take these seconds, and beyond them this share of the loop's time.
_PATIENCE = 0.15  # Seconds to wait for a forward pass to end, before the watching thread looks by itself.


class LoopMemory:
    """A snapshot is best taken in the loop's own thread, after a forward pass. Only that sees graphs and gradients."""

    def __init__(
        self, calls: ModelCalls, now: Callable[[], float], seen: Iterable[tuple[str, int]], describe: Describe
    ) -> None:
        self._calls, self._now, self._seen, self._describe = calls, now, seen, describe
        self._start = now()
        self._due, self._spent = self._start + _FIRST, 0.0
        self._growth = {is_paused: Growth() for is_paused in (False, True)}
        self._has_paused = False
        self.values: dict[str, Any] = {}

    def hurry(self) -> None:
        self._due = min(self._due, self._now())

    def close(self) -> None:
        self._due = float("inf")
        with contextlib.suppress(ValueError):
            self._calls.jobs.remove(self._look_paused)

    def look_if_due(self, now: float, frames: list[FrameType]) -> None:
        if now < self._due or any(frame.f_code.co_filename.startswith("<frozen importlib") for frame in frames):
            return
        if self._look_paused not in self._calls.jobs:
            self._calls.jobs.append(self._look_paused)
        elif now > self._due + _PATIENCE and not self._has_paused:
            self._look(lambda: roots.collect(frames, False, self._calls.model()))

    def _look_paused(self, output: Any) -> None:
        self._has_paused = True
        self._look(lambda: _paused(from_users_code(stack(sys._getframe(3))), self._calls, output))

    def _look(self, collect: Callable[[], roots.Roots]) -> None:
        now, start = self._now(), thread_time()
        self._due = float("inf")
        try:
            found = snapshot.take(start_from := collect(), snapshot.QUICK)
            described = Summary(found, start_from, list(self._seen), self._describe)
            growing = self._growth[self._has_paused].add(now, found, described.growing_row)
            self.values = {"memory": described.values() | {"time": round(now, 4)}, "growing": growing}
        except Exception as error:  # The user's loop must go on.
            self.values = self.values | {"no_snapshot": one_line(error)}
        self._spent += (cost := thread_time() - start)
        age = now - self._start
        pause = age / 8 if self._growth[self._has_paused].has_risen else min(age, _LONGEST_PAUSE)
        self._due = self._now() + max(_PAUSE, pause, cost / _SHARE * (self._spent > _ALLOWANCE + _SHARE * age))


def explain_out_of_memory(
    error: BaseException, frames: list[FrameType], calls: ModelCalls, seen: list[tuple[str, int]], describe: Describe
) -> dict[str, Any]:
    values: dict[str, Any] = {"holders": [], "model": "", "layer": "", "has_optimizer": True}
    try:
        found = snapshot.take(start_from := _paused(frames, calls, None), snapshot.THOROUGH)
        values = (described := Summary(found, start_from, seen, describe)).values()
        described.lines_that_add(values["holders"])
    except Exception as failure:  # Looking needs some memory too.
        values["no_snapshot"] = one_line(failure)
    device = summary.device_of(error, values["holders"])
    values["holders"] = [row for row in values["holders"] if row["device"] == device]
    values["is_state_unfinished"] = any(frame.f_code.co_name == NEW_STATE for frame in frames)
    return values | {"device": device, "asked": summary.bytes_asked_for(error), "batch": calls.batch()} | _room(device)


def _paused(frames: list[FrameType], calls: ModelCalls, output: Any) -> roots.Roots:
    found = roots.collect(frames, True, calls.model(), output)
    found.first_node, found.is_paused = calls.first_node, not calls.has_backward_threads
    return found


def _room(device: str) -> dict[str, int]:
    if device == snapshot.HOST:
        return {"free": room_for_process()}
    with contextlib.suppress(
        Exception
    ):  # It may not be a device of CUDA, which also stops answering after some errors.
        torch = sys.modules["torch"]
        free, total = torch.cuda.mem_get_info(device)
        return {"free": free_on(torch.device(device)), "others": total - free - torch.cuda.memory_reserved(device)}
    return {}
