"""Sends activations and gradients between ranks, in the order that torch.distributed.pipelining's runtime sets.

torch's own PipelineStage fixes its shapes at the first step, takes only tensors, and turns a missing gradient into
zeros. So the runtime gets dlnb's stages instead, which send a header that describes the tensors that follow. An empty
header means that the step has failed. Every rank then goes through the rest of its schedule without computing, so that
no rank is left waiting and all keep their weights.

gloo moves a tensor only once its receiver has posted a receive. So once a message has had the same shapes twice, its
receive is posted one chunk early. If the shapes then change, the sender first fills that receive with zeros.
"""

import pickle
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from dlnb.pipeline.common.devices import CPU
from dlnb.pipeline.common.error_notes import locate
from dlnb.pipeline.common.torch_internals import PIPELINING
from dlnb.pipeline.distributed.protocol import pickling
from dlnb.pipeline.distributed.protocol.pickling import TensorMeta
from dlnb.pipeline.distributed.protocol.process_group import Group, collective
from dlnb.pipeline.distributed.rank.p2p_order import RECEIVES, Kind, to_actions
from dlnb.pipeline.plans.schedule import Schedule, Task
from dlnb.pipeline.runtime.device_copies import PendingCopy

_HEADER = 1024  # The rest of a longer header follows in a second message.
_START, _REST, _PREFETCH = range(3)  # The tags of a header, of the rest of a long header, and of prefetched tensors.

ShapeHistory = dict[Task, tuple[list[TensorMeta], bool]]  # Each message's last shapes, and whether they repeated.


class PeerFailed(Exception):
    """Another rank has failed, and that rank reports why."""


class _Runtime(PIPELINING.runtime):  # type: ignore[misc,name-defined]
    def _initialize_stages(self, *_: Any, **__: Any) -> None:
        """Skipped: torch would run the layers on uninitialised memory, to find their shapes."""


