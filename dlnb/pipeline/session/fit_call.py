"""One call of `fit`, from checked arguments to a model that is the user's again."""

import dataclasses
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from dlnb.core.broadcast import claimed
from dlnb.core.errors import Failed, Lost
from dlnb.core.events import Ended, Event, Noted, Saved
from dlnb.pipeline.checkpoints import resume_checks, save_checks, unsaved_training
from dlnb.pipeline.checkpoints.save_load import CheckpointFolder
from dlnb.pipeline.common import error_notes
from dlnb.pipeline.data.batch import Batch
from dlnb.pipeline.data.feed import Feed
from dlnb.pipeline.engines import gradient_check
from dlnb.pipeline.engines.base import Numerics
from dlnb.pipeline.optim.lr_scheduling import LrScheduling, is_scheduler_maker
from dlnb.pipeline.optim.train_state import TrainState
from dlnb.pipeline.planning.planner import ChosenPlan
from dlnb.pipeline.plans.options import PlanOptions
from dlnb.pipeline.rng import generators, per_thread
from dlnb.pipeline.run_state import carry_over
from dlnb.pipeline.run_state.callbacks import Callbacks
from dlnb.pipeline.run_state.layer_state import LayerState
from dlnb.pipeline.session import prepare
from dlnb.pipeline.session.arguments import Request
from dlnb.pipeline.training.model_lock import reserve
from dlnb.pipeline.training.run import Run
from dlnb.pipeline.training.trainer import Trainer, TrainerConfig
from dlnb.pipeline.training.validation import Validation
from dlnb.pipeline.view import View


