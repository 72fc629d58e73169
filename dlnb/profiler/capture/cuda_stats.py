"""Reads torch's GPU memory, times phases on the GPU and counts syncs, without waiting for a GPU or starting CUDA."""

import contextlib
import itertools
import sys
import warnings
from collections import Counter, deque
from collections.abc import Iterator
from linecache import getline
from types import FrameType
from typing import Any

from dlnb.profiler.store.records import Steps

_MARKS = 256  # The most CUDA events in one step. A step that needs more keeps the host's times.
_PENDING = 64  # The most steps that may wait for the GPU to finish them.
_SYNC = "called a synchronizing CUDA operation"


def started() -> Any:
    """`torch.cuda` if CUDA is initialised, or else None."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return cuda if hasattr(cuda, "is_initialized") and cuda.is_initialized() else None  # type: ignore[union-attr]


def uuids() -> list[str]:
    cuda = started()
    return [str(cuda.get_device_properties(number).uuid) for number in range(cuda.device_count())] if cuda else []


def memory(number: int) -> dict[str, float]:
    stats = started().memory_stats_as_nested_dict(number)
    return {name: stats[f"{name}_bytes"]["all"]["current"] if stats else 0 for name in ("allocated", "reserved")}


class GpuTimer:
    """Times phases with CUDA events. The host only queues the GPU's work, so the host's times say little."""

    def __init__(self, cuda: Any) -> None:
        self._cuda, self._device = cuda, cuda.current_device()
        self._spare: list[Any] = []
        self._marks: list[tuple[int, Any]] = []  # Each event, with the phase that it ends. The first begins the step.
        self._is_complete = False  # Whether the events cover all of the current step.
        self._pending: deque[tuple[Steps, list[tuple[int, Any]]]] = deque()

    def mark(self, ended: int) -> None:
        cuda = self._cuda
        if len(self._marks) >= _MARKS or cuda.current_device() != self._device or cuda.is_current_stream_capturing():
            self._is_complete = False
            return
        event = self._spare.pop() if self._spare else cuda.Event(enable_timing=True)
        event.record()
        self._marks.append((ended, event))

    def end(self, step: Steps) -> Iterator[Steps]:
        """Ends a step, and yields the steps that the GPU has finished by now."""
        marks, timed = self._marks, self._is_complete and step.steps
        self._pending.append((step, marks if timed else []))
        # A step begins where the last one ended, but nothing begins at a pause.
        self._marks, self._is_complete = (marks[-1:], len(marks) < _MARKS) if step.steps and marks else ([], False)
        if not self._cuda.is_current_stream_capturing():
            yield from self.finished(_PENDING)

    def finished(self, keep: int) -> Iterator[Steps]:
        """Yields finished steps. If more than `keep` are unfinished, yields the oldest too, with the host's times."""
        while self._pending:
            step, marks = self._pending[0]
            ready = len(marks) > 1 and all(event.query() for _, event in reversed(marks))
            if len(marks) > 1 and not ready and len(self._pending) <= keep:
                return
            self._pending.popleft()
            yield self._on_device(step, marks) if ready else step

    def _on_device(self, step: Steps, marks: list[tuple[int, Any]]) -> Steps:
        phases = [0.0] * len(step.phases)
        for (_, before), (phase, after) in itertools.pairwise(marks):
            phases[phase] += max(0.0, before.elapsed_time(after)) / 1000
        self._spare += [event for _, event in marks[:-1]]
        aside = min(step.aside, sum(phases))
        return step._replace(phases=tuple(phases), aside=aside, longest=(sum(phases) - aside) / step.steps)


@contextlib.contextmanager
def counting_syncs(cuda: Any, lines: Counter[tuple[str, str]]) -> Iterator[None]:
    """Makes torch warn whenever the host waits for the GPU, and counts the warnings by the user's line of code."""
    if cuda.get_sync_debug_mode():  # The user has turned these warnings on, and must get them.
        yield
        return
    shown = warnings.showwarning

    def show(message: Any, *args: Any, **keywords: Any) -> None:
        if _SYNC not in str(message):
            return shown(message, *args, **keywords)
        frame: FrameType | None = sys._getframe(1)
        while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("warnings", "_py_warnings", "torch"):
            frame = frame.f_back
        if frame and not frame.f_globals.get("__name__", "").startswith("dlnb."):
            name, line, path = frame.f_globals.get("__name__"), frame.f_lineno, frame.f_code.co_filename
            lines[f"line {line}" + ("" if name == "__main__" else f" of {name}"), getline(path, line).strip()] += 1
        return None

    warnings.filterwarnings("always", f".*{_SYNC}")
    ours = warnings.filters[0]
    warnings.showwarning = show
    try:
        _set_mode(cuda, 1)
        yield
    finally:
        _set_mode(cuda, 0)
        if warnings.showwarning is show:
            warnings.showwarning = shown
        with contextlib.suppress(ValueError):
            warnings.filters.remove(ours)  # type: ignore[attr-defined]


def _set_mode(cuda: Any, mode: int) -> None:
    with warnings.catch_warnings(action="ignore"):  # torch warns that this mode is a prototype.
        cuda.set_sync_debug_mode(mode)
