"""The trials that only a plan with chunks needs: how the loss adds up over chunks, and whether chunks are exact."""

from typing import Any

import torch
from torch import nn

from dlnb.pipeline.common.compare_tensors import tolerance
from dlnb.pipeline.common.error_notes import located
from dlnb.pipeline.common.torch_internals import BatchNorm
from dlnb.pipeline.common.trees import tensors, to_device
from dlnb.pipeline.data.batch import Batch
from dlnb.pipeline.loss.infer_count import Uncountable, losses_of
from dlnb.pipeline.loss.objective import Objective
from dlnb.pipeline.model.deterministic import without_graph
from dlnb.pipeline.model.hooks import runs_only_torch_code
from dlnb.pipeline.planning.chunk_gradients import ChunkGradients
from dlnb.pipeline.planning.layer_behaviour import LayerBehaviour
from dlnb.pipeline.planning.planning_cache import TrialResults
from dlnb.pipeline.planning.trials import TooManyRows, Trial, Trials
from dlnb.pipeline.runtime import pipeline
from dlnb.pipeline.runtime.chunk import Chunk

_MOST_ROWS = 6


def run(check: ChunkGradients, batch: Batch, found: TrialResults, rows_that_fit: int, chunks_given: bool) -> None:
    """Adds its findings to `found`."""
    behaviour, objective = found.behaviour, found.objective
    if behaviour.changed_by_chunks and not chunks_given:
        return
    try:
        with located(check.trials.when):
            _try_count(check.trials, objective, batch, max(2, min(_MOST_ROWS, 2 * rows_that_fit)))
    except Uncountable as error:
        behaviour.uncountable, behaviour.tried_chunks = str(error), True
        return
    try:
        verdict = check.compare(batch, guard_writes=bool(behaviour.inexact_in_chunks))
    except TooManyRows:
        if chunks_given:
            return
        raise
    behaviour.tried_chunks, behaviour.min_rows = True, check.min_rows
    if verdict and verdict.fails:
        behaviour.unchunkable = verdict.difference
    elif verdict and behaviour.counting and verdict.difference:
        behaviour.one_at_a_time = behaviour.counting
    elif verdict and not behaviour.changed_by_chunks:
        behaviour.counting = ""  # Only the first call has changed a number, or each call sets it anew.
        behaviour.changed_by_chunks, behaviour.compared_gradients = verdict.difference, True
        behaviour.one_at_a_time = behaviour.one_at_a_time or verdict.one_at_a_time


def could_change(model: nn.Module, behaviour: LayerBehaviour) -> bool:
    """Whether chunks are exact as far as is known, and a callback or a batch could change that."""
    has_norms = any(isinstance(layer, BatchNorm) for layer in model.modules())  # A callback may unfreeze one.
    is_settled = runs_only_torch_code(model) and behaviour.compared_gradients and not has_norms
    return not (behaviour.inexact_in_chunks or is_settled)


def _try_count(trials: Trials, objective: Objective, batch: Batch, rows: int) -> None:
    model, sample = trials.blocks.model, batch.sample_rows(rows)
    if count := objective.own_count:
        count.rows = rows
        if not count.is_readable:
            count.infer(model, batch)
    elif objective.loss_count and objective.is_own:
        allowed = max(1e-4, tolerance(trials.train_state.dtype, torch.cuda.is_initialized()))
        objective.compare(sample, *losses_of(model, sample), allowed)
    elif objective.loss_count and len(pieces := sample.chunks(3, 2 if sample.rows > 3 else 1)) > 1:

        def confirm(trial: Trial) -> None:
            outputs: list[Any] = []

            def finish(chunk: Chunk, output: Any) -> None:
                outputs.append(output)
                if len(outputs) == len(pieces):
                    with chunk.model_code():
                        objective.confirm(to_device(sample, tensors(output)[0].device), outputs)

            with without_graph():
                pipeline.forward(trial.begin(), trial.inputs(*pieces), finish)

        trials.attempt(rows, confirm)
