"""Runs this rank's lane under torch.distributed.pipelining, which orders and carries all that crosses a cut.

torch's own PipelineStage fixes its shapes at the first step, takes nothing but tensors, and turns a missing gradient
into zeros. So its runtime gets stages of ours, which send a note of what follows ahead of the tensors. An empty
note says that the step has failed. Every rank then goes through the rest of its schedule without working, so none is
left waiting, and all keep their weights.

gloo moves a tensor only once its receiver has asked for it. So where a message has had the same shapes twice, they
are asked for one chunk ahead. If others come, blanks of the expected shapes go first.
"""

import pickle
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from dlnb.pipeline.common.devices import CPU
from dlnb.pipeline.common.torch_internals import PIPELINING
from dlnb.pipeline.distributed.protocol import pickling
from dlnb.pipeline.distributed.protocol.process_group import Group, together
from dlnb.pipeline.distributed.rank.p2p_order import RECEIVES, Kind, lowered
from dlnb.pipeline.plans.schedule import Schedule, Task
from dlnb.pipeline.runtime.device_copies import PendingCopy

_NOTE = 1024  # Bytes. The rest of a longer one follows.
_NO_LAYERS = nn.Identity()
_START, _REST, _AHEAD = range(3)  # A message's tags: its note, the rest of a long one, and what was expected.

Habits = dict[Task, tuple[list[pickling.Shape], bool]]  # The last shapes, and whether those before were the same.


class PeerFailed(Exception):
    """Another rank has failed, and says why."""


class _Runtime(PIPELINING.runtime):  # type: ignore[misc,name-defined]
    def _initialize_stages(self, *_: Any, **__: Any) -> None:
        """It would run the layers on uninitialised memory, to find their shapes."""


class Relay:
    """Lives for one batch. `passes` are the schedules that every rank will follow, whatever happens to it."""

    def __init__(
        self,
        group: Group,
        ranks: Sequence[int],
        passes: Sequence[Schedule],
        working: Callable[[], AbstractContextManager[None]],
        habits: dict[Schedule, Habits],
    ) -> None:
        self._all_habits = habits
        self.group, self.ranks, self.lane = group, ranks, ranks.index(group.rank)
        self.failure: BaseException | None = None
        self.carried: Callable[[int, Any], Any] = lambda chunk, values: values  # Completes a chunk's values.
        self._passes, self._working = list(passes), working
        self._mail: dict[Task, Any] = {}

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

    def send(self, lane: int, key: Task, item: PendingCopy) -> None:
        self._mail[key] = item.open()

    def receive(self, lane: int, key: Task) -> PendingCopy:
        shapes, buffers, note = self._mail.pop(key)
        pairs = zip(shapes, buffers, strict=True)
        arrived = (buffer.to(self.group.device).requires_grad_(shape.requires_grad) for shape, buffer in pairs)
        value = pickling.unpack(note, dict(enumerate(arrived)))
        return PendingCopy(self.carried(key.chunk, value) if key.action == "forward" else value, self.group.device)

    def perform(self, task: Task) -> None:
        if not self.failure:
            try:
                with self._working():
                    self._perform(task)
            except BaseException as error:
                self.failure = error

    def _run(self, tasks: Schedule) -> None:
        actions, own = lowered(tasks, self.group.wire != CPU), sorted({task.stage for task in tasks[self.lane]})
        stages = 1 + max(task.stage for lane in tasks for task in lane)
        self._notes: dict[Task, tuple[Tensor, Any]] = {}
        self._ahead: dict[Task, tuple[list[Tensor], list[Any]]] = {}
        self._sending: list[Any] = []
        self._habits = self._all_habits.setdefault(tasks, {})
        self._next = dict(zip(actions[self.lane], actions[self.lane][1:], strict=False))
        with together(), torch.autograd.set_multithreading_enabled(False):
            for stage, kind, chunk, *_ in actions[self.lane]:
                if kind in RECEIVES:  # Awaited from the start, so that each arrives while this rank works.
                    task, note = Task(RECEIVES[kind], stage, chunk), torch.empty(_NOTE, dtype=torch.uint8)  # type: ignore[arg-type]
                    self._notes[task] = note, dist.irecv(note, self._source(task), tag=_tag(task, _START))
                    if not chunk:
                        self._ask_ahead(task)
            adapters: Any = [_Stage(self, stage, stages) for stage in own]
            runtime = _Runtime(adapters, 1 + max(task.chunk for task in tasks[0]))
            runtime.pipeline_order_with_comms = actions
            PIPELINING.run_actions(runtime)
            for _, work in self._sending:
                work.wait()

    def _source(self, task: Task) -> int:
        return self.ranks[(task.stage + (-1 if task.action == "forward" else 1)) % len(self.ranks)]

    def _expected(self, task: Task) -> list[pickling.Shape] | None:
        """Sender and receiver see the same notes, so they expect the same. NCCL has no tags to tell messages apart."""
        shapes, steady = self._habits.get(task, ([], False))
        return shapes if steady and self.group.wire == CPU else None

    def _learn(self, task: Task, shapes: list[pickling.Shape]) -> None:
        self._habits[task] = shapes, task in self._habits and self._habits[task][0] == shapes

    def _ask_ahead(self, task: Task) -> None:
        if (shapes := self._expected(task)) is not None:
            buffers, peer = [shape.empty(CPU) for shape in shapes], self._source(task)
            asked = [dist.irecv(each, peer, tag=_tag(task, _AHEAD)) for each in _flat(shapes, buffers)]
            self._ahead[task] = buffers, asked

    def sends(self, task: Task) -> list[dist.P2POp]:
        """For the rank that will do `task`."""
        peer, expected = self.ranks[task.stage % len(self.ranks)], self._expected(task)
        content, shapes, flat = b"", None, list[Tensor]()
        if not self.failure:
            try:
                content, shapes, flat = self._packed(self._mail.pop(task))
                self._learn(task, shapes)
            except Exception as error:
                error.add_note(f"dlnb: raised while stage {task.stage + 1}'s input was sent to its process.")
                self.failure = error
        whole = bytearray(len(content).to_bytes(8, "little") + content).ljust(_NOTE)
        note = torch.frombuffer(whole, dtype=torch.uint8)
        for tag, part in zip((_START, _REST), [note[:_NOTE], note[_NOTE:]], strict=True):
            if len(part):
                self._sending.append((part, dist.isend(part, peer, tag=_tag(task, tag))))
        ahead = list[Tensor]()
        if expected is not None and shapes == expected:
            ahead, flat = flat, []
        elif expected is not None:
            ahead = _flat(expected, [shape.empty(CPU).zero_() for shape in expected])
        tagged = [*((each, _tag(task, _AHEAD)) for each in ahead), *((each, 0) for each in flat)]
        return [dist.P2POp(dist.isend, tensor, peer, self.group.tensors, tag) for tensor, tag in tagged]

    def _packed(self, value: Any) -> tuple[bytes, list[pickling.Shape], list[Tensor]]:
        found: dict[Tensor, int] = {}
        if isinstance(value, dict):
            value = {name: item for name, item in value.items() if name != "program"}
        note = pickling.Packer(
            lambda each: found.setdefault(each, len(found)) if pickling.is_plain(each) else None
        ).pack(value)
        shapes = list(map(pickling.Shape.of, found))
        return pickle.dumps((shapes, note)), shapes, [each.to(self.group.wire) for each in _flat(shapes, found)]

    def receives(self, task: Task) -> list[dist.P2POp]:
        self._ask_ahead(task._replace(chunk=task.chunk + 1))
        kind = Kind.RECV_F if task.action == "forward" else Kind.RECV_B
        following = self._next[PIPELINING.action(task.stage, kind, task.chunk)]
        if task.action == "backward" and (following.stage_index, following.microbatch_index) == task[1:]:
            self.perform(task._replace(action="recompute"))  # Before the wait, which hides it.
        expected, (buffers, asked) = self._expected(task), self._ahead.pop(task, ([], []))
        note = self._note(task)
        for work in asked:
            work.wait()
        if note is None:
            self.failure = self.failure or PeerFailed()
            return []
        (shapes, content), due = note, list[Tensor]()
        self._learn(task, shapes)
        if shapes != expected:
            buffers = [shape.empty(self.group.wire) for shape in shapes]
            due = _flat(shapes, buffers)
        self._mail[task] = shapes, buffers, content
        return [dist.P2POp(dist.irecv, tensor, self._source(task), self.group.tensors) for tensor in due]

    def _note(self, task: Task) -> Any:
        note, work = self._notes.pop(task)
        work.wait()
        size = int.from_bytes(note[:8].numpy().tobytes(), "little")
        if size + 8 > _NOTE:
            note = torch.cat([note, torch.empty(size + 8 - _NOTE, dtype=torch.uint8)])
            dist.recv(note[_NOTE:], self._source(task), tag=_tag(task, _REST))
        return pickle.loads(note[8 : size + 8].numpy().data) if size else None


