"""Runs the model's layers on a few rows, to find behaviour that stages, chunks or recomputation would change."""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from dlnb.pipeline.common.compare_tensors import close
from dlnb.pipeline.common.devices import is_out_of_memory
from dlnb.pipeline.common.torch_internals import WEIGHT_HOOKS
from dlnb.pipeline.common.trees import tensors, to_device
from dlnb.pipeline.data.batch import Batch, join
from dlnb.pipeline.loss.objective import Objective
from dlnb.pipeline.model import attributes
from dlnb.pipeline.model.batchnorm import CHANGED_BY_BATCH_NORM, batch_norms
from dlnb.pipeline.model.buffers import Buffers
from dlnb.pipeline.model.hooks import runs_only_torch_code
from dlnb.pipeline.model.sandbox import WriteGuard, zeros_randomised
from dlnb.pipeline.model.train_eval_mode import modes_kept
from dlnb.pipeline.planning.probe import Probe
from dlnb.pipeline.rng import generators
from dlnb.pipeline.rng.per_chunk import PrivateGenerators, RngMode, is_random
from dlnb.pipeline.split.blocks import Block, Values

_ROWS = 6


@dataclass
class LayerBehaviour:
    """Each string is a reason for the user, which names the layer at fault, or is empty if there is no such problem."""

    sample: Batch
    rng_modes: list[RngMode] = field(default_factory=list)
    buffer_writers: frozenset[int] = frozenset()  # Blocks that change their buffers, other than BatchNorm's statistics.
    only_torch_code: bool = True  # No code of the user's runs in the backward pass.
    min_rows: int = 1  # The fewest rows that a chunk may have.
    output: Any = None
    pieces: list[Any] = field(default_factory=list)  # The outputs for the sample's chunks.
    uncuttable: str = ""  # Why the model can't be cut into stages.
    unchunkable: str = ""  # Why a batch can't be cut into chunks.
    changed_by_chunks: str = ""
    batch_norm: bool = False  # If true, BatchNorm is the reason that `changed_by_chunks` gives.
    unrepeatable: str = ""  # Why a second forward pass, as in recomputation, would give another result.
    counting: str = ""  # A layer seems to count its calls, and chunks and recomputation add calls.
    stateful_loss: str = ""
    compared_gradients: bool = False  # Those of chunks, with those of the whole batch.

    @property
    def inexact_in_chunks(self) -> str:
        return self.changed_by_chunks or self.counting

    def forget_tensors(self) -> None:
        self.sample, self.output, self.pieces = Batch((), None, 0), None, []


class _Mark:
    """Put on the nodes of a block's autograd graph, so it stays alive for as long as any of those nodes does."""

    def __init__(self, block: Block) -> None:
        self.label = block.label


def observe_layers(probe: Probe, batch: Batch, objective: Objective, write_guard: WriteGuard) -> LayerBehaviour:
    """Call this inside `sandboxed`, with the WriteGuard that it yields."""
    norms, traced = batch_norms(probe.model), probe.source.traced
    with modes_kept(probe.model), zeros_randomised(probe.model, write_guard):
        # BatchNorm's effects are known, and would hide those of other layers. A trace has left its buffers out.
        _set_training(norms, traced)
        found, failed = LayerBehaviour(batch.sample_rows(_ROWS)), False
        if not batch.cuttable:
            found.unchunkable = "the first dimension of its tensors is not the rows, or it holds a graph's edges"
        try:
            _observe_blocks(probe, found, objective, write_guard)
        except Exception as error:
            if found.sample is batch or is_out_of_memory(error):
                raise
            failed = True
            found = LayerBehaviour(batch, unchunkable=f"the model fails on a part of a batch ({type(error).__name__})")
        if failed:  # Outside `except`, since the error's traceback holds activations.
            _observe_blocks(probe, found, objective, write_guard)
        _set_training(norms, False)
        if not found.uncuttable:
            with torch.set_grad_enabled(not traced):  # Each change of mode would cost a trace.
                _compare_outputs(probe.whole() if traced else probe, found, joins=not objective.is_own)
    if any(getattr(module, "scale_grad_by_freq", False) for module in probe.model.modules()):
        found.changed_by_chunks = "an embedding scales its gradients by the frequencies in each chunk"
    if norms:
        found.min_rows = 2  # It refuses a single row.
        found.changed_by_chunks = CHANGED_BY_BATCH_NORM
    found.batch_norm = bool(norms)
    if WEIGHT_HOOKS.problem:
        found.uncuttable = found.unchunkable = WEIGHT_HOOKS.problem
    return found


