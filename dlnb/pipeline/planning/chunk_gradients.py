"""Checks that a batch's chunks give the gradients of the whole batch, and checks again when the model has changed.

Equal outputs are not enough: a backward pass or a term of the model's own loss can mix the rows too.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dlnb.machine.memory import is_out_of_memory
from dlnb.pipeline.common import autograd_graphs
from dlnb.pipeline.common.compare_tensors import close, negated, norm, tolerance
from dlnb.pipeline.common.torch_internals import RANDOM_OPS, Term, loss_terms
from dlnb.pipeline.common.trees import tensors, to_device
from dlnb.pipeline.data.batch import Batch, join
from dlnb.pipeline.loss import builtin_losses, verify_count
from dlnb.pipeline.loss.objective import Objective
from dlnb.pipeline.model import attributes
from dlnb.pipeline.model.batchnorm import CHANGED_BY_BATCH_NORM, batch_norms
from dlnb.pipeline.model.buffers import Buffers
from dlnb.pipeline.model.deterministic import without_dropout, without_graph
from dlnb.pipeline.model.sandbox import zeros_randomised
from dlnb.pipeline.planning.layer_behaviour import fails_on_a_part
from dlnb.pipeline.planning.model_settings import Settings
from dlnb.pipeline.planning.trials import TooManyRows, Trial, Trials
from dlnb.pipeline.rng.chunk_generators import Seeds
from dlnb.pipeline.runtime import chunk as chunks
from dlnb.pipeline.runtime import pipeline, recompute
from dlnb.pipeline.runtime.chunk import Chunk
from dlnb.pipeline.runtime.layout import RunAgain
from dlnb.pipeline.split.blocks import Block

# Which of these a graph has depends on the tensors' sizes and devices, and not on what the model computes.
_ONLY_RESHAPE = (
    "View",
    "Reshape",
    "Clone",
    "Copy",
    "Expand",
    "Squeeze",
    "queeze",
    "Alias",
    "Transfer",
    "Move",
    "Slice",
    "StandIn",
)
_MOST_RECOUNTS = 16
_SELDOMER = 2  # Each comparison of a later batch comes after this many times the steps.


class Verdict(NamedTuple):
    difference: str = ""  # Why chunks change the gradients, as a clause.
    fails: bool = False  # The model can't even run in chunks.
    one_at_a_time: str = ""  # Why chunks are exact only if they aren't in the model at once.


class GraphShapes:
    """The autograd graphs that chunks have made. A new one means that the model has taken another branch."""

    def __init__(self) -> None:
        self._sizes: set[tuple[int, int]] = set()
        self._counts: set[object] = set()
        self._names: set[frozenset[str]] = set()

    def add(self, chunk: Chunk, output: Any) -> bool:
        """Returns whether the graph is new. Experts vary the number of operations without end, so that has a limit."""
        if (size := (chunk.nodes, chunk.generators.draws)) in self._sizes:
            return False
        found = (node.name() for node in autograd_graphs.nodes(tensor.grad_fn for tensor in tensors(output)))
        names = Counter(name for name in found if not any(word in name for word in _ONLY_RESHAPE))
        counts = frozenset(names.items()), size[1]
        is_new = frozenset(names) not in self._names or (
            counts not in self._counts and len(self._counts) < _MOST_RECOUNTS
        )
        self._sizes.add(size)
        self._counts.add(counts)
        self._names.add(frozenset(names))
        return is_new


class ChunkGradients:
    """Runs the model's own forward and backward on a few rows: whole, and in two chunks.

    Some mixing needs more rows, or certain rows: a median, an expert's capacity, a pair with the same label. So the
    forward pass of the whole batch, which needs little memory, is compared with those of its chunks too.
    """

    def __init__(
        self, trials: Trials, objective: Objective, min_rows: int, interleave: bool, shapes: GraphShapes
    ) -> None:
        """With `interleave`, the two chunks take turns at every block, which shows any state that they would share."""
        self.trials, self.objective, self.min_rows, self.shapes = trials, objective, min_rows, shapes
        self._model, self._interleave = trials.blocks.model, interleave
        self._known: dict[int, str] = {}  # What `compare` found, by the switches that it ran with.
        self._magnitudes: set[tuple[int, int, int]] = set()  # All that the model's numbers have had so far.
        self._for_good = ""  # A difference that no change of the settings can end.
        self.chunks = 0  # How many the plan has. With 0, only a few rows are compared.
        self._next_step = _SELDOMER  # At this step the batch is compared, even if the model has not changed.

    def remember(self, settings: Settings, difference: str) -> None:
        self._known[settings.switches] = difference
        self._magnitudes |= settings.magnitudes

    def at_step(self, batch: Batch, step: int) -> str:
        """Why chunks change the gradients. It runs the model only if its settings or the form of the batch are new."""
        if self._for_good:
            return self._for_good
        settings = Settings.of(self._model, batch)
        if not settings.magnitudes <= self._magnitudes:  # A term that was too small to show may show now.
            self._known = {switches: reason for switches, reason in self._known.items() if reason}
        if settings.switches not in self._known and (difference := self._in_mid_run(batch, step, None)) is not None:
            self.remember(settings, difference)
        elif self.chunks and step >= self._next_step and not self._known.get(settings.switches):
            self._next_step = _SELDOMER * step
            self.trials.when = _comparing(step)
            self._for_good = self._on_all_rows(batch, _constant(None), guard_writes=True)
        return self._for_good or self._known.get(settings.switches, "")

    def at_branch(self, batch: Batch, step: int, seeds: Seeds) -> None:
        """Compares again, in the branches that `seeds` take. If chunks differ there, `at_step` says so for good."""
        self._for_good = self._in_mid_run(batch, step, seeds) or ""

    def _in_mid_run(self, batch: Batch, step: int, seeds: Seeds | None) -> str | None:
        if batch_norms(self._model):
            return CHANGED_BY_BATCH_NORM
        self._model.zero_grad()  # The last step's gradients would take the room that the check needs.
        self.trials.when, self.trials.needs.careful = _comparing(step), True
        try:
            verdict = self.compare(batch, seeds)
        except TooManyRows:
            return "there is no room to compare chunks with a whole batch, now that the model has changed"
        if verdict and verdict.one_at_a_time:
            self.trials.needs.one_at_a_time = verdict.one_at_a_time
        return verdict.difference if verdict else None

    def compare(self, batch: Batch, seeds: Seeds | None = None, guard_writes: bool = True) -> Verdict | None:
        """None if these rows can't tell. If the model fails on a single row, this raises `min_rows` to 2."""
        if not batch.cuttable or batch.rows < 2 * self.min_rows:
            return None
        verdict = self._on_few_rows(batch, seeds := _constant(seeds), guard_writes)
        if (
            self.chunks
            and not (verdict and verdict.difference)
            and (why := self._on_all_rows(batch, seeds, guard_writes))
        ):
            return Verdict(why)
        return verdict

    def _on_all_rows(self, batch: Batch, seeds: Seeds, guard_writes: bool) -> str:
        """Why the chunks' forward passes differ from the batch's. If that doesn't fit, as many rows as do are taken."""

        def attempt(part: Batch, backward: bool) -> Verdict | None:
            parts = [part, *part.chunks(max(2, self.chunks * part.rows // batch.rows), self.min_rows)]
            return self.trials.attempt(
                part.rows,
                lambda trial: _Comparison(self, trial, seeds, guard_writes, backward).run(parts, False),
                backward,
            )

        part = batch
        while part.rows > 2 * self.min_rows:
            verdict = None
            try:
                verdict = attempt(part, backward=False)
                # Without a graph, a model may fail, and the chunks' weights in its loss can't be verified.
                if verdict and verdict.difference and (verdict.fails or self.objective.own_count):
                    verdict = attempt(part, backward=True)
            except TooManyRows:
                if not verdict or verdict.fails:
                    part = part.take(slice(part.rows // 2))
                    continue
            return verdict.difference if verdict else ""
        return ""

    def _on_few_rows(self, batch: Batch, seeds: Seeds, guard_writes: bool) -> Verdict | None:
        rows = self.objective.telling_indices(batch, 2 * self.min_rows)
        # Each part is cut from the batch, where a tensor that all rows share can't be taken for rows.
        parts = [batch.take(each) for each in (rows, rows[: self.min_rows], rows[self.min_rows :])]

        def attempt(interleave: bool, parts: list[Batch] = parts) -> Verdict | None:
            def work(trial: Trial) -> Verdict | None:
                return _Comparison(self, trial, seeds, guard_writes, backward=True).run(parts, interleave)

            return self.trials.attempt(len(rows), work, keeps_gradients=True)

        interleave = self._interleave and not self.trials.needs.one_at_a_time
        # Short sequences take little time and memory. But a model may need the whole length.
        if (short := self.objective.shortened(parts)) and (verdict := attempt(interleave, short)) == Verdict():
            return verdict
        verdict = attempt(interleave)
        if interleave and verdict and verdict.difference and (in_turn := attempt(False)) != verdict:
            if in_turn and not in_turn.difference:
                return Verdict(one_at_a_time="its layers pass a value to each other outside their inputs")
            verdict = in_turn
        if verdict and verdict.fails and self.min_rows == 1 and batch.rows >= 4:
            self.min_rows = 2  # A bare squeeze() drops the dimension of a single row.
            return self._on_few_rows(batch, seeds, guard_writes)
        return verdict


def _constant(seeds: Seeds | None) -> Seeds:
    return replace(seeds or Seeds(0, "trial"), constant=True, streams=set(), counted=set())


def _comparing(step: int) -> str:
    return f"while comparing chunks with the whole batch, at step {step}"


class _Comparison:
    def __init__(self, check: ChunkGradients, trial: Trial, seeds: Seeds, guard_writes: bool, backward: bool) -> None:
        self._backward = backward
        self._trial, self._seeds, self._guard_writes, self._shapes = trial, seeds, guard_writes, check.shapes
        objective, self._model = check.objective, trial.trials.blocks.model
        self._objective, self._by_loss = objective, objective.is_own or (objective.splits and not objective.is_custom)
        self._outputs: list[list[Tensor]] = []  # Of the whole and of each chunk: the loss, or else the model's outputs.
        self._terms: list[list[Term]] = []
        self._gradients: list[Tensor] = []  # Those that the backward pass of the whole began with.
        self._sums: dict[Block, list[list[Tensor]]] = defaultdict(list)  # For each call, `_sums_of` its outputs.

    def run(self, parts: list[Batch], interleave: bool) -> Verdict | None:
        model, write_guard = self._model, self._trial.write_guard
        weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        shares = self._objective.weights(parts[1:]) if self._by_loss else []
        with zeros_randomised(model, write_guard), without_dropout(model) if RANDOM_OPS.problem else nullcontext():
            for layer in model.modules():
                if isinstance(layer, nn.RNNBase):
                    layer.dropout = 0.0  # cuDNN's dropout can't be made constant.
            try:
                self._add_gradients(parts[:1], [1.0], False)
                sizes = {name: norm(weight.grad) for name, weight in weights.items() if weight.grad is not None}
                for name in sizes:
                    negated(weights[name].grad)  # type: ignore[arg-type]
                # The first call may have filled a cache, so only the changes of later calls count.
                buffers, writes, counters = Buffers(model.modules()), write_guard.writes, attributes.counters(model)
                self._add_gradients(parts[1:], shares, interleave)
            except Exception as error:
                if is_out_of_memory(error) or isinstance(error, RunAgain):
                    raise
                if isinstance(error, _NotRows):
                    return Verdict("the first dimension of the model's output is not the rows", True)
                return Verdict(fails_on_a_part(error), True)
            if buffers.changed() or writes != write_guard.writes or attributes.changed_counter(counters, model):
                return Verdict("the model changes its own tensors or attributes at every call")
            errors = {name: norm(weight.grad) for name, weight in weights.items() if weight.grad is not None}
        if (
            self._backward and not 0 < sum(sizes.values()) < math.inf
        ):  # The rows have no labels, or half precision has overflowed.
            return None
        if self._terms and not self._objective.is_sum and verify_count.correction(shares, self._terms[1:]) is not None:
            return None  # A step would notice that too, and would run again.
        return Verdict(self._difference(sizes, errors, shares))

    def _difference(self, sizes: dict[str, float], errors: dict[str, float], shares: list[float]) -> str:
        dtypes = [weight.dtype for weight in self._model.parameters() if weight.is_floating_point()]
        coarsest = max(*dtypes, self._trial.trials.precision or torch.float64, key=lambda each: torch.finfo(each).eps)
        rounding = tolerance(coarsest, cuda=False)
        # Rounding can flip a ReLU, and many float64 models compute their norms in float32. In half precision, a
        # small gradient can be mostly rounding error, so it is compared on the scale of the largest.
        allowed = min(0.1, max(1e-5, 100 * rounding, 0.05 * torch.cuda.is_initialized()))
        floor = max(sizes.values(), default=0) / (1 if rounding > 0.01 else 100)
        wrong = [name for name, error in errors.items() if error > allowed * max(sizes.get(name, 0), floor)]
        whole, *pieces = self._outputs
        if self._by_loss:
            joined = [sum(share * loss for share, (loss,) in zip(shares, pieces, strict=True) if share)]
        else:
            joined = join(pieces)
        dtype = torch.float32 if coarsest is torch.float64 else coarsest
        if not wrong and close(whole, joined, dtype):
            return ""
        for block, calls in self._sums.items():
            # The sums add up wherever the rows are in a tensor. An output without rows is the same in each chunk.
            for own, *others in zip(*calls, strict=False) if len(calls) == len(self._outputs) else ():
                if not (close(own, sum(others), dtype) or close(own, others[0], dtype)):
                    return f"{block.label} mixes the rows of a batch, or treats them by their place"
        what = f"{wrong[-1]} another gradient" if wrong else "another result"
        return f"chunks give {what} than the whole batch does"

    def _add_gradients(self, parts: list[Batch], shares: list[float], interleave: bool) -> None:
        done = [0] * len(self._gradients)  # For each output, how many of its rows earlier chunks had.

        def after_forward(chunk: Chunk, output: Any) -> pipeline.Start:
            output = self._objective(output, None) if self._objective.is_own else output
            if self._backward:
                self._shapes.add(chunk, output)
            if self._by_loss:
                with chunk.model_code():
                    device = next(iter(tensors(output))).device
                    roots = [self._objective(output, to_device(parts[chunk.number].target, device))]
                if self._objective.own_count and self._backward:
                    self._terms.append(list(loss_terms(roots[0].grad_fn)))
                share = shares[chunk.number]
                gradients = [torch.full_like(roots[0], share) if share else None]
            else:
                roots = tensors(output if self._objective.is_custom else builtin_losses.logits(output))
                gradients = self._from_outputs(roots, done, chunk.number == len(parts) - 1) if self._backward else []
            self._outputs.append([root.detach() for root in roots])
            return lambda: (roots, gradients)

        shared = self._trial.begin(self, self._seeds, interleave, self._guard_writes)
        if self._backward:
            pipeline.train(shared, self._trial.inputs(*parts), after_forward)
        else:
            with without_graph():
                pipeline.forward(shared, self._trial.inputs(*parts), after_forward)

    def _from_outputs(self, roots: list[Tensor], done: list[int], is_last: bool) -> list[Any]:
        """The user's own loss is not called. Each chunk starts with its rows of the gradients of the whole."""
        if not self._outputs:
            self._gradients = list(map(autograd_graphs.uneven_gradient, roots))
            return self._gradients
        if len(roots) != len(self._gradients) or not all(each.dim() for each in (*roots, *self._gradients)):
            raise _NotRows
        found = []
        for place, (root, whole) in enumerate(zip(roots, self._gradients, strict=True)):
            found.append(whole[done[place] :][: len(root)])
            done[place] += len(root)
            if found[-1].shape != root.shape or (is_last and done[place] != len(whole)):
                raise _NotRows
        return found

    def __call__(self, block: Block, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        chunk, result = chunks.current(), function(*args, **kwargs)
        if recompute.phase() != "recomputing" and not (chunk and chunk.in_backward):
            found = [each.detach() for each in tensors(result) if each.is_floating_point() and not each.is_sparse]
            self._sums[block].append([total for each in found for total in _sums_of(each)])
        return result


def _sums_of(output: Tensor) -> list[Tensor]:
    """Of its absolute values and its squares. After a LayerNorm, the squares alone have the same sum for any input."""
    wide = torch.promote_types(output.dtype, torch.float32)
    return [torch.linalg.vector_norm(output, power, dtype=wide) ** power for power in (1, 2)]


class _NotRows(Exception):
    """The chunks' outputs, joined, don't have the shapes of the whole's."""