def _flat(shapes: list[pickling.Shape], tensors: Iterable[Tensor]) -> list[Tensor]:
    return [shape.flatten(tensor) for shape, tensor in zip(shapes, tensors, strict=True) if tensor.numel()]


def _tag(task: Task, part: int) -> int:
    return 1 + part + 3 * ((task.chunk * 1024 + task.stage) * 2 + (task.action == "forward"))


class _Stage:
    """What torch's runtime asks of a stage."""

    submod = _NO_LAYERS

    def __init__(self, relay: Relay, index: int, count: int) -> None:
        self._relay, self.stage_index, self.num_stages = relay, index, count
        self.is_first, self.is_last = index == 0, index == count - 1
        self.group_rank, self.group_size = relay.lane, len(relay.ranks)

    def forward_one_chunk(self, chunk: int, *_: Any, **__: Any) -> None:
        self._relay.perform(Task("forward", self.stage_index, chunk))

    def backward_one_chunk(self, chunk: int, *_: Any, **__: Any) -> None:
        self._relay.perform(Task("backward", self.stage_index, chunk))

    def backward_weight_one_chunk(self, chunk: int, *_: Any, **__: Any) -> None:
        self._relay.perform(Task("weights", self.stage_index, chunk))

    def get_fwd_send_ops(self, chunk: int) -> list[dist.P2POp]:
        return self._relay.sends(Task("forward", self.stage_index + 1, chunk))

    def get_bwd_send_ops(self, chunk: int) -> list[dist.P2POp]:
        return self._relay.sends(Task("backward", self.stage_index - 1, chunk))

    def get_fwd_recv_ops(self, chunk: int) -> list[dist.P2POp]:
        return self._relay.receives(Task("forward", self.stage_index, chunk))

    def get_bwd_recv_ops(self, chunk: int) -> list[dist.P2POp]:
        return self._relay.receives(Task("backward", self.stage_index, chunk))

    def release_fwd_send_outputs(self, _chunk: int) -> None:
        """The relay has let go of them already."""

    def scale_grads(self, _factor: int) -> None:
        """The loss is weighted instead."""
