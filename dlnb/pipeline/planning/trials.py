"""Runs the model on a few rows as training would, within the budget, so that the planner can watch it."""

import math
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from dlnb.machine.memory import is_out_of_memory
from dlnb.pipeline.common.devices import CPU, all_tensors
from dlnb.pipeline.common.trees import tensors
from dlnb.pipeline.data.batch import Batch
from dlnb.pipeline.memory.budget import RESOLUTION, Budget, return_free_memory
from dlnb.pipeline.memory.guard import MemoryGuard, Overflow
from dlnb.pipeline.model.index_check import checking_indices
from dlnb.pipeline.model.sandbox import WriteGuard, sandboxed
from dlnb.pipeline.offload.streaming import Streaming
from dlnb.pipeline.optim.train_state import TrainState
from dlnb.pipeline.rng import per_thread
from dlnb.pipeline.rng.chunk_generators import Seeds
from dlnb.pipeline.runtime.batch_pass import Observer, Pass
from dlnb.pipeline.runtime.chunk_threads import ChunkThreads
from dlnb.pipeline.runtime.layout import Layout, Needs, RunAgain
from dlnb.pipeline.runtime.timeline import Timeline
from dlnb.pipeline.split.blocks import Blocks, Values

T = TypeVar("T")
# A trial that fills more of its room than this turns to recomputation. The guard doesn't see slices of logits.
_WITHOUT_RECOMPUTING = 0.7


class TooManyRows(Exception):
    """A trial doesn't fit in memory, even with every block recomputed."""

    def __init__(self, rows: int, needed: float | None) -> None:
        super().__init__(rows, needed)
        self.rows = rows
        self.needed = needed  # The bytes that it needs at least, if that is known.


@dataclass
class Trials:
    train_state: TrainState
    blocks: Blocks
    precision: torch.dtype | None
    budget: Budget
    needs: Needs
    when: str  # For errors.
    logit_bytes: int
    streaming: Streaming | None  # If the plan offloads.

    def __post_init__(self) -> None:
        self._recomputes_from = (
            0 if self.streaming else math.inf
        )  # Trials with at least this many rows have to recompute.

    @property
    def offloaded(self) -> dict[torch.Tensor, torch.device]:
        return self.streaming.tiers.weights if self.streaming else {}

    def room(self, with_gradients: bool = False) -> float:
        """The bytes of RAM for a trial's activations. A GPU raises an error of its own."""
        weights = self.train_state.weights.values()
        if any(self.offloaded.get(weight, weight.device).type == "cuda" for weight in weights):
            return math.inf
        trained = [weight for weight in weights if weight.requires_grad]
        gradients = sum(weight.nbytes for weight in trained if with_gradients and weight not in self.offloaded)
        gradients += (1 if self.streaming else 2) * max((weight.nbytes for weight in trained), default=0)
        return max(RESOLUTION / 4, self.budget.room_beside(self.budget.held_on(CPU) + gradients))

    def attempt(self, rows: int, work: Callable[["Trial"], T], keeps_gradients: bool = False) -> T:
        """Returns `work(trial)`, and undoes what that did to the model. It may have to call `work` more than once."""
        if self.streaming:
            self.streaming.updates.finish()
        while True:
            room, needed = (
                self.room(keeps_gradients) * (1 if rows >= self._recomputes_from else _WITHOUT_RECOMPUTING),
                None,
            )
            try:
                with ExitStack() as stack:
                    stack.enter_context(per_thread.apart())
                    write_guard = stack.enter_context(sandboxed(*self.train_state.modules))
                    stack.callback((threads := ChunkThreads()).close)
                    stack.enter_context(torch.enable_grad())
                    return work(Trial(self, rows >= self._recomputes_from, room, write_guard, threads))
            except RunAgain:
                continue
            except Overflow as error:
                traceback.clear_frames(error.__traceback__)
                needed = error.needed + self.budget.limit() - min(room, self.budget.limit())
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                traceback.clear_frames(error.__traceback__)
            finally:
                if self.budget.memory:
                    return_free_memory()
            if rows >= self._recomputes_from:
                raise TooManyRows(rows, needed)
            self._recomputes_from = rows


@dataclass
class Trial:
    trials: Trials
    recomputes: bool
    room: float
    write_guard: WriteGuard
    threads: ChunkThreads

    def __post_init__(self) -> None:
        self.guard = MemoryGuard(self.room, all_tensors(self.trials.blocks.model))

    def inputs(self, *chunks: Batch) -> list[Values]:
        return self.trials.blocks.enter(chunks)

    def begin(
        self,
        observer: Observer | None = None,
        seeds: Seeds | None = None,
        interleave: bool = False,
        guard_writes: bool = True,
        timed: bool = False,
    ) -> Pass:
        """A pass with a stage for each block. Without `guard_writes` it is quicker, but a weight's change stays."""
        trials = self.trials
        layout = Layout.for_trial(trials.blocks, self.recomputes, interleave, trials.offloaded)
        return Pass(
            layout,
            trials.needs,
            seeds or Seeds(0, "trial", trials.needs.streams),
            self.threads,
            Timeline(layout.devices, timed),
            trials.when,
            trials.precision,
            guard=self.guard,
            write_guard=self.write_guard if guard_writes else None,
            index_check=checking_indices(layout.devices),
            observer=observer,
            logit_bytes=trials.logit_bytes,
            names_stages=False,
            streaming=trials.streaming,
        )

    @contextmanager
    def dropping_gradients(self, accumulate: bool = False) -> Iterator[None]:
        """Inside, each gradient is dropped as it arrives. With `accumulate` it is added once first, as a chunk's is."""

        def drop(weight: Any) -> None:
            if accumulate and weight.grad is not None:
                weight.grad.add_(weight.grad)
            weight.grad = None

        weights = [weight for weight in self.trials.train_state.weights.values() if weight.requires_grad]
        with ExitStack() as stack:
            for weight in weights:
                stack.callback(weight.register_post_accumulate_grad_hook(drop).remove)
            yield


def from_outputs(output: Any) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """Starts a backward pass at all of the model's outputs, so that the user's loss isn't called."""
    roots = [tensor for tensor in tensors(output) if tensor.requires_grad]
    return roots, list(map(torch.ones_like, roots))
