"""The engine that runs stages in threads of this process, on the user's own model."""

import itertools
import math
from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from dlnb.core.errors import NotFinite
from dlnb.core.events import Validated
from dlnb.pipeline.common import autograd_graphs
from dlnb.pipeline.common.devices import Placement, state_tensors, synchronize
from dlnb.pipeline.data.batch import Batch
from dlnb.pipeline.engines.base import Engine, Numerics, StepResult
from dlnb.pipeline.model import attributes, hooks
from dlnb.pipeline.model.batchnorm import Statistics
from dlnb.pipeline.model.buffers import Buffers
from dlnb.pipeline.optim.train_state import TrainState
from dlnb.pipeline.optim.update import Updater
from dlnb.pipeline.planning.planner import ChosenPlan
from dlnb.pipeline.runtime.device_copies import DeviceCopier
from dlnb.pipeline.runtime.evaluate import Evaluator, eval_targets, loss_with_rng
from dlnb.pipeline.runtime.forward_backward import Forward, LossTargets, StepContext, Training
from dlnb.pipeline.runtime.stage import Stage, StageContext
from dlnb.pipeline.runtime.stage_threads import StageThreads
from dlnb.pipeline.runtime.tied_weights import TiedWeights
from dlnb.pipeline.runtime.timeline import Timeline


class ThreadsEngine(Engine):
    def __init__(self, train_state: TrainState, choice: ChosenPlan, numerics: Numerics, placement: Placement) -> None:
        super().__init__(train_state, choice, numerics)
        self._devices = [torch.device(name) for name in choice.plan.devices]
        self._groups = groups = choice.blocks.by_stage(choice.plan.balance)
        assignment = [(block.module, d) for blocks, d in zip(groups, self._devices, strict=True) for block in blocks]
        placement.place(assignment + [(loss, self._devices[-1]) for loss in train_state.modules[1:]])
        self._tied_weights = TiedWeights(groups, self._devices)
        self._threads, self._copier = StageThreads(self._devices[: choice.plan.lanes]), DeviceCopier(self._devices)
        statistics = Statistics(train_state.model)
        self._context = StageContext(
            self._rng, numerics.precision, statistics, choice.behaviour.buffer_writers, self._threads.check
        )
        self._with_buffers = [part for module in train_state.modules for part in module.modules() if part._buffers]
        names = {weight: name for name, weight in train_state.weights.items()}
        self._updater = Updater(train_state.optimizer, names, numerics.clip, numerics.scale)
        self._peaks: list[int] = []
        self._has_counters = bool(choice.behaviour.counting or choice.behaviour.stateful_loss)

    def gradients(self, batch: Batch, step: int, timed: bool) -> StepResult:
        buffers, scale = Buffers(self._with_buffers), self._numerics.scale
        rewind_counters = attributes.keep_counters(self._train_state.modules if self._has_counters else ())
        try:
            for attempt in itertools.count():
                self._keep_training()
                self._recheck_chunks(batch, step)
                before = self._rng.fingerprint(self._devices)
                timeline = Timeline(self._devices, timed)
                loss = self._backpropagate(batch, step, timeline, buffers, scale.value if scale else 1.0)
                if self._rng.fingerprint(self._devices) != before:
                    # A block used a global generator, so the step is run again, repeatably.
                    self._rng.give_private_generators()
                elif self._train_state.model.training or attempt:
                    break
                buffers.restore()
                rewind_counters()
            if not math.isfinite(loss):
                raise NotFinite(f"The loss is {loss} at step {step}.")
            return StepResult(loss, self._updater.prepare(step), timeline.spans())
        except BaseException:
            buffers.restore()
            rewind_counters()
            raise

    def update(self) -> None:
        self._updater.apply()

    def dry_run(self, batch: Batch, scale: float, constant_rng: bool = True) -> float:
        peaks, self._peaks, self._rng.constant_rng = self._peaks, [0], constant_rng  # Only real steps record memory.
        try:
            loss = self._backpropagate(batch, 0, Timeline(self._devices, False), Buffers(self._with_buffers), scale)
            synchronize(self._devices)
            return loss
        finally:
            self._peaks, self._rng.constant_rng = peaks, False

    def evaluate(self, batches: Iterable[Batch], step: int, metrics: dict[str, Any]) -> Validated:
        evaluator = Evaluator(self._objective, metrics, self._devices[-1], step)
        with self._evaluating():
            for number, batch in enumerate(batches):
                chunks, key = self._validation_chunks(batch), ("val", number)
                context = self._step_context(key, Timeline(self._devices, False), evaluator.when)
                targets = eval_targets(self._objective, batch, chunks, bool(metrics))
                evaluator.add(Forward(context, self._blocks.enter(chunks)), targets, self._context, key)
        return evaluator.result()

    def memory(self) -> tuple[int, ...]:
        found, earlier = [], set[Tensor]()
        for blocks, peak, device in zip(self._groups, self._peaks, self._devices, strict=True):
            held = {tensor for block in blocks for tensor in block.tensors}
            own = held - earlier
            gradients = [tensor.grad for tensor in held if tensor.grad is not None]
            copies = [tensor for tensor in held & earlier if tensor.device != device]
            state = state_tensors(self._train_state.optimizer, own)
            found.append(peak + autograd_graphs.size([*own, *copies, *gradients, *state]))
            earlier |= held
        return tuple(found)

    def abandon(self) -> None:
        self._threads.abandon()

    def close(self, keep_gradients: bool = False) -> None:
        self._threads.close()
        if not keep_gradients:
            self._train_state.drop_gradients()

    def _step_context(self, key: object, timeline: Timeline, when: str, record_memory: bool = False) -> StepContext:
        parts = zip(self._tied_weights.blocks_by_stage(), self._devices, self._plan.segments, strict=True)
        stages = [Stage(blocks, device, self._context, key, sizes, record_memory) for blocks, device, sizes in parts]
        return StepContext(self._plan, stages, self._threads, self._copier, timeline, when)

    def _backpropagate(self, batch: Batch, step: int, timeline: Timeline, buffers: Buffers, scale: float) -> float:
        key, when = self._numerics.earlier_steps + step, f"at step {step}" if step else "in `check`"
        loss = loss_with_rng(self._objective, self._context, self._devices[-1], key)

        def attempt(chunks: list[Batch], weights: list[float] | None) -> tuple[float, list[float] | None]:
            self._train_state.drop_gradients()
            inputs, targets = self._blocks.enter(chunks), LossTargets.of(self._objective, batch, chunks, weights)
            # Unless each BatchNorm runs once, as the user's own layer, its statistics are updated after the passes.
            defer = len(chunks) > 1 or self._plan.recompute == "always" or self._tied_weights or self._blocks.traced
            with self._context.statistics.deferred() if defer else nullcontext():
                context = self._step_context(key, timeline, when, record_memory=not self._peaks)
                training = Training(context, inputs, targets, scale)
                value = training.run(loss, buffers.restore)
            self._tied_weights.add_gradients()
            self._peaks = self._peaks or [stage.peak for stage in context.stages]
            return value, targets.correction(training.terms)

        with hooks.deferred(self._train_state.weights.values()):
            return self._with_verified_weights(batch, attempt, buffers.restore)
