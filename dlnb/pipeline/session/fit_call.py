"""Carries out one call of `fit`: sets up the run, trains, and leaves the model as the user's code expects it."""

import threading
import time
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from dlnb.core.broadcast import reporting_own_steps
from dlnb.core.errors import Failed, Lost
from dlnb.core.events import Ended, Event, Noted, Saved
from dlnb.pipeline.checkpoints import resume_checks, save_checks, unsaved_training
from dlnb.pipeline.common import error_notes
from dlnb.pipeline.common.torch_internals import RANDOM_OPS
from dlnb.pipeline.data.batch import Batch
from dlnb.pipeline.data.feed import Feed
from dlnb.pipeline.distributed.protocol import rescue_files
from dlnb.pipeline.engines import gradient_check
from dlnb.pipeline.engines.base import Numerics
from dlnb.pipeline.optim.lr_scheduling import LrScheduling
from dlnb.pipeline.planning.planner import ChosenPlan
from dlnb.pipeline.plans.options import PlanOptions
from dlnb.pipeline.rng import generators, per_thread
from dlnb.pipeline.run_state import carry_over, lineage
from dlnb.pipeline.run_state.callbacks import Callbacks
from dlnb.pipeline.run_state.layer_state import LayerState
from dlnb.pipeline.session import prepare
from dlnb.pipeline.session.arguments import Request
from dlnb.pipeline.training.model_lock import lock_weights
from dlnb.pipeline.training.run import Run
from dlnb.pipeline.training.trainer import Trainer
from dlnb.pipeline.training.validation import Validation
from dlnb.pipeline.view import View