def _set_training(modules: Iterable[nn.Module], training: bool) -> None:
    for module in modules:
        module.training = training


def _observe_blocks(probe: Probe, found: LayerBehaviour, objective: Objective, write_guard: WriteGuard) -> None:
    """Runs one forward and backward pass, and watches each block's random numbers, buffers and graph."""
    values = probe.start(found.sample)
    marks: list[weakref.ref[_Mark]] = []
    owners: dict[Tensor, Block] = {}
    for block in probe.blocks:
        buffers = Buffers(block.module.modules())
        counters, writes = attributes.counters(block.module), write_guard.writes
        with write_guard:
            values = _observe_block(probe, block, values, found, marks)
        write_guard.restore()
        if write_guard.writes != writes:
            found.unrepeatable = found.changed_by_chunks = f"{block.label} changes its own tensors as it runs"
        elif counter := attributes.first_change(counters, attributes.counters(block.module)):
            found.counting = f"{block.label} changes its attribute {counter[1]} as it runs"
        if buffers.changed():
            found.buffer_writers |= {block.index}
            found.changed_by_chunks = f"{block.label} changes its buffers at every call"
            buffers.restore()
        for buffer in block.module.buffers():
            if owners.setdefault(buffer, block) is not block and block.index in found.buffer_writers:
                found.uncuttable = f"{block.label} changes a buffer that {owners[buffer].label} shares"
    found.output = values["output"]
    if objective.is_custom:
        _observe_loss(probe, found, objective, graph_is_held=any(mark() for mark in marks))


def _observe_loss(probe: Probe, found: LayerBehaviour, objective: Objective, graph_is_held: bool) -> None:
    """`graph_is_held` says that something, such as a hook's list or `self.aux_loss`, holds part of a block's graph."""
    device, states = probe.stage_devices[-1], []

    def loss() -> Any:
        return objective.loss(found.output, to_device(found.sample.target, device))

    if graph_is_held:
        with probe.seeded(probe.blocks[-1]), probe.autocast(device):
            try:
                if used := next(_marks(tensors(loss()), None), None):
                    found.uncuttable = found.unchunkable = f"the loss uses a value that {used.label} left behind"
            except Exception:
                found.uncuttable = found.unchunkable = "the loss may use a value that a layer left behind"
    with suppress(Exception), probe.seeded(probe.blocks[-1]), probe.autocast(device):
        for _ in range(2):  # Only a change in the second call counts, since the first call may fill a cache.
            loss()
            states.append(attributes.of_callable(objective.loss))
        if name := attributes.first_change(*states):
            found.stateful_loss = f"the loss changes {name} as it runs"


def _observe_block(
    probe: Probe, block: Block, values: Values, found: LayerBehaviour, marks: list[weakref.ref[_Mark]]
) -> Values:
    mark = _Mark(block)
    marks.append(weakref.ref(mark))
    with probe.seeded(block):
        before = generators.fingerprint()
        with PrivateGenerators(0) as forward:
            outputs = probe.forward(block, probe.enter(block, values))
        foreign = next(iter(list(_marks(tensors(outputs), mark))), None)
        with PrivateGenerators(0) as backward:
            if foreign:
                found.uncuttable = f"{block.label} gets a value from {foreign.label} outside its input"
            else:
                roots = [tensor for tensor in tensors(outputs) if tensor.requires_grad]
                with probe.differentiating(block):
                    torch.autograd.backward(roots, list(map(torch.ones_like, roots)))
        stock = runs_only_torch_code(block.module)
        found.only_torch_code &= stock
        if backward.calls or generators.fingerprint() != before:
            rng_mode = RngMode.EXCLUSIVE
        elif forward.calls:
            rng_mode = RngMode.PRIVATE
        else:
            # A callback may turn on a dropout that is off now.
            dormant = any(is_random(part, at_any_rate=True) for part in block.module.modules())
            rng_mode = RngMode.NONE if stock and not (dormant or probe.source.traced) else RngMode.WATCHED
    found.rng_modes.append(rng_mode)
    return probe.enter(block, outputs)


