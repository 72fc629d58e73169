"""What the chunks of one pass over a batch share."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from dlnb.pipeline.memory.guard import MemoryGuard
from dlnb.pipeline.model.batchnorm import Statistics
from dlnb.pipeline.offload.streaming import Stream, Streaming
from dlnb.pipeline.plans import schedule
from dlnb.pipeline.plans.schedule import Task
from dlnb.pipeline.rng.chunk_generators import Seeds
from dlnb.pipeline.runtime.between_devices import TiedWeights
from dlnb.pipeline.runtime.chunk_threads import ChunkThreads
from dlnb.pipeline.runtime.device_copies import DeviceCopier
from dlnb.pipeline.runtime.late_weight_gradients import Sums, Work
from dlnb.pipeline.runtime.layout import Layout, Needs
from dlnb.pipeline.runtime.recompute import Comparison
from dlnb.pipeline.runtime.timeline import Timeline
from dlnb.pipeline.split.blocks import Block


class Observer(Protocol):
    def __call__(self, block: Block, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls `function`, which runs `block`, and watches it."""


@dataclass
class Pass:
    layout: Layout
    needs: Needs
    seeds: Seeds
    threads: ChunkThreads
    timeline: Timeline
    when: str  # For errors: "at step 7".
    precision: torch.dtype | None = None
    statistics: Statistics | None = None  # If BatchNorm's statistics are updated after the pass.
    guard: MemoryGuard | None = None
    write_guard: AbstractContextManager[Any] | None = None
    index_check: AbstractContextManager[Any] | None = None
    overlaps: bool = True  # Chunks may be in the model at once, as far as the caller knows.
    observer: Observer | None = None
    users_backward: bool = False  # The caller runs the backward pass, so no marker is needed and nothing can run again.
    logit_bytes: int = 0  # If not 0, a language model's logits are computed in slices of this size.
    names_stages: bool = True  # An error says in which stage it was raised.
    copier: DeviceCopier = field(default_factory=lambda: DeviceCopier(()))
    streaming: Streaming | None = None  # If the plan offloads.

    def __post_init__(self) -> None:
        self.tied = TiedWeights(as_leaves=not (self.users_backward or self.needs.inner_gradients))
        self.has_lazy_logits = False
        self.comparisons: list[Comparison] = []
        self.postponed: dict[Task, list[Work]] = {}  # The work of each "weights" task.
        # For each stage, since two stages may call the same layer, and their threads must not add to one sum.
        self.late_sums: list[Sums] = [{} for _ in self.layout.devices]
        self.stream = self._stream(self.streaming) if self.streaming else None

    def _stream(self, streaming: Streaming) -> Stream:
        layout, plan = self.layout, self.layout.plan
        devices = list(map(layout.device_of, layout.blocks.items))
        # In one lane only one block runs at a time, however many stages there are.
        stages = layout.stage_of if plan.lanes > 1 else list(map(devices.index, devices))
        holds_gradients = plan.schedule == schedule.BREADTH_FIRST and plan.chunks > 1
        return Stream(streaming, layout.blocks.items, stages, devices, holds_gradients)
