"""The training loop: decides when to step, validate, save and stop."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from dlnb.core.broadcast import StepTimes, publish
from dlnb.core.errors import BadValue, Error, NotFinite, WriteFailed
from dlnb.core.events import Emit, Noted, Saved, Stepped, Timed, Validated, Weighed
from dlnb.core.interrupts import Interrupts
from dlnb.core.units import plural
from dlnb.pipeline.checkpoints import save_checks
from dlnb.pipeline.checkpoints.save_load import CheckpointFolder
from dlnb.pipeline.common.error_notes import located
from dlnb.pipeline.data.batch import Batch
from dlnb.pipeline.data.feed import Feed
from dlnb.pipeline.engines.base import Engine
from dlnb.pipeline.metrics.best import Best
from dlnb.pipeline.optim import lr_scheduling
from dlnb.pipeline.optim.lr_scheduling import LrScheduling
from dlnb.pipeline.optim.train_state import TrainState
from dlnb.pipeline.rng import per_thread
from dlnb.pipeline.run_state.callbacks import Callbacks
from dlnb.pipeline.run_state.history import History, details_of
from dlnb.pipeline.run_state.layer_state import LayerState
from dlnb.pipeline.training import divergence
from dlnb.pipeline.training.intervals import Intervals
from dlnb.pipeline.training.validation import Validation

_TIMELINE_EVERY = 0.5  # Seconds. Timing a step on CUDA waits for the devices.


class _Progress(NamedTuple):
    """How far the run has got. A save is skipped if this is the same as at the last save."""

    step: int
    epoch: int
    validated_step: int
    validations: int
    best: int


@dataclass(eq=False, repr=False)
class Trainer:
    """Records each validation and save once it is done, so that a resume repeats one that was cut short."""

    engine: Engine
    feed: Feed
    val: Validation | None
    intervals: Intervals
    train_state: TrainState
    scheduling: LrScheduling
    callbacks: Callbacks
    folder: CheckpointFolder | None
    layers: LayerState | None  # None unless the run saves.
    identity: dict[str, Any]  # What a checkpoint records of the run's set-up.
    # Validation and callbacks draw from these. To swap the state of the loader's would upset its threads.
    aside: per_thread.Generators | None

    def __post_init__(self) -> None:
        self.history = History()
        self.interrupts = Interrupts(self.engine.abandon)
        self.stop_asked = False
        self.run: Any = None  # The `Run` that callbacks are given.
        self.has_unsaved_steps = False  # True after a save has failed.
        self.best_restored: Validated | None = None
        self.saves_early = False  # Also save step 1 and each new best, so that a run that loses a rank can go back.
        self._validated_step = 0  # The step of the last validation that `val_every` asked for.
        self.saved = self._progress(self.feed.epoch)
        self._skipped = 0  # How many steps overflowed in fp16.
        self._mid_update = False
        self._not_finite: set[str] = set()  # Metrics that the user has been warned of.

    def state(self) -> dict[str, Any]:
        large = {"best_weights": self._best.weights if self._best else {}, "history": self.history}
        return self.identity | self.engine.state() | large | self.loop_state()

    def loop_state(self) -> dict[str, Any]:
        """The loop's own state, which is small: it has no history, best weights or engine state."""
        assert self.layers
        return {
            "best": self._best and self._best.state(),
            "result": "best" if self.earlier_best() else "weights",
            "step": self.history.step,
            "validated_step": self._validated_step,
            "position": self.feed.position(),
            "layers": self.layers.state(),
            "callbacks": self.callbacks.state(),
            **lr_scheduling.state_of(self.scheduling.scheduler),
        }

    def load(self, state: dict[str, Any]) -> None:
        """Restores everything except the position in the data, which is restored earlier, for planning."""
        assert self.layers
        self.layers.load(state["layers"])
        self.engine.load(state)
        if self.val:
            self.val.load(state)
        lr_scheduling.load_state(self.scheduling.scheduler, state)
        self.callbacks.load(state["callbacks"])
        self.history.replace_with(state["history"])
        self._validated_step, self._mid_update = state["validated_step"], False
        self.saved = self._progress(state["position"]["epoch"])

    def train(self, emit: Emit) -> str:
        """Trains to the end, and returns "finished" or "stopped". However the run ends, its progress is saved."""
        self._emit = emit
        self._began = self._validated_at = self._saved_at = self._stepped_at = time.perf_counter()
        self._loading = self._validating = 0.0  # Seconds since the last step.
        self._timed_at = -_TIMELINE_EVERY
        self._first_step = self.history.step + 1
        self._optimizer_trains = False
        self._never_finite = set(self.engine.weights_not_finite())  # A mask that is a parameter may hold inf.
        try:
            self._set_optimizer_mode(training=True)
            finished = self._loop()
            self._set_optimizer_mode(training=False)
            # `val_every` did not ask for this last validation. So a resume must not count it, nor what callbacks do
            # with it.
            due = self.val and finished and self.history.step not in self.history.validations
            metrics = self._measure(scheduled=False) if due else None
            self._save() if self.folder else self._require_finite_weights()
            if metrics is not None:
                self._run_callbacks(metrics)
        except BaseException as error:
            self._save_after_error(error)
            raise
        finally:
            if self._skipped:
                emit(Noted(f"fp16 overflowed in {plural(self._skipped, 'step')}, which changed no weights."))
        if self.interrupts.count:
            raise KeyboardInterrupt
        self._restore_best()
        return "finished" if finished else "stopped"

    @property
    def _best(self) -> Best | None:
        return self.val.best if self.val else None

    def earlier_best(self) -> Best | None:
        """The best validation, unless it is that of the latest step."""
        best, latest = self._best, self.history.validations.get(self.history.step)
        return best if best and 0 < best.step < self.history.step and not (latest and best.beaten_by(latest)) else None

    def _restore_best(self) -> None:
        if self._best and self._best.out_of_patience:
            self._emit(Noted(f"No new best in {plural(self._best.stale, 'validation')}, so the run ended."))
        if self._best and self.history.validations and not self._best.step and self._best.stale:
            self._emit(Noted(f"{self._best.goal.name} was never a number, so the model has the last weights.", True))
        if self.val and (best := self.earlier_best()):
            self.engine.load_snapshot(best.weights)
            self.best_restored = Validated(best.step, self.history.metrics_at(best.step), best.confusion)
            value = f"{best.goal.name} was {best.value:.4g}"
            self._emit(Noted(f"The model has the weights of step {best.step:,}, where {value}."))
            if late := [name for name in self.val.changed_while_frozen() if name not in best.weights]:
                why = "it is frozen, and began to change only after that step"
                self._emit(Noted(f"{late[0]} does not have its value of step {best.step:,}: {why}.", warning=True))

    def _loop(self) -> bool:
        intervals, feed = self.intervals, self.feed
        while True:
            step = self.history.step
            if intervals.val_every.due(step, time.perf_counter() - self._validated_at):
                self._validate()
            if intervals.save_every.due(step, time.perf_counter() - self._saved_at) or self._needs_early_save():
                self._save()
            if intervals.epochs is not None and feed.epoch >= intervals.epochs:
                return True
            at_limit = intervals.steps is not None and step >= intervals.steps
            # Reading ahead to find an epoch's end would take a batch from a generator that the user goes on with.
            if at_limit and (feed.done != feed.length or feed.one_shot):
                return True
            if (self.stop_asked or (self._best and self._best.out_of_patience)) and not at_limit:
                return False
            asked = time.perf_counter()
            batch = self._next(feed, f"while loading the batch for step {step + 1}")
            self._loading += time.perf_counter() - asked
            if batch is None:
                self._end_epoch()
                if feed.one_shot:
                    if intervals.steps is not None and intervals.epochs is None:
                        self._emit(Noted(f"The data ran out after {step} of {intervals.steps} steps.", warning=True))
                    return True
            elif at_limit:
                return True
            else:
                self._step(batch, step + 1)

    def _next(self, feed: Feed, place: str) -> Batch | None:
        if self.interrupts.count:
            raise KeyboardInterrupt
        # An exception inside a generator would end it for good, so only a second interrupt may enter one.
        with self.engine.loading(), self.interrupts.allowed(at=2 if feed.one_shot else 1), located(place):
            return feed.peek()

    def _step(self, batch: Batch, step: int) -> None:
        now = time.perf_counter() - self._began
        # The first step includes warm-up, so the second is timed too.
        timed = now - self._timed_at >= _TIMELINE_EVERY or step == self._first_step + 1
        lr = float(self.train_state.optimizer.param_groups[0].get("lr") or 0)
        try:
            with self.interrupts.allowed(at=2):
                outcome = self.engine.gradients(batch, step, timed)
        finally:
            self._show_new_plan(step)
        passes = time.perf_counter() - self._began - now
        details, self._mid_update = details_of(self.train_state.optimizer, outcome.norm), True
        with located(f"in the optimizer, at step {step}. Some weights may have been updated"):
            if outcome.usable:
                self.engine.update()
        self._mid_update = False
        seconds = time.perf_counter() - self._began - now
        self._skipped += not outcome.usable
        self.feed.advance()
        self.history.add(self.feed.epoch + 1, outcome.loss, lr, details)
        elapsed = time.perf_counter() - self._began
        self._emit(Stepped(step, self.feed.epoch + 1, outcome.loss, lr, batch.rows, elapsed, details))
        if timed:
            self._timed_at = now
            self._emit(timeline := Timed(step, outcome.spans, seconds))
            publish(timeline)
            if offloaded := self.engine.offloaded():
                self._emit(offloaded)
        start, self._stepped_at = self._stepped_at, self._began + now + seconds
        publish(
            StepTimes(start, self._stepped_at, self._loading, passes, seconds - passes, self._validating, batch.rows)
        )
        self._loading = self._validating = 0.0
        self._schedule("step")
        while self.engine.notes:
            self._emit(Noted(self.engine.notes.pop(0), warning=True))
        if step == self._first_step or self.engine.has_new_peak():
            self._emit(Weighed(self.engine.memory()))
        if step == self._first_step and self.folder:
            save_checks.check_state(self.train_state, self.state())  # Now the optimizer has its state.
        self._run_callbacks({"loss": outcome.loss, "lr": lr, **details})

    def _show_new_plan(self, step: int) -> None:
        if not self.engine.new_plan:
            return
        earlier, (plan, because), self.engine.new_plan = self.run.plan, self.engine.new_plan, None
        self.run.plan, self.identity["chunks"] = plan, plan.chunks
        self._emit(plan._started(self.intervals.total_steps(self.feed.length), self.intervals.epochs))
        for note in plan.notes:
            if note not in earlier.notes:
                self._emit(note)
        if step > self._first_step and (plan, bool(plan.offload)) != (earlier, bool(earlier.offload)):
            self._emit(Noted(f"From step {step:,} on, the plan is {plan}, because {because}."))

    def _run_callbacks(self, logs: dict[str, float]) -> None:
        step = self.history.step
        if self.callbacks.functions:
            place = located(f"in a callback, after step {step}")
            with per_thread.using(self.aside), self.callbacks.rng, self.interrupts.allowed(at=2), place:
                for callback in self.callbacks.functions:
                    with self.engine.calling_model(evaluating=False):
                        callback(self.run, {"step": step, "epoch": self.history.epochs[-1], **logs})
            if self.val:
                self.val.add_unfrozen_weights()

    def _end_epoch(self) -> None:
        if not self.feed.done:
            raise BadValue(
                f"`data` gave no batch in epoch {self.feed.epoch + 1}. It seems to wrap an iterator that is "
                "used up: make that iterator anew in __iter__."
            )
        if self.intervals.val_every.epoch:
            self._validate()
        self.feed.next_epoch()
        self._schedule("epoch")
        if self.intervals.save_every.epoch:
            self._save()

    def _validate(self) -> None:
        if self.val and self._validated_step < self.history.step:
            with self._optimizer_in_eval_mode():  # So that callbacks see the weights that were measured.
                metrics = self._measure(scheduled=True)
                self._schedule("val")
                self._run_callbacks(metrics)

    def _measure(self, scheduled: bool) -> dict[str, float]:
        assert self.val
        step, start = self.history.step, time.perf_counter()
        with per_thread.using(self.aside), self.interrupts.allowed(at=1):
            validated = self.val.measure(step, self._next)
        self._validating += time.perf_counter() - start
        self.history.validations[step] = validated.metrics
        self._emit(validated)
        if scheduled:
            self._validated_step, self._validated_at = step, time.perf_counter()
            self.val.update_best(validated)
        self._report_not_finite(validated)
        return validated.metrics

    def _report_not_finite(self, validated: Validated) -> None:
        found = {name: value for name, value in validated.metrics.items() if not math.isfinite(value)}
        if new := [name for name in found if name not in self._not_finite]:
            self._require_finite_weights()
            self._not_finite.update(new)
            advice = "Check the validation data for NaN, inf, or rows without a label."
            self._emit(Noted(f"{new[0]} is {found[new[0]]} after step {validated.step:,}. {advice}", warning=True))

    def _schedule(self, moment: str) -> None:
        with located(f"in the learning-rate scheduler, after step {self.history.step}"), self.engine.scheduling():
            self.scheduling.after(moment, self.history.validations.get(self.history.step))

    def _set_optimizer_mode(self, training: bool) -> None:
        if training != self._optimizer_trains:
            self.engine.set_optimizer_mode(training)
            self._optimizer_trains = training

    @contextmanager
    def _optimizer_in_eval_mode(self) -> Iterator[None]:
        """After an error the optimizer stays in eval mode, since every run ends in that mode."""
        before = self._optimizer_trains
        self._set_optimizer_mode(training=False)
        yield
        self._set_optimizer_mode(before)

    def _progress(self, epoch: int) -> _Progress:
        best = self._best.step if self._best else 0
        return _Progress(self.history.step, epoch, self._validated_step, len(self.history.validations), best)

    def _needs_early_save(self) -> bool:
        return self.saves_early and not (self.saved.step and self.saved.best == self._progress(0).best)

    def _save(self) -> None:
        progress = self._progress(self.feed.epoch)
        if self.folder and self.history.step and progress != self.saved:
            self._require_finite_weights()
            self.has_unsaved_steps = True
            with self._optimizer_in_eval_mode(), self.engine.within_budget():
                self.folder.write(self.state())
                self.saved, self._saved_at, self.has_unsaved_steps = progress, time.perf_counter(), False
            self._emit(Saved(self.history.step, self.folder.title))

    def _require_finite_weights(self) -> None:
        """A step with finite gradients can still overflow the weights."""
        if set(self.engine.weights_not_finite()) - self._never_finite:
            raise NotFinite(f"The weights are not finite after step {self.history.step}.")

    def _save_after_error(self, error: BaseException) -> None:
        """Saves the last complete step of a run that ends early, unless its weights have diverged."""
        if self._mid_update or not self.engine.is_consistent:
            return
        folder, not_finite = self.folder, isinstance(error, NotFinite)
        try:
            diverged = not_finite and self._explain_not_finite(error)
            self._set_optimizer_mode(training=False)
            if folder is None or diverged or isinstance(error, WriteFailed):
                return
            if not_finite and 0 < self.saved.step < self.history.step:  # The weights may have gone bad earlier.
                self._emit(Noted(f"The checkpoint of step {self.saved.step:,} is kept in {folder.keep_copy()}."))
            self._save()
        except Exception as failure:
            if folder:
                self._emit(Noted(f"The run could not be saved: {failure}", warning=True))

    def _explain_not_finite(self, error: BaseException) -> bool:
        """Adds the cause and the fix to a NotFinite error. Returns whether the weights have diverged."""
        step, not_finite = self.history.step, []
        with suppress(Error):
            names = self.engine.weights_not_finite()
            not_finite = [name for name in names if name not in self._never_finite or step < self._first_step]
        if symptom := divergence.symptom(self.engine, self.feed, self.history, not_finite):
            advice = divergence.advice_on_weights(symptom, self.folder, self.history, self.saved.step, self.saved.best)
        else:
            advice = divergence.advice_on_batch(self.feed, step, self.folder is not None)
        error.args = (f"{error} {advice}",)
        return bool(symptom)
