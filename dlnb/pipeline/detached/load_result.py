"""Loads a detached run's result into the model, the optimizer and the scheduler that were passed to `fit`."""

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


class ResultLoader:
    def __init__(self, request: Request, locks: ExitStack) -> None:
        """`locks` has the locks that keep other runs from the model and the folder."""
        self._request, self.locks, self.optimizer = request, locks, request.train_state.optimizer

    def load(self, record: ClusterRecord, saved_in: Path | None) -> int:
        """Loads from the folder `saved_in`, or from S3 if that is None. Returns the step that the model now has."""
        request, train_state = self._request, self._request.train_state
        if saved_in:
            saved = CheckpointFolder(saved_in).read()
        else:
            saved = download.from_bucket(str(request.bucket), record, CheckpointFolder.read)
        train_state.load(saved)
        with modes_kept(train_state.model):
            LayerState(train_state).load(saved["layers"])
        Callbacks(request.callbacks, saved["seed"], train_state).load(saved["callbacks"])
        if not (request.named_scheduler or lr_scheduling.is_scheduler_factory(request.lr_scheduler)):
            lr_scheduling.load_state(request.lr_scheduler, saved)
        if saved["result"] == "best":
            train_state.load_snapshot(saved["best_weights"])
        unsaved_training.mark_saved(train_state.model, saved_in or str(request.bucket))
        steps = saved["earlier_steps"] + saved["step"]
        # The job's RNG state stayed on the worker. A new seed keeps a later call from repeating its shuffles.
        onward = carry_over.begin(generators.derive_seed(saved["seed"], steps))
        stream = onward.stream if request.seed is not None else None
        epochs = saved["earlier_epochs"] + saved["history"].epochs[-1]
        carried = carry_over.CarryOver(saved["seed"], onward.shuffle, stream, steps, epochs, saved["chunks"])
        carry_over.remember(self.optimizer, carried)
        return int(saved["step"])
