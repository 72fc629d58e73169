"""Runs the model once on a row or two, to find the order of its blocks and the state that they keep."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from dlnb.pipeline.common import autograd_graphs
from dlnb.pipeline.common.torch_internals import BLOCK_CALLS, LOSS_NODES, WEIGHT_HOOKS, Term, loss_terms
from dlnb.pipeline.data.batch import Batch
from dlnb.pipeline.loss import builtin_losses
from dlnb.pipeline.loss.objective import Objective
from dlnb.pipeline.model import attributes, outside_state
from dlnb.pipeline.model.batchnorm import CHANGED_BY_BATCH_NORM, batch_norms, without_running_stats
from dlnb.pipeline.model.buffers import Buffers
from dlnb.pipeline.model.hooks import runs_only_torch_code
from dlnb.pipeline.planning.trials import TooManyRows, Trial, Trials, from_outputs
from dlnb.pipeline.rng.per_chunk import RngMode, is_random
from dlnb.pipeline.runtime import chunk as chunks
from dlnb.pipeline.runtime import pipeline, recompute
from dlnb.pipeline.runtime.layout import with_own_code
from dlnb.pipeline.split.blocks import Block, unsplit


@dataclass
class LayerBehaviour:
    """Each string is a reason for the user, which names the layer at fault, or is empty if there is no such problem."""

    calls: list[str] = field(default_factory=list)  # The blocks' names, as the model called them.
    only_torch_code: bool = True
    min_rows: int = 1  # The fewest rows that a chunk may have.
    loss_splits: bool = False  # The loss is one of torch's, and a weighted sum of its chunks' losses.
    unchunkable: str = ""  # Why a batch can't be cut into chunks.
    changed_by_chunks: str = ""
    batch_norm: bool = False  # If true, BatchNorm is the reason that `changed_by_chunks` gives.
    uncountable: str = ""  # Why the model's own loss can't be put together from chunks.
    tried_chunks: bool = False
    compared_gradients: bool = False  # Those of chunks, with those of the whole batch.
    unrepeatable: str = ""  # Why a second forward pass would give another result.
    overwriting: dict[str, str] = field(default_factory=dict)  # By name, the blocks that change their own weights.
    counting: str = ""  # A layer seems to count its calls, and chunks add calls.
    one_at_a_time: str = ""  # Why two chunks can't be in the model at once.
    # The rest matters only to stages in processes.
    rng_modes: list[RngMode] = field(default_factory=list)
    buffer_writers: frozenset[int] = frozenset()  # Blocks that change their buffers, other than BatchNorm's statistics.
    uncuttable: str = ""  # Why the model can't be cut into stages.
    stateful_loss: str = ""

    @property
    def inexact_in_chunks(self) -> str:
        return self.changed_by_chunks or self.counting


def observe_layers(trials: Trials, batch: Batch, objective: Objective, least: int) -> LayerBehaviour:
    """Tries `least` rows, and more if the model fails on so few. It also tells `objective` how an own loss averages."""
    model = trials.blocks.model
    norms, failure = batch_norms(model), ""
    counts = [count for count in (1, 2) if max(least, 1 + bool(norms)) <= count < batch.rows and batch.cuttable]
    samples = [objective.telling_rows(batch, rows) for rows in (*counts, batch.rows)]
    if counts or batch.rows == 1:  # Short sequences take little time and memory. But a model may need the whole length.
        samples[:0] = objective.shortened(samples[:1]) if least == 1 else []
    for sample in samples:
        try:
            found = trials.attempt(sample.rows, partial(_watch, objective, sample))
            break
        except Exception as error:
            if sample is samples[-1] or isinstance(error, TooManyRows):
                raise
            failure = fails_on_a_part(error)
    rows = sample.rows
    found.min_rows = 2 if norms or (failure and rows > 1) else 1
    if not batch.cuttable:
        found.unchunkable = "the first dimension of its tensors is not the rows, or it holds a graph's edges"
    elif rows == batch.rows > 2:
        found.unchunkable = failure
    if any(getattr(module, "scale_grad_by_freq", False) for module in model.modules()):
        found.changed_by_chunks = "an embedding scales its gradients by the frequencies in each chunk"
    if norms:
        found.changed_by_chunks, found.batch_norm = CHANGED_BY_BATCH_NORM, True
    if WEIGHT_HOOKS.problem:
        found.unchunkable = WEIGHT_HOOKS.problem
    return found


def fails_on_a_part(error: Exception) -> str:
    return f"the model fails on a part of a batch ({type(error).__name__})"


def _watch(objective: Objective, sample: Batch, trial: Trial) -> LayerBehaviour:
    return _Watcher(trial, objective).run(sample)


class _State:
    """What a block could change by running."""

    def __init__(self, block: Block, trial: Trial) -> None:
        self.buffers, self.attributes = (
            Buffers(block.module.modules()),
            attributes.Snapshot(with_own_code(block.module)),
        )
        self.counters, self.writes = attributes.counters(block.module), trial.write_guard.writes


class _Watcher:
    def __init__(self, trial: Trial, objective: Objective) -> None:
        self._trial, self._objective, self._found = trial, objective, LayerBehaviour()
        self._users: dict[int, Block] = {}  # By id, the lists and dicts that a block has changed, and its buffers.
        self._terms: list[Term] = []

    def run(self, sample: Batch) -> LayerBehaviour:
        trial, found, blocks = self._trial, self._found, self._trial.trials.blocks
        inputs, (whole,) = trial.inputs(sample), unsplit(blocks.model).items
        norms = [norm for norm in batch_norms(blocks.model) if norm.track_running_stats]
        drawn_in_backward: list[Callable[[], int]] = []

        def after_forward(chunk: chunks.Chunk, output: Any) -> pipeline.Start:
            drawn_in_backward.append(lambda: chunk.generators.draws)
            if self._objective.is_own:
                output = self._objective(output, None)  # Raises if the model returns no loss.
                self._terms = [] if LOSS_NODES.problem else list(loss_terms(output.grad_fn))
            found.loss_splits = builtin_losses.splits(
                self._objective.loss, builtin_losses.logits(output), sample.target
            )
            start = from_outputs(output)
            return lambda: start

        with without_running_stats(norms), trial.dropping_gradients():
            before, shared = _State(whole, trial), trial.begin(self)
            pipeline.train(shared, inputs, after_forward)
        if not found.inexact_in_chunks:  # The model's own code, between the blocks, may keep state too.
            self._compare(whole, before)
        if self._objective.own_count:
            self._objective.own_count.read(blocks.model, sample, self._terms)
        found.only_torch_code = all(runs_only_torch_code(block.module) for block in blocks.items) and blocks.chained
        streams = shared.seeds.streams
        for block in blocks.items:
            stock = runs_only_torch_code(block.module)
            # A callback may turn on a dropout that is off now.
            dormant = any(is_random(part, at_any_rate=True) for part in block.module.modules())
            mode = RngMode.NONE if stock and not (dormant or blocks.traced) else RngMode.WATCHED
            if block.index in streams or (not stock and not streams and drawn_in_backward[0]()):
                mode = RngMode.EXCLUSIVE
            elif block.index in shared.seeds.counted:
                mode = RngMode.PRIVATE
            found.rng_modes.append(mode)
        return found

    def __call__(self, block: Block, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        chunk, found = chunks.current(), self._found
        if recompute.phase() == "recomputing" or (chunk and chunk.in_backward):
            return function(*args, **kwargs)
        found.calls.append(block.name)
        before, first = _State(block, self._trial), BLOCK_CALLS.next_number()
        result = function(*args, **kwargs)
        numbers = range(first, BLOCK_CALLS.next_number())
        if self._trial.trials.blocks.chained and autograd_graphs.made_elsewhere(result, (args, kwargs), numbers):
            found.uncuttable = f"{block.label} gets a value from an earlier layer outside its input"
        self._compare(block, before)
        for container in before.attributes.changed_containers():
            if (other := self._users.setdefault(id(container), block)) is not block:
                reason = f"{block.label} gets a value from {other.label} outside its input"
                found.uncuttable = found.one_at_a_time = reason
        for buffer in block.module.buffers():
            if (
                other := self._users.setdefault(id(buffer), block)
            ) is not block and block.index in found.buffer_writers:
                found.uncuttable = found.one_at_a_time = f"{block.label} changes a buffer that {other.label} shares"
        return result

    def _compare(self, block: Block, before: _State) -> None:
        found, write_guard = self._found, self._trial.write_guard
        write_guard.notice_replaced()
        if (overwrites := write_guard.writes != before.writes) or outside_state.iterators(block.module.modules()):
            reason = f"{block.label} {'changes its own tensors' if overwrites else 'advances an iterator'} as it runs"
            found.unrepeatable = found.changed_by_chunks = found.overwriting[block.name] = reason
        elif counter := attributes.changed_counter(before.counters, block.module):
            found.counting = f"{block.label} changes {counter} as it runs"
        elif before.attributes.has_drawn():
            found.counting = f"{block.label} draws from a generator of its own"
        if before.buffers.changed():
            found.buffer_writers |= {block.index}
            found.changed_by_chunks = f"{block.label} changes its buffers at every call"
