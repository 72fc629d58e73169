"""Gives a detached run's result to the model, the optimizer and the scheduler that it was sent from."""

import dataclasses
from contextlib import ExitStack
from pathlib import Path

from dlnb.pipeline.checkpoints import unsaved_training
from dlnb.pipeline.checkpoints.save_load import CheckpointFolder
from dlnb.pipeline.detached import download
from dlnb.pipeline.model.train_eval_mode import modes_kept
from dlnb.pipeline.optim import lr_scheduling
from dlnb.pipeline.rng import generators
from dlnb.pipeline.run_state import carry_over
from dlnb.pipeline.run_state.callbacks import Callbacks
from dlnb.pipeline.run_state.layer_state import LayerState
from dlnb.pipeline.session.arguments import Request
from dlnb.workers.state.cluster_record import ClusterRecord


class Homecoming:
    def __init__(self, request: Request, held: ExitStack) -> None:
        """`held` keeps other runs from the model and the folder."""
        self._request, self.held, self.optimizer = request, held, request.train_state.optimizer

    def load(self, record: ClusterRecord, saved_in: Path | None) -> int:
        """From the folder that the saves were fetched to, or else from S3. Returns the step that the model now has."""
        request, train_state = self._request, self._request.train_state
        if saved_in:
            saved = CheckpointFolder(saved_in).read()
        else:
            saved = download.from_bucket(str(request.bucket), record, CheckpointFolder.read)
        train_state.load(saved)
        with modes_kept(train_state.model):
            LayerState(train_state).load(saved["layers"])
        Callbacks(request.callbacks, saved["seed"], train_state).load(saved["callbacks"])
        if not lr_scheduling.is_scheduler_maker(request.lr_scheduler):
            lr_scheduling.load_state(request.lr_scheduler, saved)
        if saved["result"] == "best":
            train_state.put_back(saved["best_weights"])
        unsaved_training.note(train_state.model, saved_in or str(request.bucket))
        steps = saved["earlier_steps"] + saved["step"]
        # The job's own shuffling stayed there, and a later call must not repeat it.
        onward = carry_over.begin(generators.derive_seed(saved["seed"], steps))
        stream = onward.stream if request.seed is not None else None
        changes = {"seed": saved["seed"], "stream": stream, "steps": steps, "chunks": saved["chunks"]}
        changes["epochs"] = saved["earlier_epochs"] + saved["history"].epochs[-1]
        carry_over.remember(self.optimizer, dataclasses.replace(onward, **changes))
        return int(saved["step"])
