"""One call's processes: starts and measures them, and goes on without those that are lost."""

import dataclasses
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from dlnb.core.errors import Error
from dlnb.core.events import Emit, Event, Noted, Saved
from dlnb.core.units import plural
from dlnb.pipeline.checkpoints.save_load import Folder
from dlnb.pipeline.common.devices import CPU, Placement
from dlnb.pipeline.data.batch import Batch
from dlnb.pipeline.distributed.driver import code_check
from dlnb.pipeline.distributed.driver.engine import DistributedEngine, Leaving
from dlnb.pipeline.distributed.driver.layer_settings import Dials
from dlnb.pipeline.distributed.driver.ranks import Team
from dlnb.pipeline.distributed.protocol import rescue_files
from dlnb.pipeline.engines.base import Engine, Numerics
from dlnb.pipeline.optim.train_state import Learner
from dlnb.pipeline.planning.planner import Choice
from dlnb.pipeline.plans.options import Layout
from dlnb.pipeline.training.trainer import Trainer
from dlnb.workers.calls.rank_processes import Crew, Gone
from dlnb.workers.cluster import Cluster

Replan = Callable[[Layout, Batch], Choice]


class Processes:
    fragile = True

    def __init__(
        self,
        cluster: Cluster | None,
        crew: Crew | None,
        spill: Path | None,
        layout: Layout,
        emit: Emit,
        cleanup: ExitStack,
    ) -> None:
        self._cluster, self._spill = cluster, spill
        crew = crew or (cluster._crew(emit) if cluster else Crew.here(emit))
        crew.emit = emit
        cleanup.callback(crew.close)
        self._team = Team(crew, layout, emit)

    def catch_up(self, folder: Folder, saved: dict[str, Any]) -> list[Noted]:
        return rescue_files.catch_up(self._cluster, folder, saved)

    def measured(self, layout: Layout) -> Layout:
        self._layout = dataclasses.replace(layout, fleet=self._team.fleet(layout.precision))
        return self._layout

    def engine(
        self, learner: Learner, choice: Choice, numerics: Numerics, placement: Placement, metrics: dict[str, Any]
    ) -> Engine:
        self._learner, self._choice, self._plan = learner, choice, choice.plan
        self._vacate()
        self._engine = DistributedEngine(learner, choice, numerics, self._team, metrics, self._spill)
        return self._engine

    def _vacate(self) -> None:
        """The trials ran on this machine's GPUs, which the ranks may need."""
        modules = self._learner.modules
        Placement(modules, self._learner.optimizer).place((module, CPU) for module in modules)
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()

    def ready(self, trainer: Trainer, batch: Batch, replan: Replan) -> list[Noted]:
        self._batch, self._replan, self._dials = batch, replan, Dials(self._learner)
        notes = code_check.confirm(self._engine.loss_of, self._learner, self._choice, batch, self._layout.precision)
        self._engine.begin(batch, trainer.history.step)
        self._team.interrupts = lambda: trainer.interrupts.count
        if self._cluster and (folder := trainer.course.folder):
            self._engine.bookmark = rescue_files.Bookmarks(trainer, folder.path, len(self._plan.seats))
        return notes

    def train(self, trainer: Trainer, emit: Emit) -> str:
        def hear(event: Event) -> None:
            if isinstance(event, Saved):
                self._dials = Dials(self._learner)
            emit(event)

        while True:
            try:
                return trainer.train(hear)
            except Gone as gone:
                if not self._recover(trainer, gone, emit):
                    raise

    def _recover(self, trainer: Trainer, gone: Gone, emit: Emit) -> bool:
        """Whether the run goes on. Either way, the user's model gets the latest whole step that there is."""
        folder, feed = trainer.course.folder, trainer.course.feed
        if isinstance(gone, Leaving):
            if trainer.stop_asked:
                return True
            self._engine.try_to_fetch()
        elif folder is None:
            gone.add_note("With `save`, a run goes on from its last checkpoint on the workers that remain.")
            return False
        position = None
        if not self._engine.is_mirrored and folder and folder.has_checkpoint():
            self._dials.restore()
            trainer.load(saved := folder.read())
            position = saved["position"]
            del saved
        if not self._engine.is_mirrored:
            gone.add_note("The run had no checkpoint yet to go back to.")
            return False
        if trainer.interrupts.count or trainer.stop_asked:
            gone.add_note("The run had been told to stop, so it did not go on.")
            return False
        if position and feed.one_shot:
            gone.add_note("The run can't go back to its checkpoint, since `data` is a one-shot iterator.")
            return False
        emit(Noted(str(gone), warning=True))
        try:
            if position and (why := feed.restore(position)):
                emit(Noted(f"The data doesn't repeat itself, so the run differs from an unbroken one: {why}.", True))
            if not self._reseat(trainer, gone):
                return False
        except Error as error:
            gone.add_note(f"The run can't go on without it. {error}")
            return False
        calendar, history = trainer.course.calendar, trainer.history
        emit(self._plan._started(calendar.total_steps(feed.length), calendar.epochs))
        emit(history.restored())
        emit(Noted(f"The run went on after step {history.step:,}, on {plural(len(self._plan.seats), 'rank')}."))
        return True

    def _reseat(self, trainer: Trainer, gone: Gone) -> bool:
        while self._team.go_on_without(gone.ranks):
            # The same chunks make the same draws.
            layout = dataclasses.replace(self._layout, chunks=self._plan.chunks)
            if len(self._team) < self._plan.lanes:
                schedule = None if layout.schedule == "interleaved" else layout.schedule
                layout = dataclasses.replace(layout, stages=None, balance=None, starts=(), schedule=schedule)
            try:
                choice = self._replan(self.measured(layout), self._batch)
                self._choice, self._plan = choice, choice.plan
                self._vacate()
                self._engine.reseat(choice, trainer.history.step)
                dials = self._dials  # The run may be ahead of its checkpoint.
                self._engine.notes += [note.text for note in self.ready(trainer, self._batch, self._replan)]
                self._dials = dials
            except Gone as another:
                gone = another
            else:
                return True
        return False