class FitCall:
    def __init__(self, request: Request, view: View) -> None:
        self._request, self._train_state, self._view = request, request.train_state, view
        self._cleanup = ExitStack()
        self._opening: list[Event] = []  # Held back, since the view appears only once nothing can be refused.

    def start(self) -> Run:
        with ExitStack() as guard, ExitStack() as on_refusal:
            on_refusal.push(self._cleanup)
            try:
                with self._view.planning(), reporting_own_steps(), torch.inference_mode(False):
                    run = self._prepare(guard, on_refusal)
            except BaseException as error:
                error_notes.advise(error)
                if isinstance(error, Lost):
                    error.add_note("The run had not begun, so nothing is lost. Run the line again.")
                raise
            guard.enter_context(self._trainer.interrupts.caught())  # From here on, an interrupt ends the run cleanly.
            self._view.open(self._opening, run.stop)
            on_refusal.pop_all()
            if self._request.background:
                run._thread = threading.Thread(None, self._in_background, "dlnb-run", (run, torch.get_num_threads()))
                run._thread.start()
            else:
                self._train(run)
        if self._request.background:
            per_thread.share_gpus(map(torch.device, run.plan.devices))
        if self._trainer.interrupts.count:  # An interrupt outside the steps must still stop Run All.
            run._join()
            raise KeyboardInterrupt
        return run

    def _prepare(self, guard: ExitStack, on_refusal: ExitStack) -> Run:
        """Every check that needs no batch comes before the first batch is read."""
        request, train_state, cleanup = self._request, self._train_state, self._cleanup
        folder, intervals, val_options = request.folder, request.intervals, request.val_options
        optimizer, goal = train_state.optimizer, val_options.goal
        lock = lock_weights(train_state.weights.values(), cleanup)
        on_refusal.callback(_restore_groups, optimizer, [(group, dict(group)) for group in optimizer.param_groups])

        # Read the checkpoint, and start the processes if there are any.
        if folder:
            cleanup.callback(folder.unlock)
            folder.lock()
        saved = resume_checks.read(folder, request.resume, train_state, request.seed)
        warnings = unsaved_training.check(train_state.model, folder.path) if folder and saved else []
        backend = request.backend_options.open(request.plan_options, val_options.metrics, self._view.emit, cleanup)
        notes = rescue_files.catch_up(request.backend_options.cluster, folder, saved) if folder and saved else []
        self._backend = backend
        carried = self._carried = carry_over.resumed(saved) if saved else carry_over.inherit(optimizer, request.seed)
        chunks = request.plan_options.chunks or (saved["chunks"] if saved else None)
        given = request.plan_options.chunks_given or bool(saved and saved.get("chunks_given", True))
        plan_options = replace(request.plan_options, chunks=chunks, chunks_given=given, earlier_chunks=carried.chunks)

        self._at_start = lineage.fingerprint(train_state.model)
        notes += [] if saved else [Noted(text) for text in lineage.origin(self._at_start)]

        # Make the parts of the training loop, and compare them with the saved run's.
        routed = cleanup.enter_context(per_thread.routing())  # Chunks need the routing at every step.
        aside = None if RANDOM_OPS.problem else routed
        feed = self._open_feed(guard)
        on_refusal.callback(feed.give_back)
        with per_thread.using(aside):
            val, first_val = prepare.validation_feeds(request, carried.seed)
        callbacks = Callbacks(request.callbacks, carried.seed, train_state)
        validates = bool(val or val_options.function)
        named, total = request.named_scheduler, intervals.total_steps(feed.length)
        given_scheduler = named.make(optimizer, total) if named else request.lr_scheduler
        scheduling = LrScheduling(given_scheduler, optimizer, intervals.lr_every, goal, validates)
        scheduler = scheduling.scheduler
        if folder:
            save_checks.check(train_state, scheduler, callbacks)
            notes += [Noted(text, warning=bool(saved)) for text in callbacks.unsaved(scheduler, feed.source)]
        scheduler_state = scheduler.state_dict() if folder and scheduler else None
        identity = {
            "seed": carried.seed,
            "earlier_steps": carried.steps,
            "earlier_epochs": carried.epochs,
            "chunks": chunks,
            "chunks_given": given,
            "goal": goal and str(goal),
            "settings": resume_checks.settings(optimizer.param_groups, scheduler_state),
            "lr_scheduler_class": None if scheduler is None else type(scheduler).__name__,
        }
        notes += resume_checks.compare(saved, identity) if saved else []
        warnings += request.warnings + prepare.start_training(train_state, cleanup)
        layers = LayerState(train_state) if folder else None
        if layers and saved:  # The plan depends on the layers' attributes, and on which weights are trained.
            on_refusal.callback(layers.load, layers.before_loading(saved["layers"]))
            train_state.regroup(saved)
            warnings += layers.load(saved["layers"]) + callbacks.differences(saved["callbacks"])

        # Read the first batch, and choose a plan with it.
        with error_notes.located(f"while loading the batch for step {saved['step'] + 1 if saved else 1}"):
            if saved and (why := feed.restore(saved["position"])):
                effect = "So the result differs from an uninterrupted run's."
                warnings.append(f"The data is not that of the saved run: {why}. {effect}")
            first = feed.sample()
        notes += [Noted(text, warning=True) for text in warnings]
        untouched = gradient_check.digests(train_state) if request.check else {}
        choice, batch = prepare.choose(
            request, backend.measured(plan_options), first, cleanup, self._warn, request.check
        )
        identity["chunks"] = choice.plan.chunks

        # Make the engine and the trainer.
        scale = carried.scale if plan_options.precision is torch.float16 else None
        numerics = Numerics(carried.seed, carried.steps, plan_options.precision, request.clip, scale)
        engine = backend.engine(train_state, choice, numerics)
        cleanup.callback(engine.close)
        if request.check:
            notes.append(gradient_check.check(engine, train_state, choice, batch, untouched))
        validation = Validation(engine, train_state, val, val_options, carried.seed) if validates else None
        trainer = self._trainer = Trainer(
            engine, feed, validation, intervals, train_state, scheduling, callbacks, folder, layers, identity, aside
        )
        self._started = choice.plan._started(total, intervals.epochs)
        self._opening.append(self._started)
        if folder and saved:
            with engine.within_budget():
                trainer.load(saved)
            step = trainer.history.step
            resumed = Noted(f"Resumed after step {step:,}.")
            self._opening += [trainer.history.restored(), Saved(step, folder.title), resumed]
        elif request.resume:
            notes.append(Noted("There was no checkpoint to resume from, so the run began at step 1."))
        self._opening += [*choice.plan.notes, *notes, *backend.ready(trainer, batch, self._replan)]
        if validation and first_val and not choice.plan.ranks:
            validation.try_out(first_val)
        run = lock.run = Run(trainer.history, choice.plan, optimizer, self._view)
        run._record.describe(request.settings, goal)
        run._trainer, trainer.run = trainer, run
        return run

    def _replan(self, plan_options: PlanOptions, batch: Batch) -> ChosenPlan:
        choice = prepare.choose(self._request, plan_options, batch, self._cleanup, self._warn, measure=True)[0]
        self._trainer.run.plan = choice.plan
        return choice

    def _warn(self, text: str) -> None:
        self._view.emit(Noted(text, warning=True))

    def _open_feed(self, guard: ExitStack) -> Feed:
        """Opens the data. Without a seed, the loader goes on from the notebook's RNG state, as in the plain loop."""
        stream = self._carried.stream
        if self._request.background:
            if stream is None:
                with generators.advancing():
                    stream = generators.PrivateState(generators.capture())
            # Before the first batch, since a loader may start its threads for that. The run's thread inherits this.
            guard.enter_context(per_thread.using(self._cleanup.enter_context(per_thread.routing())))
        self._cleanup.enter_context(stream or generators.advancing())
        feed = prepare.training_feed(self._request, self._carried, stream)
        self._cleanup.callback(lambda: feed.close() if feed.done or feed.epoch else feed.give_back())
        return feed

    def _train(self, run: Run) -> None:
        trainer, began = self._trainer, time.perf_counter()
        status, report = "failed", ""
        try:
            with self._cleanup, reporting_own_steps(self._started), torch.inference_mode(False):
                ending = self._backend.train(trainer, self._view.emit)
            status = ending
        except KeyboardInterrupt as error:
            status = "interrupted"
            error.args = (
                f"{trainer.engine.outcome(trainer.history.step)} See dlnb.last_run().{self._offer_best(run)}",
            )
            raise
        except BaseException as error:
            error_notes.advise(error, run.plan.chunks)
            if isinstance(error, Lost | Failed):
                error.add_note(trainer.engine.outcome(trainer.history.step))
            if offer := self._offer_best(run):
                error.add_note(offer.strip())
            run._error, report = error, error_notes.report(error, self._request.background)
            raise
        finally:
            run._best = trainer.best_restored
            try:
                self._remember_for_next_call(run)
            finally:
                run.status, run._trainer, trainer.run = status, None, None
            try:
                self._view.close(Ended(status, time.perf_counter() - began, report, trainer.best_restored))
            finally:
                run._ended.set()

    def _remember_for_next_call(self, run: Run) -> None:
        """Records what a later call with this model and this optimizer needs to know."""
        trainer, earlier, folder = self._trainer, self._carried, self._request.folder
        steps = earlier.steps + trainer.history.step
        epochs = earlier.epochs + max(trainer.history.epochs[-1:], default=0)
        carried = replace(earlier, steps=steps, epochs=epochs, chunks=run.plan.chunks)
        carry_over.remember(run.optimizer, carried)
        lineage.remember(self._train_state.model, self._at_start, run.name)
        if folder and folder.has_checkpoint() and not trainer.has_unsaved_steps:
            unsaved_training.mark_saved(self._train_state.model, folder.path)

    def _offer_best(self, run: Run) -> str:
        """A run that is cut short keeps its last weights, so that it can go on. This tells how to get the best ones."""
        if not (best := self._trainer.earlier_best()):
            return ""
        train_state, folder = self._train_state, self._request.folder

        def load(model: nn.Module) -> None:
            train_state.load_snapshot(best.weights, model)
            if folder and model is train_state.model:
                unsaved_training.mark_saved(model, folder.path)

        run._load_best = load
        offer = (
            f"Step {best.step:,} was better, with {best.goal.name} {best.value:.4g}. "
            "dlnb.load(dlnb.last_run(), model) gives the model those weights."
        )
        self._view.emit(Noted(offer))
        return f" {offer}"

    def _in_background(self, run: Run, threads: int) -> None:
        torch.get_num_threads()  # The first call in a thread would overwrite the setting.
        torch.set_num_threads(threads)
        try:
            self._train(run)
        except BaseException as error:
            if error is not run._error and not isinstance(error, KeyboardInterrupt):
                raise  # The run's own error is in the view, and `wait` raises it.


def _restore_groups(optimizer: torch.optim.Optimizer, groups: list[tuple[dict[str, Any], dict[str, Any]]]) -> None:
    """Making a scheduler changes the learning rate, and a resume changes the groups. A refused call undoes both."""
    optimizer.param_groups[:] = [group for group, _ in groups]
    for group, before in groups:
        group.clear()
        group.update(before)