def _marks(roots: list[Tensor], own: _Mark | None) -> Iterator[_Mark]:
    """Put `own` on the unmarked nodes behind `roots`, and yield the marks of other blocks."""
    waiting: list[Any] = [root.grad_fn for root in roots]
    seen = set()
    while waiting:
        node = waiting.pop()
        if node is None or node in seen or hasattr(node, "variable"):  # A weight's node may belong to several blocks.
            continue
        seen.add(node)
        mark = node.metadata.setdefault("dlnb", own)
        if mark is own or mark is None:
            waiting += [parent for parent, _ in node.next_functions]
        else:
            yield mark


def _compare_outputs(probe: Probe, found: LayerBehaviour, joins: bool) -> None:
    """Checks that the output is the same when repeated, beside another chunk, among other rows, and in chunks."""
    sample, blocks = found.sample, probe.blocks
    (alone,), (again,) = probe.block_outputs(sample), probe.block_outputs(sample)
    if block := _first_difference(blocks, alone, again):
        found.unrepeatable = f"{block.label} gives another result each time, whatever the seed"
        found.changed_by_chunks = found.unrepeatable
    if sample.rows < 2 or found.unchunkable:
        return
    try:
        if not found.unrepeatable:
            _compare_rows(probe, found, alone)
        probe.model.eval()
        (whole,) = probe.block_outputs(sample)
        found.min_rows = 1 if _takes_one_row(probe, sample, whole) else 2
        if not joins:
            return
        chunks = sample.chunks(3, 2 if sample.rows > 3 else 1)
        found.pieces = [probe.block_outputs(chunk)[0][-1]["output"] for chunk in chunks]
        joined = join(found.pieces)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        found.unchunkable = f"the model fails on a part of a batch, or its outputs can't be joined ({error})"
        return
    if [tensor.shape for tensor in tensors(joined)] != [tensor.shape for tensor in tensors(whole[-1])]:
        found.unchunkable = "the first dimension of the model's output is not the rows"
    elif not found.changed_by_chunks and not close(joined, whole[-1]) and not _is_random_in_eval(probe, sample):
        found.changed_by_chunks = "the model's output for a row depends on its place in the batch"


def _compare_rows(probe: Probe, found: LayerBehaviour, alone: list[Values]) -> None:
    sample, blocks = found.sample, probe.blocks
    first = sample.take([0] * sample.rows)
    beside, copies = probe.block_outputs(sample, first)
    if block := _first_difference(blocks, alone, beside):
        found.uncuttable = f"{block.label} gets a value from an earlier layer outside its input"
        return

    def first_rows(outputs: list[Values]) -> list[Values]:
        by_row = [[t for t in tensors(values) if t.dim() and len(t) % sample.rows == 0] for values in outputs]
        return [{"output": [t[: len(t) // sample.rows] for t in group]} for group in by_row]

    # Inside the model the rows may be on any axis, so only the output decides.
    if not close(first_rows(alone)[-1], first_rows(copies)[-1]):
        block = _first_difference(blocks, first_rows(alone), first_rows(copies)) or blocks[-1]
        found.changed_by_chunks = f"{block.label} mixes the rows of a batch"


def _takes_one_row(probe: Probe, sample: Batch, whole: list[Values]) -> bool:
    """Whether the model works on a single row. A bare squeeze() would drop the batch dimension."""
    try:
        (one,) = probe.block_outputs(sample.take(slice(1)))
    except Exception:
        return False
    return [tensor.dim() for tensor in tensors(one)] == [tensor.dim() for tensor in tensors(whole)]


def _is_random_in_eval(probe: Probe, sample: Batch) -> bool:
    with PrivateGenerators(0) as private:
        probe.block_outputs(sample)
    return private.calls > 0


def _first_difference(blocks: list[Block], first: list[Values], second: list[Values]) -> Block | None:
    return next((block for block, a, b in zip(blocks, first, second, strict=True) if not close(a, b)), None)
