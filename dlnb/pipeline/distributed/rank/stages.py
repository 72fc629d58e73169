"""Runs one rank's stages: their forward and backward passes, the update and validation."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from dlnb.pipeline.common import autograd_graphs
from dlnb.pipeline.common.devices import autocast, state_tensors
from dlnb.pipeline.common.torch_internals import Term
from dlnb.pipeline.common.trees import to_device
from dlnb.pipeline.distributed.protocol import pickling
from dlnb.pipeline.distributed.protocol.messages import BatchRequest, RankCode, RankSetup, Report
from dlnb.pipeline.distributed.protocol.process_group import Group, OutOfSync, collective
from dlnb.pipeline.distributed.rank import all_reduce
from dlnb.pipeline.distributed.rank.forward_backward import Forward, StepContext, Training
from dlnb.pipeline.distributed.rank.p2p import Exchange, PeerFailed, ShapeHistory
from dlnb.pipeline.distributed.rank.shard import Shard
from dlnb.pipeline.distributed.rank.stage import Stage, StageContext
from dlnb.pipeline.loss.chunk_losses import ChunkLosses
from dlnb.pipeline.model import hooks
from dlnb.pipeline.model.batchnorm import Seen, Statistics
from dlnb.pipeline.model.buffers import Buffers
from dlnb.pipeline.optim import update
from dlnb.pipeline.plans import schedule
from dlnb.pipeline.rng.per_chunk import ChunkRng
from dlnb.pipeline.runtime.device_copies import DeviceCopier
from dlnb.pipeline.runtime.evaluate import Evaluator
from dlnb.pipeline.runtime.timeline import Timeline
from dlnb.pipeline.split.blocks import Values
from dlnb.pipeline.split.export.traced_blocks import run_piece


class RankStages:
    def __init__(
        self,
        group: Group,
        shard: Shard,
        setup: RankSetup,
        code: RankCode,
        working: Callable[[], AbstractContextManager[None]],
        check: Callable[[], None],
    ) -> None:
        self._group, self._shard, self._setup, self._code = group, shard, setup, code
        self._plan, self._working = setup.plan, working
        self._replica, position = divmod(self._plan.ranks.index(group.rank), self._plan.lanes)
        self._pipeline = self._plan.ranks[self._replica * self._plan.lanes :][: self._plan.lanes]
        self._peers = tuple(sorted(self._plan.ranks[position :: self._plan.lanes]))
        self.owned = [number for number in shard.tensors if setup.holders[number][0] == group.rank]
        self._shared = defaultdict(list)
        for number, tensor in sorted(shard.tensors.items()):
            if tensor.requires_grad and len(setup.holders[number]) > 1:
                self._shared[setup.holders[number]].append(tensor)
        pieces = [piece for program in code.programs for piece in program.pieces if piece]
        roots: list[Any] = [block.module for blocks in code.stages.values() for block in blocks]
        roots += [*(norm for piece in pieces for norm in piece.norms), code.objective and code.objective.loss]
        layers = nn.ModuleList(root for root in roots if isinstance(root, nn.Module))
        self._buffers = [(layer, dict(layer._buffers)) for layer in layers.modules() if layer._buffers]
        self._rng, self._copier = ChunkRng(setup.seed, ()), DeviceCopier([group.device])
        self._context = StageContext(self._rng, setup.precision, Statistics(layers), setup.buffer_writers, check)
        self._undo: Buffers | None = None
        self._shape_history: dict[schedule.Schedule, ShapeHistory] = {}
        self.peaks: dict[int, int] = {}

    def rewind(self) -> None:
        """Restores the buffers if a batch has run and no update has followed it."""
        if self._undo:
            self._undo.restore()
        self._undo = None

    def train(self, request: BatchRequest, record_memory: bool) -> Report:
        plan, group, everyone = self._plan, self._group, tuple(sorted(self._plan.ranks))
        tasks = schedule.build(plan.schedule, plan.stages, request.chunks, plan.lanes)
        twice = request.whole and plan.schedule != "gpipe"
        exchange = self._exchange(request, [schedule.forward_only(tasks)] * twice + [tasks])
        before, loss, terms = self._rng.fingerprint([group.device]), 0.0, list[list[Term]]()
        if request.timed:
            with collective():
                dist.barrier(group.for_control[everyone])  # So that the ranks' clocks start together.
        timeline = Timeline([group.device] * plan.stages, request.timed)
        with hooks.deferred(self._shard.tensors.values()), self._context.statistics.deferred(self._pool):
            with self._draining_on_error(exchange):
                for tensor in self._shard.tensors.values():
                    tensor.grad = None
                self._undo = Buffers(layer for layer, _ in self._buffers)
                if request.chunks:
                    loss, terms = self._passes(request, exchange, timeline, record_memory)
            with collective():
                failed = bool(exchange.failure)
                if plan.replicas > 1 or any(len(ranks) > 1 for ranks in self._setup.holders.values()):
                    failed = all_reduce.any_rank(group, everyone, failed)
                for ranks, weights in sorted(self._shared.items()) if not failed else ():
                    all_reduce.add_gradients(group, ranks, weights)
            if failed:
                raise exchange.failure or PeerFailed()
        used_global_rng = self._rng.fingerprint([group.device]) != before
        spans = tuple(span._replace(stage=span.stage + self._replica * plan.stages) for span in timeline.spans())
        return Report(loss, terms, self._unscale_and_measure(request), spans, used_global_rng, self._rng.rng_modes)

    def _passes(
        self, request: BatchRequest, exchange: Exchange, timeline: Timeline, record_memory: bool
    ) -> tuple[float, list[list[Term]]]:
        assert self._undo
        context, objective = self._step_context(request, exchange, timeline, record_memory), self._code.objective

        def loss(part: int, output: Any, target: Any) -> Tensor:
            assert objective
            statistics, chunk = self._context.statistics, request.first + part
            statistics.at(len(self._rng.rng_modes) - 1, chunk)  # The loss may call the model.
            with self._in_loss(request.key, chunk):
                value = objective(output, to_device(target, self._group.device))
            statistics.at(None, chunk)
            return value

        losses = ChunkLosses(pickling.unpack(request.targets), request.scale, loss)
        Training(context, self._inputs(request, exchange), losses).run(self._undo.restore)
        if record_memory:
            self.peaks = {index: context.stages[index].peak for index in self._code.stages}
        return losses.value(), [[Term(kind, tuple(map(float, by))) for kind, by in found] for found in losses.terms]

    @contextmanager
    def _in_loss(self, key: object, part: int) -> Iterator[None]:
        with autocast(self._group.device, self._setup.precision), self._rng.guard_loss((key, part), self._group.device):
            yield

    def _unscale_and_measure(self, request: BatchRequest) -> update.GradientNorm:
        """Undoes the loss scale, and returns the norm of the gradients that this rank owns."""
        if request.constant_rng:
            return update.GradientNorm(0.0, None)
        gradients, owned = self._gradients(), {self._shard.infos[number].name for number in self.owned}
        update.multiply(gradients.values(), 1 / request.scale)
        return update.measure({name: gradient for name, gradient in gradients.items() if name in owned})

    def _gradients(self) -> dict[str, Tensor]:
        names = {tensor: self._shard.infos[number].name for number, tensor in self._shard.tensors.items()}
        return update.gradients_of(self._shard.optimizer, names)

    def update(self, factor: float | None, settings: list[dict[str, Any]]) -> None:
        """`factor` clips the gradients. If it is None, the step is skipped and only the buffers change."""
        self._undo = None
        self._keep_buffers()
        if factor is not None:
            update.multiply(self._gradients().values() if factor != 1 else (), factor)
            self._shard.step(settings)

    def evaluate(self, request: BatchRequest, step: int, evaluator: Evaluator | None) -> Evaluator | None:
        """Runs a validation batch. The rank with the last stage adds it to `evaluator`, or to a new Evaluator."""
        plan, objective = self._plan, self._code.objective
        tasks = schedule.build(plan.schedule, plan.stages, request.chunks, plan.lanes)
        exchange = self._exchange(request, [schedule.forward_only(tasks)])
        with self._draining_on_error(exchange):
            context = self._step_context(request, exchange, Timeline([self._group.device] * plan.stages, False))
            forward = Forward(context, self._inputs(request, exchange))
            if objective:
                evaluator = evaluator or Evaluator(objective, self._code.metrics, self._group.device, step)
                outputs, in_loss = partial(forward.outputs, grad=False), partial(self._in_loss, request.key)
                evaluator.add(outputs, pickling.unpack(request.targets), in_loss)
            else:
                forward.outputs(lambda _, output: output, grad=False)
        self._keep_buffers()
        if exchange.failure:
            raise exchange.failure
        return evaluator

    def memory(self, peaks: dict[int, int]) -> dict[int, int]:
        found, earlier = {}, set[Tensor]()
        for index, blocks in self._code.stages.items():
            held = {t for block in blocks for t in (*block.module.parameters(), *block.module.buffers())} - earlier
            gradients = [tensor.grad for tensor in held if tensor.grad is not None]
            state = state_tensors(self._shard.optimizer, held)
            found[index] = peaks[index] + autograd_graphs.size([*held, *gradients, *state])
            earlier |= held
        return found

    def _exchange(self, request: BatchRequest, passes: list[schedule.Schedule]) -> Exchange:
        self._rng.rng_modes, self._rng.constant_rng = request.rng_modes, request.constant_rng
        passes = passes if request.chunks else []
        return Exchange(self._group, self._pipeline, passes, self._working, self._shape_history)

    @contextmanager
    def _draining_on_error(self, exchange: Exchange) -> Iterator[None]:
        """After an error, goes through the rest of the schedule so that no other rank is left waiting."""
        try:
            yield
        except OutOfSync:
            raise
        except BaseException as error:
            exchange.give_up(error)

    def _step_context(
        self, request: BatchRequest, exchange: Exchange, timeline: Timeline, record_memory: bool = False
    ) -> StepContext:
        device, stages = self._group.device, []
        for index, sizes in enumerate(self._plan.segments):
            blocks = self._code.stages.get(index, [])
            stages.append(Stage(blocks, device, self._context, request.key, sizes, record_memory, request.first))
        plan = dataclasses.replace(self._plan, chunks=request.chunks)
        return StepContext(plan, stages, exchange, self._copier, timeline, request.when)

    def _inputs(self, request: BatchRequest, exchange: Exchange) -> list[Values]:
        def with_program(chunk: int, values: Values) -> Values:
            if not request.programs:
                return values
            program = self._code.programs[request.programs[chunk]]
            return {"program": partial(run_piece, program, None), **values}

        exchange.with_program = with_program
        if request.inputs is None:
            return [{}] * request.chunks
        return [with_program(chunk, values) for chunk, values in enumerate(pickling.unpack(request.inputs))]

    def _pool(self, seen: Seen) -> None:
        if len(self._peers) > 1 and (norms := self._context.statistics.norms):
            with collective():
                all_reduce.pool_moments(self._group, self._peers, norms, seen)

    def _keep_buffers(self) -> None:
        """If a layer has replaced a buffer, moves the new values into the old tensor, which has the number."""
        for layer, known in self._buffers:
            for name, tensor in known.items():
                if tensor is not None and (new := layer._buffers[name]) is not None and new is not tensor:
                    tensor.data, layer._buffers[name] = new.detach(), tensor
