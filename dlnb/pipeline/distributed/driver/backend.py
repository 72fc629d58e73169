"""Manages the processes of one call: measures them, makes the engine, and recovers when some are lost."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from dlnb.core.errors import Error
from dlnb.core.events import Emit, Event, Noted, Saved
from dlnb.core.units import plural
from dlnb.pipeline.common.devices import CPU, Placement, all_tensors
from dlnb.pipeline.data.batch import Batch
from dlnb.pipeline.distributed.driver import code_check
from dlnb.pipeline.distributed.driver.engine import DistributedEngine, Leaving
from dlnb.pipeline.distributed.driver.layer_settings import LayerSettings
from dlnb.pipeline.distributed.driver.ranks import RankClient
from dlnb.pipeline.distributed.protocol import rescue_files
from dlnb.pipeline.engines.base import Engine, Numerics
from dlnb.pipeline.optim.train_state import TrainState
from dlnb.pipeline.planning.planner import ChosenPlan
from dlnb.pipeline.plans.options import PlanOptions
from dlnb.pipeline.training.trainer import Trainer
from dlnb.workers.calls.rank_processes import RanksLost
from dlnb.workers.cluster import Cluster

Replan = Callable[[PlanOptions, Batch], ChosenPlan]


class ProcessBackend:
    def __init__(
        self, client: RankClient, cluster: Cluster | None, metrics: dict[str, Any], offload_folder: Path | None
    ) -> None:
        self._client, self._cluster, self._metrics, self._offload = client, cluster, metrics, offload_folder

    def measured(self, plan_options: PlanOptions) -> PlanOptions:
        self._plan_options = replace(plan_options, topology=self._client.topology(plan_options.precision))
        return self._plan_options

    def engine(self, train_state: TrainState, choice: ChosenPlan, numerics: Numerics) -> Engine:
        self._train_state, self._choice = train_state, choice
        self._free_gpus()
        self._engine = DistributedEngine(train_state, choice, numerics, self._client, self._metrics, self._offload)
        return self._engine

    def _free_gpus(self) -> None:
        """Planning ran on this machine's GPUs, which the ranks may need."""
        modules = self._train_state.modules
        Placement(modules, self._train_state.optimizer).place((all_tensors(module), CPU) for module in modules)
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()

    def ready(self, trainer: Trainer, batch: Batch, replan: Replan) -> list[Noted]:
        self._batch, self._replan, self._layer_settings = batch, replan, LayerSettings(self._train_state)
        precision = self._plan_options.precision
        notes = code_check.confirm(self._engine.loss_of, self._train_state, self._choice, batch, precision)
        self._engine.send_stages_for(batch)
        trainer.saves_early = True
        self._client.interrupts = lambda: trainer.interrupts.count
        if self._cluster and (folder := trainer.folder):
            self._engine.rescue_points = rescue_files.RescuePoints(trainer, folder.path, len(self._choice.plan.ranks))
        return notes

    def train(self, trainer: Trainer, emit: Emit) -> str:
        def on_event(event: Event) -> None:
            if isinstance(event, Saved):
                self._layer_settings = LayerSettings(self._train_state)
            emit(event)

        while True:
            try:
                return trainer.train(on_event)
            except RanksLost as lost:
                if not self._recover(trainer, lost, emit):
                    raise

    def _recover(self, trainer: Trainer, lost: RanksLost, emit: Emit) -> bool:
        """Returns whether the run goes on. Either way, the user's model gets the latest complete step there is."""
        folder, feed = trainer.folder, trainer.feed
        if isinstance(lost, Leaving):
            if trainer.stop_asked:
                return True
            self._engine.try_to_fetch()
        elif folder is None:
            lost.add_note("With `save`, a run goes on from its last checkpoint on the workers that remain.")
            return False
        position = None
        if not self._engine.is_synced and folder and folder.has_checkpoint():
            self._layer_settings.restore()
            trainer.load(saved := folder.read())
            position = saved["position"]
            del saved
        if not self._engine.is_synced:
            lost.add_note("The run had no checkpoint yet to go back to.")
            return False
        if trainer.interrupts.count or trainer.stop_asked:
            lost.add_note("The run had been told to stop, so it did not go on.")
            return False
        if position and feed.one_shot:
            lost.add_note("The run can't go back to its checkpoint, since `data` is a one-shot iterator.")
            return False
        emit(Noted(str(lost), warning=True))
        try:
            if position and (why := feed.restore(position)):
                effect = "so the run differs from an uninterrupted one"
                emit(Noted(f"The data does not repeat its batches, {effect}: {why}.", warning=True))
            if not self._replan_without(trainer, lost):
                return False
        except Error as error:
            lost.add_note(f"The run can't go on with the remaining ranks. {error}")
            return False
        intervals, history, plan = trainer.intervals, trainer.history, self._choice.plan
        emit(plan._started(intervals.total_steps(feed.length), intervals.epochs))
        emit(history.restored())
        emit(Noted(f"The run went on after step {history.step:,}, on {plural(len(plan.ranks), 'rank')}."))
        return True

    def _replan_without(self, trainer: Trainer, lost: RanksLost) -> bool:
        while self._client.go_on_without(lost.ranks):
            # Keep the number of chunks, since the random numbers depend on it.
            plan_options = replace(self._plan_options, chunks=self._choice.plan.chunks)
            if len(self._client) < self._choice.plan.lanes:
                schedule = None if plan_options.schedule == "interleaved" else plan_options.schedule
                plan_options = replace(plan_options, stages=None, balance=None, starts=(), schedule=schedule)
            try:
                self._choice = self._replan(self.measured(plan_options), self._batch)
                self._free_gpus()
                self._engine.restart(self._choice, trainer.history.step)
                layer_settings = self._layer_settings  # The run may be ahead of its checkpoint.
                self._engine.notes += [note.text for note in self.ready(trainer, self._batch, self._replan)]
                self._layer_settings = layer_settings
            except RanksLost as another:
                lost = another
            else:
                return True
        return False
