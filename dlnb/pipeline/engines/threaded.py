"""The engine that runs the user's own model in this process. It changes its plan when a batch doesn't fit."""

import math
import traceback
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from dlnb.core.errors import BadValue, NotFinite
from dlnb.core.events import Validated
from dlnb.core.units import format_size
from dlnb.machine.memory import is_out_of_memory
from dlnb.pipeline.common import autograd_graphs
from dlnb.pipeline.common.devices import CPU, all_tensors, synchronize
from dlnb.pipeline.common.trees import tensors
from dlnb.pipeline.data.batch import Batch
from dlnb.pipeline.engines.base import Engine, Numerics, StepResult
from dlnb.pipeline.engines.passes import LossUsesLayers, NewBranch, Passes, Rewind
from dlnb.pipeline.memory.batch_sizes import FittingSizes
from dlnb.pipeline.memory.guard import MemoryGuard, Overflow
from dlnb.pipeline.optim.train_state import TrainState
from dlnb.pipeline.optim.update import Updater
from dlnb.pipeline.planning import explain
from dlnb.pipeline.planning.explain import TooLarge
from dlnb.pipeline.planning.planner import ChosenPlan
from dlnb.pipeline.planning.trials import TooManyRows
from dlnb.pipeline.runtime.chunk_threads import ChunkThreads
from dlnb.pipeline.runtime.evaluate import Evaluator
from dlnb.pipeline.runtime.layout import RunAgain
from dlnb.pipeline.runtime.timeline import Timeline

_WATCHED_STEPS = 2  # Of each plan. The second is the first that has the optimizer's state.
_MOST_SURPRISES = 3  # After these, every pass is careful, which is quicker than running each twice.
_AMPLE = 2  # If the activations fit this many times, the allocator's habits can't matter.


