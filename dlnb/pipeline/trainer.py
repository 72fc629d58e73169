"""Decides when to step, validate, save and stop."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from dlnb.core.broadcast import Spent, publish
from dlnb.core.errors import BadValue, NotFinite, WriteFailed
from dlnb.core.events import Emit, Noted, Saved, Stepped, Timed, Weighed
from dlnb.core.interrupts import Interrupts
from dlnb.core.units import plural
from dlnb.pipeline import generators
from dlnb.pipeline.batch import Batch
from dlnb.pipeline.best import Best
from dlnb.pipeline.checkpoint import Folder
from dlnb.pipeline.engine import Engine
from dlnb.pipeline.failures import located
from dlnb.pipeline.feed import Feed
from dlnb.pipeline.history import History
from dlnb.pipeline.options import Calendar
from dlnb.pipeline.validation import Validation

_TIMELINE_EVERY = 0.5  # Seconds. Timing a step on CUDA waits for the devices.


@dataclass(frozen=True)
class Course:
    """What a run works through."""

    feed: Feed
    val: Validation | None
    calendar: Calendar
    optimizer: Optimizer
    scheduler: Any
    folder: Folder | None
    identity: dict[str, Any]  # What a checkpoint records of the run's set-up.
    cautious: bool = False  # Also save the first step and each new best, to have something to go back to.


class _Progress(NamedTuple):
    step: int
    epoch: int
    validated_step: int
    validations: int
    best: int


class Trainer:
    """Each thing that is due is marked as done when it is, so a resume picks up whatever was cut short."""

    def __init__(self, engine: Engine, course: Course) -> None:
        self.history = History()
        self.interrupts = Interrupts(engine.abandon)
        self.stop_asked = False
        self.callbacks: list[Callable[[dict[str, float]], Any]] = []
        self._callbacks_draws = generators.Stream(
            generators.seeded(generators.mix(course.identity["seed"], "callbacks"))
        )
        self._engine, self.course, self._feed, self._calendar = engine, course, course.feed, course.calendar
        self._validated_step = 0  # The last validation that the calendar asked for.
        self._saved = self._progress(self._feed.epoch)
        self._skipped = 0
        self._mid_update = False

    def state(self) -> dict[str, Any]:
        bulk = {"best_weights": self._best.weights if self._best else {}, "history": self.history.state()}
        return self.course.identity | self._engine.state() | bulk | self.standing()

    def standing(self) -> dict[str, Any]:
        """The small part of the state."""
        scheduler = self.course.scheduler
        return {
            "best": self._best and self._best.state(),
            "result": "best" if self._better_earlier() else "weights",
            "step": self.history.step,
            "validated_step": self._validated_step,
            "position": self._feed.position(),
            "lr_scheduler": None if scheduler is None else scheduler.state_dict(),
        }

    def load(self, state: dict[str, Any]) -> None:
        """All but the feed's position, which planning needs first."""
        self._engine.load(state)
        if self.course.val:
            self.course.val.load(state)
        if self.course.scheduler is not None:
            self.course.scheduler.load_state_dict(state["lr_scheduler"])
        self.history.become(History.of(state["history"]))
        self._validated_step, self._mid_update = state["validated_step"], False
        self._saved = self._progress(state["position"]["epoch"])

    def train(self, emit: Emit) -> str:
        """Run to the end, and return "finished" or "stopped". However it ends, progress is saved."""
        self._emit = emit
        self._began = self._validated_at = self._saved_at = self._stepped_at = time.perf_counter()
        self._loading = self._validating = 0.0  # Seconds since the last step.
        self._timed_at = -_TIMELINE_EVERY
        self._first_step = self.history.step + 1
        try:
            finished = self._loop()
            if self.course.val and finished and self.history.step not in self.history.validations:
                self._call_back(self._measure())  # Not the calendar's, so a resume must not count it.
        except BaseException as error:
            self._rescue(error)
            raise
        finally:
            if self._skipped:
                emit(Noted(f"fp16 overflowed in {plural(self._skipped, 'step')}, which changed no weights."))
        self._save()
        if self.interrupts.count:
            raise KeyboardInterrupt
        self._restore_best()
        return "finished" if finished else "stopped"

    @property
    def _best(self) -> Best | None:
        return self.course.val.best if self.course.val else None

    def _better_earlier(self) -> Best | None:
        best, latest = self._best, self.history.validations.get(self.history.step)
        return best if best and 0 < best.step < self.history.step and not (latest and best.beaten_by(latest)) else None

    def _restore_best(self) -> None:
        if self._best and self._best.out_of_patience:
            self._emit(Noted(f"No new best in {plural(self._best.stale, 'validation')}, so the run ended."))
        if best := self._better_earlier():
            self._engine.put_back(best.weights)
            self._emit(
                Noted(f"The model has the weights of step {best.step:,}, where {best.goal.name} was {best.value:.4g}.")
            )

    def _loop(self) -> bool:
        calendar, feed = self._calendar, self._feed
        while True:
            step = self.history.step
            if calendar.val_every.due(step, time.perf_counter() - self._validated_at):
                self._validate()
            if calendar.save_every.due(step, time.perf_counter() - self._saved_at) or self._is_exposed():
                self._save()
            if calendar.epochs is not None and feed.epoch >= calendar.epochs:
                return True
            at_limit = calendar.steps is not None and step >= calendar.steps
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
                    if calendar.steps is not None and calendar.epochs is None:
                        self._emit(Noted(f"The data ran out after {step} of {calendar.steps} steps.", warning=True))
                    return True
            elif at_limit:
                return True
            else:
                self._step(batch, step + 1)

    def _next(self, feed: Feed, place: str) -> Batch | None:
        if self.interrupts.count:
            raise KeyboardInterrupt
        # An exception inside a generator would end it for good.
        with self._engine.loading(), self.interrupts.allowed(at=2 if feed.one_shot else 1), located(place):
            return feed.peek()

    def _step(self, batch: Batch, step: int) -> None:
        now = time.perf_counter() - self._began
        # The first step pays for warming up, so the second replaces it.
        timed = now - self._timed_at >= _TIMELINE_EVERY or step == self._first_step + 1
        lr = float(self.course.optimizer.param_groups[0].get("lr") or 0)
        with self.interrupts.allowed(at=2):
            outcome = self._engine.gradients(batch, step, timed)
        passes = time.perf_counter() - self._began - now
        self._mid_update = True
        with located(f"in the optimizer, at step {step}. Some weights may have been updated"):
            if outcome.usable:
                self._engine.update()
        self._mid_update = False
        seconds = time.perf_counter() - self._began - now
        self._skipped += not outcome.usable
        self._feed.advance()
        self.history.add(self._feed.epoch + 1, outcome.loss, lr)
        self._emit(Stepped(step, self._feed.epoch + 1, outcome.loss, lr, batch.rows, time.perf_counter() - self._began))
        if timed:
            self._timed_at = now
            self._emit(timeline := Timed(step, outcome.spans, seconds))
            publish(timeline)
        start, self._stepped_at = self._stepped_at, self._began + now + seconds
        publish(Spent(start, self._stepped_at, self._loading, passes, seconds - passes, self._validating, batch.rows))
        self._loading = self._validating = 0.0
        self._schedule("step")
        while self._engine.notes:
            self._emit(Noted(self._engine.notes.pop(0), warning=True))
        if step == self._first_step:
            self._emit(Weighed(self._engine.memory()))
            if self.course.folder:
                Folder.check(self.state())  # An optimizer makes its state in its first step.
        self._call_back({"loss": outcome.loss, "lr": lr})

    def _call_back(self, logs: dict[str, float]) -> None:
        if self.callbacks:
            step = self.history.step
            with self.interrupts.allowed(at=2), located(f"in a callback, after step {step}"), self._callbacks_draws:
                for callback in self.callbacks:
                    with self._engine.whole(evaluating=False):
                        callback({"step": step, "epoch": self.history.epochs[-1], **logs})
            if self.course.val:
                self.course.val.note_thawed()

    def _end_epoch(self) -> None:
        if not self._feed.done:
            raise BadValue(
                f"`data` gave no batch in epoch {self._feed.epoch + 1}. It seems to wrap an iterator that is "
                "used up: make that iterator anew in __iter__."
            )
        if self._calendar.val_every.epoch:
            self._validate()
        self._feed.next_epoch()
        self._schedule("epoch")
        if self._calendar.save_every.epoch:
            self._save()

    def _validate(self) -> None:
        if self.course.val and self._validated_step < self.history.step:
            metrics = self._measure()
            self._validated_step, self._validated_at = self.history.step, time.perf_counter()
            self.course.val.judge(self.history.step, metrics)
            self._schedule("val", metrics)
            self._call_back(metrics)

    def _measure(self) -> dict[str, float]:
        assert self.course.val
        step, start = self.history.step, time.perf_counter()
        with self.interrupts.allowed(at=1):
            validated = self.course.val.measure(step, self._next)
        self._validating += time.perf_counter() - start
        self.history.validations[step] = validated.metrics
        self._emit(validated)
        return validated.metrics

    def _schedule(self, moment: str, metrics: dict[str, float] | None = None) -> None:
        scheduler = self.course.scheduler
        if scheduler is None or moment != self._calendar.lr_every:
            return
        with located(f"in the learning-rate scheduler, after step {self.history.step}"):
            if metrics and isinstance(scheduler, ReduceLROnPlateau):
                goal = self._best and self._best.goal
                name = "val_accuracy" if scheduler.mode == "max" else "val_loss"
                name = goal.among(metrics) if goal and goal.mode == scheduler.mode else name
                if name not in metrics:
                    raise BadValue(f"ReduceLROnPlateau follows {name}, and there is none. Name a measure in `best`.")
                scheduler.step(metrics[name])
            else:
                scheduler.step()

    def _progress(self, epoch: int) -> _Progress:
        best = self._best.step if self._best else 0
        return _Progress(self.history.step, epoch, self._validated_step, len(self.history.validations), best)

    @property
    def saved(self) -> _Progress:
        return self._saved

    def _is_exposed(self) -> bool:
        return self.course.cautious and not (self._saved.step and self._saved.best == self._progress(0).best)

    def _save(self) -> None:
        folder, progress = self.course.folder, self._progress(self._feed.epoch)
        if folder and self.history.step and progress != self._saved:
            folder.write(self.state())
            self._saved, self._saved_at = progress, time.perf_counter()
            self._emit(Saved(self.history.step, folder.title))

    def _rescue(self, error: BaseException) -> None:
        """Save the last whole step of a run that ends early, unless that would replace a better checkpoint."""
        folder = self.course.folder
        if folder is None or self._mid_update or not self._engine.sound or isinstance(error, WriteFailed):
            return
        if isinstance(error, NotFinite) and folder.has_checkpoint():
            self._emit(Noted("The last checkpoint was kept: the weights may have diverged since."))
            return
        try:
            self._save()
        except Exception as failure:
            self._emit(Noted(f"The run could not be saved: {failure}", warning=True))