class Exchange:
    """Exchanges the messages of one batch. Every rank goes through all of `passes`, even after a failure."""

    def __init__(
        self,
        group: Group,
        ranks: Sequence[int],
        passes: Sequence[Schedule],
        working: Callable[[], AbstractContextManager[None]],
        shape_history: dict[Schedule, ShapeHistory],
    ) -> None:
        self._shape_histories = shape_history
        self.group, self.ranks, self.position = group, ranks, ranks.index(group.rank)
        self.failure: BaseException | None = None
        self.with_program: Callable[[int, Any], Any] = lambda chunk, values: values  # For a traced model.
        self._passes, self._working = list(passes), working
        self._mailbox: dict[Task, Any] = {}

    def follow(self, tasks: Schedule, perform: Callable[[Task], None]) -> None:
        assert tasks == self._passes[0]
        self._perform = perform
        self._run(self._passes.pop(0))
        if self.failure:
            raise self.failure

    def give_up(self, failure: BaseException) -> None:
        self.failure = self.failure or failure
        while self._passes:
            self._run(self._passes.pop(0))

    def send(self, position: int, key: Task, item: PendingCopy) -> None:
        self._mailbox[key] = item.open()

    def receive(self, position: int, key: Task) -> PendingCopy:
        shapes, buffers, content = self._mailbox.pop(key)
        pairs = zip(shapes, buffers, strict=True)
        arrived = (buffer.to(self.group.device).requires_grad_(shape.requires_grad) for shape, buffer in pairs)
        value = pickling.unpack(content, dict(enumerate(arrived)))
        return PendingCopy(self.with_program(key.chunk, value) if key.action == "forward" else value, self.group.device)

    def perform(self, task: Task) -> None:
        if not self.failure:
            try:
                with self._working():
                    self._perform(task)
            except BaseException as error:
                self.failure = error

    def _run(self, tasks: Schedule) -> None:
        actions = to_actions(tasks, self.group.comm_device != CPU)
        own = sorted({task.stage for task in tasks[self.position]})
        stages = 1 + max(task.stage for per_rank in tasks for task in per_rank)
        self._headers: dict[Task, tuple[Tensor, Any]] = {}
        self._prefetched: dict[Task, tuple[list[Tensor], list[Any]]] = {}
        self._sending: list[Any] = []
        self._shape_history = self._shape_histories.setdefault(tasks, {})
        self._next_action = dict(pairwise(actions[self.position]))
        with collective(), torch.autograd.set_multithreading_enabled(False):
            for stage, kind, chunk, *_ in actions[self.position]:
                if kind in RECEIVES:  # Posted at the start, so that each header arrives while this rank computes.
                    task, header = Task(RECEIVES[kind], stage, chunk), torch.empty(_HEADER, dtype=torch.uint8)  # type: ignore[arg-type]
                    self._headers[task] = header, dist.irecv(header, self._source(task), tag=_tag(task, _START))
                    if not chunk:
                        self._prefetch(task)
            adapters: Any = [_Stage(self, stage, stages) for stage in own]
            runtime = _Runtime(adapters, 1 + max(task.chunk for task in tasks[0]))
            runtime.pipeline_order_with_comms = actions
            PIPELINING.run_actions(runtime)
            for _, work in self._sending:
                work.wait()

    def _source(self, task: Task) -> int:
        return self.ranks[(task.stage + (-1 if task.action == "forward" else 1)) % len(self.ranks)]

    def _expected(self, task: Task) -> list[TensorMeta] | None:
        """The shapes to prefetch, on which sender and receiver agree. None under NCCL, which has no message tags."""
        shapes, steady = self._shape_history.get(task, ([], False))
        return shapes if steady and self.group.comm_device == CPU else None

    def _record_shapes(self, task: Task, shapes: list[TensorMeta]) -> None:
        self._shape_history[task] = shapes, task in self._shape_history and self._shape_history[task][0] == shapes

    def _prefetch(self, task: Task) -> None:
        if (shapes := self._expected(task)) is not None:
            buffers, peer = [shape.empty(CPU) for shape in shapes], self._source(task)
            asked = [dist.irecv(each, peer, tag=_tag(task, _PREFETCH)) for each in _flat(shapes, buffers)]
            self._prefetched[task] = buffers, asked

    def sends(self, task: Task) -> list[dist.P2POp]:
        """The operations that send the input of `task` to the rank that runs it."""
        peer, expected = self.ranks[task.stage % len(self.ranks)], self._expected(task)
        content, shapes, flat = b"", None, list[Tensor]()
        if not self.failure:
            try:
                content, shapes, flat = self._packed(self._mailbox.pop(task))
                self._record_shapes(task, shapes)
            except Exception as error:
                locate(error, f"while stage {task.stage + 1}'s input was sent to its process")
                self.failure = error
        whole = bytearray(len(content).to_bytes(8, "little") + content).ljust(_HEADER)
        header = torch.frombuffer(whole, dtype=torch.uint8)
        for tag, part in zip((_START, _REST), [header[:_HEADER], header[_HEADER:]], strict=True):
            if len(part):
                self._sending.append((part, dist.isend(part, peer, tag=_tag(task, tag))))
        prefetched = list[Tensor]()
        if expected is not None and shapes == expected:
            prefetched, flat = flat, []
        elif expected is not None:
            prefetched = _flat(expected, [shape.empty(CPU).zero_() for shape in expected])
        tagged = [*((each, _tag(task, _PREFETCH)) for each in prefetched), *((each, 0) for each in flat)]
        return [dist.P2POp(dist.isend, tensor, peer, self.group.tensors, tag) for tensor, tag in tagged]

    def _packed(self, value: Any) -> tuple[bytes, list[TensorMeta], list[Tensor]]:
        found: dict[Tensor, int] = {}
        if isinstance(value, dict):
            value = {name: item for name, item in value.items() if name != "program"}
        content = pickling.Packer.numbering(found).pack(value)
        shapes = list(map(TensorMeta.of, found))
        flat = [each.to(self.group.comm_device) for each in _flat(shapes, found)]
        return pickle.dumps((shapes, content)), shapes, flat

    def receives(self, task: Task) -> list[dist.P2POp]:
        self._prefetch(task._replace(chunk=task.chunk + 1))
        kind = Kind.RECV_F if task.action == "forward" else Kind.RECV_B
        following = self._next_action[PIPELINING.action(task.stage, kind, task.chunk)]
        if task.action == "backward" and (following.stage_index, following.microbatch_index) == task[1:]:
            self.perform(task._replace(action="recompute"))  # Recompute while the gradient is on its way.
        expected, (buffers, asked) = self._expected(task), self._prefetched.pop(task, ([], []))
        header = self._header(task)
        for work in asked:
            work.wait()
        if header is None:
            self.failure = self.failure or PeerFailed()
            return []
        (shapes, content), due = header, list[Tensor]()
        self._record_shapes(task, shapes)
        if shapes != expected:
            buffers = [shape.empty(self.group.comm_device) for shape in shapes]
            due = _flat(shapes, buffers)
        self._mailbox[task] = shapes, buffers, content
        return [dist.P2POp(dist.irecv, tensor, self._source(task), self.group.tensors) for tensor in due]

    def _header(self, task: Task) -> Any:
        header, work = self._headers.pop(task)
        work.wait()
        size = int.from_bytes(header[:8].numpy().tobytes(), "little")
        if size + 8 > _HEADER:
            header = torch.cat([header, torch.empty(size + 8 - _HEADER, dtype=torch.uint8)])
            dist.recv(header[_HEADER:], self._source(task), tag=_tag(task, _REST))
        return pickle.loads(header[8 : size + 8].numpy().data) if size else None