class ThreadsEngine(Engine):
    def __init__(self, train_state: TrainState, choice: ChosenPlan, numerics: Numerics) -> None:
        self._threads, self._budget = ChunkThreads(), choice.planner.budget
        super().__init__(train_state, choice, numerics)
        self._trained = self._trained_weights()
        self._shown: tuple[int, ...] = ()
        self._is_stateful = True  # The model's attributes may change in a step.

    def _adopt(self, choice: ChosenPlan) -> None:
        super()._adopt(choice)
        choice.planner.place(choice)
        self._updater = self._new_updater({weight: name for name, weight in self._train_state.weights.items()})
        self._passes = Passes(self._train_state, choice, self._numerics, self._threads)
        layout, self._kept = self._passes.layout, set(choice.needs.kept)
        self._is_spread = layout.several_devices or choice.planner.placement.moved
        self._on_cpu = all(device.type == "cpu" for device in layout.devices)
        self._sizes, self._val_sizes, self._val_chunks = FittingSizes(), FittingSizes(), choice.plan.chunks
        self._is_planned_for_next, self._steps_to_watch = bool(choice.spare), _WATCHED_STEPS
        self._is_tight = self._on_cpu and 0 < choice.spare < _AMPLE

    def _new_updater(self, names: dict[Tensor, str]) -> Updater:
        return Updater(self._train_state.optimizer, names, self._numerics.clip, self._numerics.scale)

    def gradients(self, batch: Batch, step: int, timed: bool) -> StepResult:
        scale = self._numerics.scale
        with self.within_budget():
            loss, timeline = self._complete(batch, step, timed, scale.value if scale else 1.0)
            try:
                if not math.isfinite(loss):
                    raise NotFinite(f"The loss is {loss} at step {step}.")
                # Under breadth-first, the passes have a stage for each block.
                spans = tuple(span._replace(stage=min(span.stage, self._plan.stages - 1)) for span in timeline.spans())
                return StepResult(loss, self._updater.prepare(step), spans, self._updater.norm)
            except BaseException:
                self._rewind()
                raise

    def update(self) -> None:
        with self.within_budget():
            self._budget.before_update()
            self._updater.apply()
        self._steps_to_watch -= 1

    def dry_run(self, batch: Batch, scale: float) -> float:
        loss = self._complete(batch, 0, False, scale)[0]
        synchronize(self._passes.layout.devices)
        return loss

    def evaluate(self, batches: Iterable[Batch], step: int, metrics: dict[str, Any]) -> Validated:
        evaluator = Evaluator(self._objective, metrics, self._passes.layout.devices[-1], step)
        with self._evaluating():
            for number, batch in enumerate(batches):
                with self.within_budget():
                    while not self._evaluate(evaluator, batch, number, bool(metrics)):
                        pass
        return evaluator.result()

    def memory(self) -> tuple[int, ...]:
        forecast = self._plan.forecast
        self._shown = self._budget.peaks(
            list(map(torch.device, self._plan.devices)), forecast.memory if forecast else [1]
        )
        return self._shown

    def has_new_peak(self) -> bool:
        return self._steps_to_watch >= 0 or self._budget.peak() > 1.01 * sum(self._shown)

    def weights(self, without: Iterable[str] = ()) -> dict[str, Any]:
        copies = super().weights(without)
        self._budget.copies = self._budget.copies * bool(without) + autograd_graphs.size(tensors(copies))
        return copies

    def abandon(self) -> None:
        self._threads.abandon()

    def close(self, keep_gradients: bool = False) -> None:
        self._threads.close()
        if not keep_gradients:
            self._train_state.drop_gradients()

    def within_budget(self) -> AbstractContextManager[None]:
        is_watched = self._steps_to_watch > 0 or self._is_tight or (self._on_cpu and bool(self._budget.memory))
        return self._budget.counting(watch=True) if is_watched else nullcontext()

    def _complete(self, batch: Batch, step: int, timed: bool, scale: float) -> tuple[float, Timeline]:
        """Runs the step's passes until one succeeds. Step 0 is a dry run. If this raises, the model is as it was."""
        left_train_mode = False
        while True:
            guard = self._prepare(batch, step) if step else None
            needs, timeline = self._choice.needs, Timeline(self._passes.layout.devices, timed)
            self._rewind = rewind = self._passes.remember(needs.careful or bool(guard) or self._is_stateful)
            try:
                loss = self._attempt(batch, step, timeline, scale, guard, rewind)
                if not step or self._train_state.model.training or left_train_mode:
                    break
                left_train_mode = True
                rewind()
                continue
            except BaseException as error:
                rewind()
                if not (isinstance(error, RunAgain | NewBranch | LossUsesLayers | Overflow) or is_out_of_memory(error)):
                    raise
                traceback.clear_frames(error.__traceback__)  # They hold activations.
                failure = error
            self._recover(failure, batch, step)
        if step:
            needs.careful, self._is_stateful = needs.surprises > _MOST_SURPRISES, rewind.sees_changes()
            self._objective = self._passes.objective
        if guard:
            spare = guard.room / (guard.peak or 1)
            self._sizes.add(batch.raw, batch.rows, 1, spare / _AMPLE)
            self._is_tight |= spare < _AMPLE
        return loss, timeline

    def _attempt(
        self, batch: Batch, step: int, timeline: Timeline, scale: float, guard: MemoryGuard | None, rewind: Rewind
    ) -> float:
        self._passes.guard = guard
        self._passes.shapes = self._chunk_check.shapes if self._chunk_check and step else None

        def attempt(chunks: list[Batch], weights: list[float] | None) -> tuple[float, list[float] | None]:
            if weights is not None or not step:  # `_prepare` has not done it.
                self._train_state.drop_gradients()
            return self._passes.train(batch, chunks, weights, step, timeline, scale)

        return self._with_verified_weights(batch, attempt, rewind)

    def _prepare(self, batch: Batch, step: int) -> MemoryGuard | None:
        """Makes sure that the plan suits this batch. For the plain loop that is found out in the step, by a guard."""
        self._keep_training()
        self._train_state.drop_gradients()
        if self._trained != (trained := self._trained_weights()):
            self._trained, matters = (
                trained,
                self._budget.memory or self._budget.held_on(CPU) > self._budget.limit() / 100,
            )
            if self._plan.offload or (self._on_cpu and (matters or self._is_tight or self._plan.is_plain_loop)):
                self._sizes = FittingSizes()
                self._change_plan(batch, step, "other weights are trained", untried=True)
        is_sure = not self._on_cpu or self._is_planned_for_next  # A GPU raises an error if it runs out.
        if not (is_sure or self._sizes.include(batch.raw, batch.rows, self._plan.chunks)):
            if self._plan.is_plain_loop:
                return self._guard(self._choice.fixed_bytes)
            self._change_plan(batch, step)
        if self._is_planned_for_next:
            self._sizes.add(batch.raw, batch.rows, self._plan.chunks, self._choice.spare)
            self._is_planned_for_next = False
        self._recheck_chunks(batch, step)
        return None

    def _trained_weights(self) -> list[bool]:
        return [weight.requires_grad for weight in self._train_state.weights.values()]

    def _guard(self, fixed_bytes: float) -> MemoryGuard:
        self._budget.measure_overhead()
        return MemoryGuard(self._budget.room_beside(fixed_bytes), all_tensors(self._train_state.model))

    def _recover(self, failure: BaseException, batch: Batch, step: int) -> None:
        """Changes whatever made the pass fail, or raises an error."""
        self._train_state.drop_gradients()
        if isinstance(failure, NewBranch):
            assert self._chunk_check
            rows = failure.chunk if failure.chunk.rows >= 2 * self._min_rows else batch
            self._chunk_check.at_branch(rows, step, failure.seeds)
        elif isinstance(failure, LossUsesLayers):
            if self._choice.chunks_given or not self._choice.one_chunk_fits:
                raise BadValue(f"A batch can't be cut into chunks: {failure}. Use `chunks=1`.") from None
            self._change_plan(batch, step, str(failure), chunks=1)
        elif isinstance(failure, Overflow):
            self._change_plan(batch, step)
        elif not isinstance(failure, RunAgain):
            if not step:
                raise failure
            try:
                self._change_plan(batch, step, ran_out=True)
            except TooLarge:
                raise failure from None
        elif newly_kept := [why for index, why in self._choice.needs.kept.items() if index not in self._kept]:
            self._kept = set(self._choice.needs.kept)
            if self._is_tight and step:
                self._change_plan(batch, step, newly_kept[0])
            else:
                self.notes.append(explain.kept(newly_kept[0]))

    def _change_plan(self, batch: Batch, step: int, because: str = "the batch needs more memory", **how: Any) -> None:
        try:
            choice = self._choice.planner.again(self._choice, batch, step, **how)
        except TooLarge as error:
            if step > 1:
                error.args = (f"{error} That is for the batch of step {step:,}. {self.outcome(step - 1)}",)
            raise
        old, new = ((plan, plan.segments, plan.offload) for plan in (self._plan, choice.plan))
        sizes = self._sizes if old == new else None
        self._adopt(choice)
        self._sizes = sizes or self._sizes
        self.new_plan = choice.plan, because

    def _evaluate(self, evaluator: Evaluator, batch: Batch, number: int, has_metrics: bool) -> bool:
        """Returns False if the batch has to run again, since it needed more room."""
        chunks, guard, added = self._validation_chunks(batch, self._val_chunks), None, evaluator.parts
        if self._on_cpu and not self._val_sizes.include(batch.raw, batch.rows, len(chunks)):
            guard = self._guard(self._budget.held_on(CPU))
            guard.in_backward = 1  # No backward pass follows, but a softmax of the result may.
        self._passes.guard = guard
        try:
            self._passes.evaluate(evaluator, batch, chunks, number, has_metrics)
        except BaseException as error:
            if evaluator.parts > added or not (isinstance(error, RunAgain | Overflow) or is_out_of_memory(error)):
                if isinstance(error, Overflow):
                    raise self._too_large_to_validate(error, "") from None
                raise
            traceback.clear_frames(error.__traceback__)
            if not isinstance(error, RunAgain):
                self._make_room(error, batch, len(chunks))
            return False
        if guard:
            self._val_sizes.add(batch.raw, batch.rows, len(chunks), guard.room / (guard.peak or 1))
        return True

    def _make_room(self, error: BaseException, batch: Batch, chunks: int) -> None:
        """Drops the last step's gradients, which callbacks may read until then, or else validates in more chunks."""
        if any(weight.grad is not None for weight in self._train_state.weights.values()):
            self._train_state.drop_gradients()
            return
        reason = ""
        if chunks == 1 and batch.cuttable:
            check = self._choice.chunk_check
            check.objective = self._objective
            try:
                verdict = check.compare(batch)
            except TooManyRows:
                verdict = None
            reason = verdict.difference if verdict else "they can't be compared with a whole batch"
            self._min_rows = check.min_rows
        if reason or len(self._validation_chunks(batch, 2 * chunks)) == chunks:
            raise self._too_large_to_validate(error, reason) if isinstance(error, Overflow) else error from None
        self._val_chunks = 2 * chunks

    def _too_large_to_validate(self, error: Overflow, reason: str) -> TooLarge:
        needed = format_size(int(error.needed) + self._budget.held_on(CPU), up=True)
        why = f" Chunks can't help, because {reason}." if reason else ""
        return TooLarge(f"A batch of `val` needs at least {needed}.{why} Use smaller batches there, or more `memory`.")