class Session:
    def __init__(self, request: Request, view: View) -> None:
        self._request, self._train_state, self._view = request, request.train_state, view
        self._cleanup = ExitStack()
        self._data: Feed | None = None
        self._opening: list[Event] = []  # For the view, which appears only once nothing can be refused.

    def start(self) -> Run:
        with ExitStack() as guard, ExitStack() as on_refusal:
            on_refusal.push(self._cleanup)
            on_refusal.enter_context(_hyperparameters_kept(self._train_state, self._request.lr_scheduler))
            try:
                with self._view.planning(), claimed(), torch.inference_mode(False):
                    run = self._prepare(on_refusal)
            except BaseException as error:
                error_notes.advise(error)
                if isinstance(error, Lost):
                    error.add_note("The run had not begun, so nothing is lost. Run the line again.")
                if self._data:
                    self._data.give_back()
                raise
            guard.enter_context(self._trainer.interrupts.caught())  # From here on, an interrupt ends the run in order.
            self._view.open(self._opening, run.stop)
            on_refusal.pop_all()
            if self._request.background:
                self._cleanup.enter_context(per_thread.routing(map(torch.device, run.plan.devices)))
                args = run, torch.get_num_threads(), per_thread.Generators()
                run._thread = threading.Thread(None, self._in_background, "dlnb-run", args)
                run._thread.start()
            else:
                self._train(run)
        if self._trainer.interrupts.count:  # It came after the last step or before the first, and Run All must stop.
            run._join()
            raise KeyboardInterrupt
        return run

    def _prepare(self, on_refusal: ExitStack) -> Run:
        """All that can be refused without a batch comes before the first is read."""
        request, train_state, cleanup = self._request, self._train_state, self._cleanup
        reservation = reserve(train_state, cleanup)
        folder = request.folder
        saved = self._open(folder)
        warnings = unsaved_training.check(train_state.model, folder.path) if folder and saved else []
        backend = self._backend = request.backend_options.open(request.plan_options, self._view.emit, cleanup)
        notes = backend.catch_up(folder, saved) if folder and saved else []
        self._carried = self._inherit(saved)
        plan_options = dataclasses.replace(request.plan_options, earlier_chunks=self._carried.chunks)
        if saved and not plan_options.chunks:
            plan_options = dataclasses.replace(plan_options, chunks=saved["chunks"])
        feed, val = self._feed(), prepare.validation_feeds(request, self._carried.seed)
        val_options, callbacks = request.val_options, Callbacks(request.callbacks, self._carried.seed, train_state)
        validates = bool(val or val_options.function)
        scheduling = LrScheduling(
            request.lr_scheduler, train_state.optimizer, request.intervals.lr_every, val_options.goal, validates
        )
        scheduler = scheduling.scheduler
        if folder:
            save_checks.check(train_state, scheduler, callbacks)
            notes += [Noted(text, warning=bool(saved)) for text in callbacks.unsaved(scheduler, feed.source)]
        identity = {
            "seed": self._carried.seed,
            "earlier_steps": self._carried.steps,
            "earlier_epochs": self._carried.epochs,
            "chunks": plan_options.chunks,
            "goal": request.val_options.goal and str(request.val_options.goal),
            "settings": resume_checks.settings(
                train_state.optimizer.param_groups, scheduler.state_dict() if folder and scheduler else None
            ),
            "lr_scheduler_class": None if scheduler is None else type(scheduler).__name__,
        }
        notes += resume_checks.compare(saved, identity) if saved else []
        warnings += prepare.start_training(train_state, cleanup)
        layers = LayerState(train_state) if folder else None
        if layers and saved:
            warnings += resume_checks.set_up_as_saved(train_state, layers, saved, on_refusal)
            warnings += callbacks.differences(saved["callbacks"])

        with error_notes.located(f"while loading the batch for step {saved['step'] + 1 if saved else 1}"):
            if saved and (why := feed.restore(saved["position"])):
                warnings.append(
                    f"The data is not that of the saved run: {why}. So the result differs from an unbroken run's."
                )
            first = feed.sample()
        notes += [Noted(text, warning=True) for text in warnings]
        choice, batch, placement = prepare.choose(
            request, backend.measured(plan_options), first, cleanup, self._homeless
        )
        identity["chunks"] = choice.plan.chunks

        scale = self._carried.scale if plan_options.precision is torch.float16 else None
        numerics = Numerics(self._carried.seed, self._carried.steps, plan_options.precision, request.clip, scale)
        engine = self._engine = backend.engine(train_state, choice, numerics, placement, request.val_options.metrics)
        cleanup.callback(engine.close)
        if request.check:
            notes.append(gradient_check.check(engine, train_state, choice, batch, plan_options.precision))
        validation = None
        if validates:
            validation = Validation(engine, train_state, val, request.val_options, self._carried.seed)
        config = TrainerConfig(
            feed,
            validation,
            request.intervals,
            train_state,
            scheduling,
            callbacks,
            folder,
            layers,
            identity,
            backend.fragile,
        )
        self._trainer = Trainer(engine, config)
        self._started = choice.plan._started(request.intervals.total_steps(feed.length), request.intervals.epochs)
        self._opening.append(self._started)
        if folder and saved:
            self._trainer.load(saved)
            history = self._trainer.history
            self._opening += [
                history.restored(),
                Saved(history.step, folder.title),
                Noted(f"Resumed after step {history.step:,}."),
            ]
        elif request.resume:
            notes.append(Noted("There was no checkpoint to resume from, so the run began at step 1."))
        self._opening += [*choice.plan.notes, *notes, *backend.ready(self._trainer, batch, self._replan)]
        run = self._run = reservation.run = Run(self._trainer.history, choice.plan, train_state.optimizer, self._view)
        run._trainer, self._trainer.run = self._trainer, run
        return run

    def _replan(self, plan_options: PlanOptions, batch: Batch) -> ChosenPlan:
        choice = prepare.choose(self._request, plan_options, batch, self._cleanup, self._homeless)[0]
        self._run.plan = choice.plan
        return choice

    def _homeless(self) -> None:
        self._view.emit(Noted(prepare.HOMELESS, True))

    def _open(self, folder: CheckpointFolder | None) -> dict[str, Any] | None:
        if folder:
            self._cleanup.callback(folder.release)
            folder.claim()
        return resume_checks.read(folder, self._request.resume, self._train_state, self._request.seed)

    def _inherit(self, saved: dict[str, Any] | None) -> carry_over.CarryOver:
        if saved:
            return dataclasses.replace(
                carry_over.begin(saved["seed"]), steps=saved["earlier_steps"], epochs=saved["earlier_epochs"]
            )
        return carry_over.inherit(self._train_state.optimizer, self._request.seed)

    def _feed(self) -> Feed:
        stream, background = self._carried.stream, self._request.background
        if stream is None and background:
            with generators.advancing():
                stream = generators.Stream(generators.capture())
        elif stream is None:
            # The loader draws from the notebook's generators, as in the plain loop.
            self._cleanup.enter_context(generators.advancing())
        elif not background:
            self._cleanup.enter_context(stream)  # Once, which is quicker than for each batch.
        self._background_stream = stream if background else None
        feed = self._data = prepare.training_feed(self._request, self._carried, stream)
        self._cleanup.callback(feed.close)
        return feed

    def _train(self, run: Run) -> None:
        trainer, began = self._trainer, time.perf_counter()
        status, report = "failed", ""
        try:
            draws = self._background_stream or nullcontext()
            with self._cleanup, claimed(self._started), torch.inference_mode(False), draws:
                ending = self._backend.train(trainer, self._view.emit)
            status = ending
        except KeyboardInterrupt as error:
            status = "interrupted"
            error.args = (f"{self._engine.outcome(trainer.history.step)} See dlnb.last_run().{self._offer_best(run)}",)
            raise
        except BaseException as error:
            error_notes.advise(error, run.plan.chunks)
            if isinstance(error, Lost | Failed):
                error.add_note(self._engine.outcome(trainer.history.step))
            if offer := self._offer_best(run):
                error.add_note(offer.strip())
            run._error, report = error, error_notes.report(error, self._request.background)
            raise
        finally:
            run._best = trainer.best_restored
            try:
                self._hand_on(run)
            finally:
                run.status, run._trainer, trainer.run = status, None, None
            try:
                self._view.close(Ended(status, time.perf_counter() - began, report, trainer.best_restored))
            finally:
                run._ended.set()

    def _hand_on(self, run: Run) -> None:
        """Notes what a later call with this model and this optimizer needs to know."""
        trainer, earlier, folder = self._trainer, self._carried, self._request.folder
        steps, epochs = (
            earlier.steps + trainer.history.step,
            earlier.epochs + max(trainer.history.epochs[-1:], default=0),
        )
        carry_over.remember(
            run.optimizer, dataclasses.replace(earlier, steps=steps, epochs=epochs, chunks=run.plan.chunks)
        )
        if folder and folder.has_checkpoint() and not trainer.has_unsaved_steps:
            unsaved_training.note(self._train_state.model, folder.path)

    def _offer_best(self, run: Run) -> str:
        """A run that is cut short leaves the model at its last step, from which it can go on."""
        if not (best := self._trainer.better_earlier()):
            return ""
        train_state, folder = self._train_state, self._request.folder

        def load(model: nn.Module) -> None:
            train_state.put_back(best.weights, model)
            if folder and model is train_state.model:
                unsaved_training.note(model, folder.path)

        run._load_best = load
        offer = (
            f"Step {best.step:,} was better, with {best.goal.name} {best.value:.4g}. "
            "dlnb.load(dlnb.last_run(), model) gives the model those weights."
        )
        self._view.emit(Noted(offer))
        return f" {offer}"

    def _in_background(self, run: Run, threads: int, own: per_thread.Generators) -> None:
        torch.get_num_threads()  # The first call in a thread would overwrite the setting.
        torch.set_num_threads(threads)
        try:
            with per_thread.using(own):
                self._train(run)
        except BaseException as error:
            if error is not run._error and not isinstance(error, KeyboardInterrupt):
                raise  # The run's own error is in the view, and `wait` raises it.


@contextmanager
def _hyperparameters_kept(train_state: TrainState, scheduler: Any) -> Iterator[None]:
    """Making a scheduler changes the optimizer's learning rate, which a refused call must not."""
    groups = (
        [(group, dict(group)) for group in train_state.optimizer.param_groups] if is_scheduler_maker(scheduler) else []
    )
    try:
        yield
    except Exception:
        for group, before in groups:
            group.clear()
            group.update(before)
        raise
