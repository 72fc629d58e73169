"""One rank's stages, and their passes over a batch."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from dlnb.pipeline.common import autograd_graphs
from dlnb.pipeline.common.devices import state_tensors
from dlnb.pipeline.common.torch_internals import Term
from dlnb.pipeline.distributed.protocol import pickling
from dlnb.pipeline.distributed.protocol.messages import Order, Part, Report, Seating
from dlnb.pipeline.distributed.protocol.process_group import Group, OutOfSync, together
from dlnb.pipeline.distributed.rank import all_reduce
from dlnb.pipeline.distributed.rank.p2p import Habits, PeerFailed, Relay
from dlnb.pipeline.distributed.rank.shard import Shard
from dlnb.pipeline.model import hooks
from dlnb.pipeline.model.batchnorm import Seen, Statistics
from dlnb.pipeline.model.buffers import Buffers
from dlnb.pipeline.optim import update
from dlnb.pipeline.plans import schedule
from dlnb.pipeline.rng.per_chunk import ChunkRng
from dlnb.pipeline.runtime.device_copies import DeviceCopier
from dlnb.pipeline.runtime.evaluate import Evaluator, guarded_loss
from dlnb.pipeline.runtime.forward_backward import Forward, StepContext, Training
from dlnb.pipeline.runtime.stage import Stage, StageContext
from dlnb.pipeline.runtime.timeline import Timeline
from dlnb.pipeline.split.blocks import Values
from dlnb.pipeline.split.export.traced_blocks import run_piece


class Lane:
    def __init__(
        self,
        group: Group,
        shard: Shard,
        seating: Seating,
        part: Part,
        working: Callable[[], AbstractContextManager[None]],
        check: Callable[[], None],
    ) -> None:
        self._group, self._shard, self._seating, self._part = group, shard, seating, part
        self._plan, self._working = seating.plan, working
        self._replica, lane = divmod(self._plan.seats.index(group.rank), self._plan.lanes)
        self._pipeline = self._plan.seats[self._replica * self._plan.lanes :][: self._plan.lanes]
        self._twins = tuple(sorted(self._plan.seats[lane :: self._plan.lanes]))
        self.owned = [number for number in shard.tensors if seating.holders[number][0] == group.rank]
        self._shared = defaultdict(list)
        for number, tensor in sorted(shard.tensors.items()):
            if tensor.requires_grad and len(seating.holders[number]) > 1:
                self._shared[seating.holders[number]].append(tensor)
        pieces = [piece for program in part.programs for piece in program.pieces if piece]
        roots: list[Any] = [block.module for blocks in part.stages.values() for block in blocks]
        roots += [*(norm for piece in pieces for norm in piece.norms), part.objective and part.objective.loss]
        layers = nn.ModuleList(root for root in roots if isinstance(root, nn.Module))
        self._buffers = [(layer, dict(layer._buffers)) for layer in layers.modules() if layer._buffers]
        self._draws, self._links = ChunkRng(seating.seed, ()), DeviceCopier([group.device])
        self._conditions = StageContext(self._draws, seating.precision, Statistics(layers), seating.writers, check)
        self._undo: Buffers | None = None
        self._habits: dict[schedule.Schedule, Habits] = {}
        self.peaks: dict[int, int] = {}

    def rewind(self) -> None:
        """Undoes the passes that no update has followed."""
        if self._undo:
            self._undo.restore()
        self._undo = None

    def train(self, order: Order, weigh: bool) -> Report:
        plan, group, everyone = self._plan, self._group, tuple(sorted(self._plan.seats))
        tasks = schedule.build(plan.schedule, plan.stages, order.chunks, plan.lanes)
        twice = order.whole and plan.schedule != "gpipe"
        relay = self._relay(order, [schedule.forward_only(tasks)] * twice + [tasks])
        before, loss, terms = self._draws.fingerprint([group.device]), 0.0, list[list[Term]]()
        if order.timed:
            with together():
                dist.barrier(group.words_among(everyone))  # So that the ranks' clocks start together.
        timeline = Timeline([group.device] * plan.stages, order.timed)
        with hooks.deferred(self._shard.tensors.values()), self._conditions.statistics.deferred(self._pool):
            with self._unstranded(relay):
                for tensor in self._shard.tensors.values():
                    tensor.grad = None
                self._undo = Buffers(layer for layer, _ in self._buffers)
                if order.chunks:
                    loss, terms = self._passes(order, relay, timeline, weigh)
            with together():
                alone = all(len(ranks) == 1 for ranks in self._seating.holders.values()) and plan.replicas == 1
                failed = bool(relay.failure) if alone else all_reduce.anyone(group, everyone, bool(relay.failure))
                for ranks, weights in sorted(self._shared.items()) if not failed else ():
                    all_reduce.add_gradients(group, ranks, weights)
            if failed:
                raise relay.failure or PeerFailed()
        drew = self._draws.fingerprint([group.device]) != before
        spans = tuple(span._replace(stage=span.stage + self._replica * plan.stages) for span in timeline.spans())
        return Report(loss, terms, self._unscaled(order), spans, drew, self._draws.guards[-1])

    def _passes(self, order: Order, relay: Relay, timeline: Timeline, weigh: bool) -> tuple[float, list[list[Term]]]:
        assert self._undo
        route, objective = self._route(order, relay, timeline, weigh), self._part.objective
        training = Training(route, self._inputs(order, relay), pickling.unpack(order.aim), order.scale)
        loss: Any = objective and guarded_loss(objective, self._conditions, self._group.device, order.key, order.first)
        value = training.run(loss, self._undo.restore)
        if weigh:
            self.peaks = {index: route.stages[index].peak for index in self._part.stages}
        return value, [[Term(kind, tuple(map(float, by))) for kind, by in found] for found in training.terms]

    def _unscaled(self, order: Order) -> update.GradientNorm:
        if order.stilled:
            return update.GradientNorm(0.0, None)
        gradients, owned = self._gradients(), {self._shard.traits[number].name for number in self.owned}
        update.multiply(gradients.values(), 1 / order.scale)
        return update.measure({name: gradient for name, gradient in gradients.items() if name in owned})

    def _gradients(self) -> dict[str, Tensor]:
        names = {tensor: self._shard.traits[number].name for number, tensor in self._shard.tensors.items()}
        return update.gradients_of(self._shard.optimizer, names)

    def update(self, factor: float | None, settings: list[dict[str, Any]]) -> None:
        """With no `factor`, the step changes only the buffers."""
        self._undo = None
        self._keep_buffers()
        if factor is not None:
            update.multiply(self._gradients().values() if factor != 1 else (), factor)
            self._shard.step(settings)

    def judge(self, order: Order, step: int, judge: Evaluator | None) -> Evaluator | None:
        """With the last stage, adds the batch to `judge`, or to a new one."""
        plan, objective = self._plan, self._part.objective
        tasks = schedule.build(plan.schedule, plan.stages, order.chunks, plan.lanes)
        relay = self._relay(order, [schedule.forward_only(tasks)])
        with self._unstranded(relay):
            route = self._route(order, relay, Timeline([self._group.device] * plan.stages, False))
            forward = Forward(route, self._inputs(order, relay))
            if objective:
                judge = judge or Evaluator(objective, self._part.metrics, self._group.device, step)
                judge.add(forward, pickling.unpack(order.aim), self._conditions, order.key)
            else:
                forward.outputs(lambda _, output: output, grad=False)
        self._keep_buffers()
        if relay.failure:
            raise relay.failure
        return judge

    def memory(self, peaks: dict[int, int]) -> dict[int, int]:
        found, earlier = {}, set[Tensor]()
        for index, blocks in self._part.stages.items():
            held = {t for block in blocks for t in (*block.module.parameters(), *block.module.buffers())} - earlier
            gradients = [tensor.grad for tensor in held if tensor.grad is not None]
            found[index] = peaks[index] + autograd_graphs.size(
                [*held, *gradients, *state_tensors(self._shard.optimizer, held)]
            )
            earlier |= held
        return found

    def _relay(self, order: Order, passes: list[schedule.Schedule]) -> Relay:
        self._draws.guards, self._draws.stilled = order.guards, order.stilled
        return Relay(self._group, self._pipeline, passes if order.chunks else [], self._working, self._habits)

    @contextmanager
    def _unstranded(self, relay: Relay) -> Iterator[None]:
        try:
            yield
        except OutOfSync:
            raise
        except BaseException as error:
            relay.give_up(error)

    def _route(self, order: Order, relay: Relay, timeline: Timeline, weigh: bool = False) -> StepContext:
        device, stages = self._group.device, []
        for index, sizes in enumerate(self._plan.segments):
            blocks = self._part.stages.get(index, [])
            stages.append(Stage(blocks, device, self._conditions, order.key, sizes, weigh, order.first))
        return StepContext(
            dataclasses.replace(self._plan, chunks=order.chunks), stages, relay, self._links, timeline, order.when
        )

    def _inputs(self, order: Order, relay: Relay) -> list[Values]:
        def carried(chunk: int, values: Values) -> Values:
            if not order.programs:
                return values
            program = self._part.programs[order.programs[chunk]]
            return {"program": partial(run_piece, program, None), **values}

        relay.carried = carried
        if order.inputs is None:
            return [{}] * order.chunks
        return [carried(chunk, values) for chunk, values in enumerate(pickling.unpack(order.inputs))]

    def _pool(self, seen: Seen) -> None:
        if len(self._twins) > 1 and (norms := self._conditions.statistics.norms):
            with together():
                all_reduce.pool_moments(self._group, self._twins, norms, seen)

    def _keep_buffers(self) -> None:
        """A layer may have replaced one, and the engine knows it by its tensor."""
        for layer, known in self._buffers:
            for name, tensor in known.items():
                if tensor is not None and (new := layer._buffers[name]) is not None and new is not tensor:
                    tensor.data, layer._buffers[name] = new.detach(), tensor
