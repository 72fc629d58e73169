"""What only stages in processes need: a trace to cut, and a check that no value passes outside the layers' inputs."""

from contextlib import suppress
from functools import partial
from typing import Any

from torch import Tensor, nn

from dlnb.pipeline.common import autograd_graphs
from dlnb.pipeline.common.compare_tensors import close
from dlnb.pipeline.common.error_notes import located
from dlnb.pipeline.common.torch_internals import BLOCK_CALLS
from dlnb.pipeline.common.trees import map_tensors, tensors, to_device
from dlnb.pipeline.data.batch import Batch
from dlnb.pipeline.loss.objective import Objective
from dlnb.pipeline.model import attributes
from dlnb.pipeline.model.buffers import Buffers
from dlnb.pipeline.model.hooks import has_hooks
from dlnb.pipeline.model.sandbox import zeros_randomised
from dlnb.pipeline.planning import device_maps, planning_cache
from dlnb.pipeline.planning.layer_behaviour import LayerBehaviour
from dlnb.pipeline.planning.trials import Trial, Trials
from dlnb.pipeline.plans.options import PlanOptions
from dlnb.pipeline.runtime import pipeline
from dlnb.pipeline.runtime.chunk import Chunk
from dlnb.pipeline.split.blocks import Blocks, unsplit


def traced(model: nn.Module, batch: Batch, fixed: PlanOptions) -> Blocks:
    # Imported here, since torch.export takes a second to import.
    from dlnb.pipeline.split.export.trace import Untraceable
    from dlnb.pipeline.split.export.traced_blocks import TraceCache, TracedBlocks

    cache, traces = (
        planning_cache.of(model),
        TraceCache(fixed.precision, device_maps.wanted_stages(fixed), fixed.starts),
    )
    key = planning_cache.model_key(model), traces.precision, traces.min_blocks, traces.named
    traces = cache.traces.get(key, traces)
    try:
        with located("in a trial on the first batch before step 1"):
            blocks = TracedBlocks(model, batch, traces)
    except Untraceable as error:
        return unsplit(model, str(error))
    cache.keep(cache.traces, (planning_cache.model_key(model), *key[1:]), traces)
    return blocks


def check(trials: Trials, found: LayerBehaviour, batch: Batch, objective: Objective) -> None:
    """Adds its findings to `found`."""
    sample = batch if found.unchunkable else batch.sample_rows(2)
    trials.attempt(sample.rows, lambda trial: _check(trial, found, sample, objective))


def _check(trial: Trial, found: LayerBehaviour, sample: Batch, objective: Objective) -> None:
    blocks = trial.trials.blocks
    buffers = Buffers(blocks.model.modules())

    def first_output(*batches: Batch) -> Any:
        buffers.restore()
        shared = trial.begin(interleave=True)
        return pipeline.forward(shared, trial.inputs(*batches), lambda _, out: map_tensors(Tensor.detach, out), True)[0]

    may_be_cut = len(blocks) > 1 and not (found.unchunkable or found.uncuttable)
    if not (found.only_torch_code or blocks.traced or found.unrepeatable or found.counting):
        with zeros_randomised(blocks.model, trial.write_guard):
            if not close(alone := first_output(sample), first_output(sample)):
                found.unrepeatable = "a layer gives another result each time, whatever the seed"
            elif may_be_cut and not close(alone, first_output(sample, sample.take([0] * sample.rows))):
                found.uncuttable = "a layer gets a value from an earlier one outside its input"
    if objective.is_custom:
        pipeline.forward(
            trial.begin(), trial.inputs(sample), partial(_check_loss, trial, found, sample, objective), True
        )


def _check_loss(
    trial: Trial, found: LayerBehaviour, sample: Batch, objective: Objective, chunk: Chunk, output: Any
) -> None:
    target, states = to_device(sample.target, next((each.device for each in tensors(output)), "cpu")), []
    with chunk.model_code():
        try:
            first, value = BLOCK_CALLS.next_number(), objective.loss(output, target)
            if autograd_graphs.made_elsewhere(value, output, range(first, BLOCK_CALLS.next_number())):
                found.uncuttable = found.unchunkable = "the loss uses a value that a layer left behind"
        except Exception:  # It may only need more rows.
            if any(map(has_hooks, trial.trials.blocks.model.modules())):
                found.uncuttable = found.unchunkable = "the loss may use a value that a hook left behind"
        with suppress(Exception):
            for _ in range(2):  # The first call may have filled a cache.
                states.append(attributes.of_callable(objective.loss))
                objective.loss(output, target)
            if name := attributes.first_change(*states):
                found.stateful_loss = f"the loss changes {name} as it runs"
