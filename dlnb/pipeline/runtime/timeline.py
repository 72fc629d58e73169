"""Records when each stage worked during a step."""

import time
from collections.abc import Sequence
from typing import Any

import torch

from dlnb.core.events import Span
from dlnb.pipeline.common.devices import synchronize


class Timeline:
    """On CUDA the host runs ahead of the device, so times are events on the stage's stream."""

    def __init__(self, devices: Sequence[torch.device], enabled: bool) -> None:
        self._devices, self._enabled = devices, enabled
        self._marks: list[tuple[int, str, int, Any, Any]] = []
        if enabled:
            synchronize(devices)
        self._origins = [self.now(stage) for stage in range(len(devices))]

    def now(self, stage: int) -> Any:
        if not self._enabled or self._devices[stage].type != "cuda":
            return time.perf_counter()
        return torch.cuda.current_stream(self._devices[stage]).record_event(torch.cuda.Event(enable_timing=True))

    def add(self, stage: int, action: str, chunk: int, start: Any) -> None:
        if self._enabled:
            self._marks.append((stage, action, chunk, start, self.now(stage)))

    def spans(self) -> tuple[Span, ...]:
        if self._enabled:
            synchronize(self._devices)
        return tuple(
            Span(stage, action, chunk, self._seconds(stage, start), self._seconds(stage, end))
            for stage, action, chunk, start, end in self._marks
        )

    def _seconds(self, stage: int, mark: Any) -> float:
        origin = self._origins[stage]
        return float(mark - origin if isinstance(mark, float) else origin.elapsed_time(mark) / 1000)