def _flat(shapes: list[TensorMeta], tensors: Iterable[Tensor]) -> list[Tensor]:
    return [shape.flatten(tensor) for shape, tensor in zip(shapes, tensors, strict=True) if tensor.numel()]


def _tag(task: Task, part: int) -> int:
    return 1 + part + 3 * ((task.chunk * 1024 + task.stage) * 2 + (task.action == "forward"))


class _Stage:
    """The methods of a PipelineStage that torch's runtime calls."""

    submod = nn.Identity()

    def __init__(self, exchange: Exchange, index: int, count: int) -> None:
        self._exchange, self.stage_index, self.num_stages = exchange, index, count
        self.is_first, self.is_last = index == 0, index == count - 1
        self.group_rank, self.group_size = exchange.position, len(exchange.ranks)

    def forward_one_chunk(self, chunk: int, *_: Any, **__: Any) -> None:
        self._exchange.perform(Task("forward", self.stage_index, chunk))

    def backward_one_chunk(self, chunk: int, *_: Any, **__: Any) -> None:
        self._exchange.perform(Task("backward", self.stage_index, chunk))

    def backward_weight_one_chunk(self, chunk: int, *_: Any, **__: Any) -> None:
        self._exchange.perform(Task("weights", self.stage_index, chunk))

    def get_fwd_send_ops(self, chunk: int) -> list[dist.P2POp]:
        return self._exchange.sends(Task("forward", self.stage_index + 1, chunk))

    def get_bwd_send_ops(self, chunk: int) -> list[dist.P2POp]:
        return self._exchange.sends(Task("backward", self.stage_index - 1, chunk))

    def get_fwd_recv_ops(self, chunk: int) -> list[dist.P2POp]:
        return self._exchange.receives(Task("forward", self.stage_index, chunk))

    def get_bwd_recv_ops(self, chunk: int) -> list[dist.P2POp]:
        return self._exchange.receives(Task("backward", self.stage_index, chunk))

    def release_fwd_send_outputs(self, _chunk: int) -> None:
        """Nothing to do: the outputs were released when they were sent."""

    def scale_grads(self, _factor: int) -> None:
        """Nothing to do: dlnb weights each chunk's loss instead."""
