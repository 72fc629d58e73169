"""Runs this rank's lane under torch.distributed.pipelining, which orders and carries all that crosses a cut.

torch's own PipelineStage fixes its shapes at the first step, takes nothing but tensors, and turns a missing gradient
into zeros. So its runtime gets stages of ours, which send a note of what follows ahead of the tensors. An empty
note says that the step has failed. Every rank then goes through the rest of its schedule without working, so none is
left waiting, and all keep their weights.
"""

import pickle
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import lru_cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import schedules as torchs

from dlnb.pipeline.distributed import post
from dlnb.pipeline.distributed.group import Group, together
from dlnb.pipeline.links import Parcel
from dlnb.pipeline.schedule import Schedule, Task

_Kind = torchs._ComputationType
_NOTE = 1024  # Bytes. The rest of a longer one follows.
_RECEIVES = {_Kind.RECV_F: "forward", _Kind.RECV_B: "backward"}
_NO_LAYERS = nn.Identity()


class Voided(Exception):
    """Another rank has failed, and says why."""


@lru_cache(maxsize=64)
def _lowered(tasks: Schedule) -> dict[int, list[Any]]:
    """With sends and receives, in an order that NCCL can follow."""
    halved = any(task.action == "weights" for task in tasks[0])
    kinds = {
        "forward": _Kind.FORWARD,
        "backward": _Kind.BACKWARD_INPUT if halved else _Kind.FULL_BACKWARD,
        "weights": _Kind.BACKWARD_WEIGHT,
    }
    actions = {n: [torchs._Action(t.stage, kinds[t.action], t.chunk) for t in lane] for n, lane in enumerate(tasks)}
    stages = 1 + max(task.stage for lane in tasks for task in lane)
    lowered = torchs._add_send_recv(actions, lambda stage: stage % len(tasks), stages)
    return {lane: _receiving_late(each, len(tasks)) for lane, each in lowered.items()}


def _receiving_late(actions: list[Any], lanes: int) -> list[Any]:
    """A receive waits for its note, so it is put off for as long as two lanes' messages keep their order."""
    found, waiting = [], dict[int, list[Any]]()
    for action in actions:
        stage, kind, chunk = action[:3]
        onward = 1 if kind in (_Kind.SEND_F, _Kind.RECV_B, _Kind.BACKWARD_INPUT, _Kind.FULL_BACKWARD) else -1
        queue = waiting.setdefault((stage + onward) % lanes, [])
        if kind in _RECEIVES:
            queue.append(action)
            continue
        needed = torchs._Action(stage, _Kind.RECV_F if kind is _Kind.FORWARD else _Kind.RECV_B, chunk)
        due = len(queue) if kind in (_Kind.SEND_F, _Kind.SEND_B) else queue.index(needed) + 1 if needed in queue else 0
        found += [*queue[:due], action]
        del queue[:due]
    return found


class _Runtime(torchs._PipelineScheduleRuntime):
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
    ) -> None:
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

    def send(self, lane: int, key: Task, item: Parcel) -> None:
        self._mail[key] = item.open()

    def receive(self, lane: int, key: Task) -> Parcel:
        shapes, buffers, note = self._mail.pop(key)
        pairs = zip(shapes, buffers, strict=True)
        arrived = (buffer.to(self.group.device).requires_grad_(shape.requires_grad) for shape, buffer in pairs)
        value = post.unpack(note, dict(enumerate(arrived)))
        return Parcel(self.carried(key.chunk, value) if key.action == "forward" else value, self.group.device)

    def perform(self, task: Task) -> None:
        if not self.failure:
            try:
                with self._working():
                    self._perform(task)
            except BaseException as error:
                self.failure = error

    def _run(self, tasks: Schedule) -> None:
        actions, own = _lowered(tasks), sorted({task.stage for task in tasks[self.lane]})
        stages = 1 + max(task.stage for lane in tasks for task in lane)
        self._notes: dict[Task, tuple[Tensor, Any]] = {}
        self._sending: list[Any] = []
        self._next = dict(zip(actions[self.lane], actions[self.lane][1:], strict=False))
        with together(), torch.autograd.set_multithreading_enabled(False):
            for stage, kind, chunk, *_ in actions[self.lane]:
                if kind in _RECEIVES:  # Awaited from the start, so that each arrives while this rank works.
                    task, note = Task(_RECEIVES[kind], stage, chunk), torch.empty(_NOTE, dtype=torch.uint8)  # type: ignore[arg-type]
                    self._notes[task] = note, dist.irecv(note, self._source(task), tag=_tag(task))
            adapters: Any = [_Stage(self, stage, stages) for stage in own]
            runtime = _Runtime(adapters, 1 + max(task.chunk for task in tasks[0]))
            runtime.pipeline_order_with_comms = actions
            runtime._step_microbatches()
            for _, work in self._sending:
                work.wait()

    def _source(self, task: Task) -> int:
        return self.ranks[(task.stage + (-1 if task.action == "forward" else 1)) % len(self.ranks)]

    def sends(self, task: Task) -> list[dist.P2POp]:
        """For the rank that will do `task`."""
        peer, content, flat = self.ranks[task.stage % len(self.ranks)], b"", list[Tensor]()
        if not self.failure:
            try:
                content, flat = self._packed(self._mail.pop(task))
            except Exception as error:
                error.add_note(f"dlnb: raised while stage {task.stage + 1}'s input was sent to its process.")
                self.failure = error
        whole = bytearray(len(content).to_bytes(8, "little") + content).ljust(_NOTE)
        note = torch.frombuffer(whole, dtype=torch.uint8)
        for tag, part in enumerate([note[:_NOTE], note[_NOTE:]][: 1 + (len(note) > _NOTE)], _tag(task)):
            self._sending.append((part, dist.isend(part, peer, tag=tag)))
        return [dist.P2POp(dist.isend, tensor, peer, self.group.tensors) for tensor in flat if len(tensor)]

    def _packed(self, value: Any) -> tuple[bytes, list[Tensor]]:
        found: dict[Tensor, int] = {}
        if isinstance(value, dict):
            value = {name: item for name, item in value.items() if name != "program"}
        note = post.Packer(lambda each: found.setdefault(each, len(found)) if post.is_plain(each) else None).pack(value)
        shapes = list(map(post.Shape.of, found))
        flat = [shape.flatten(tensor).to(self.group.wire) for shape, tensor in zip(shapes, found, strict=True)]
        return pickle.dumps((shapes, note)), flat

    def receives(self, task: Task) -> list[dist.P2POp]:
        kind = _Kind.RECV_F if task.action == "forward" else _Kind.RECV_B
        following = self._next[torchs._Action(task.stage, kind, task.chunk)]
        if task.action == "backward" and (following.stage_index, following.microbatch_index) == task[1:]:
            self.perform(task._replace(action="recompute"))  # Before the wait, which hides it.
        (note, work), peer = self._notes.pop(task), self._source(task)
        work.wait()
        size = int.from_bytes(note[:8].numpy().tobytes(), "little")
        if not size:
            self.failure = self.failure or Voided()
            return []
        if size + 8 > _NOTE:
            note = torch.cat([note, torch.empty(size + 8 - _NOTE, dtype=torch.uint8)])
            dist.recv(note[_NOTE:], peer, tag=_tag(task) + 1)
        shapes, content = pickle.loads(note[8 : size + 8].numpy().data)
        buffers = [shape.empty(self.group.wire) for shape in shapes]
        self._mail[task] = shapes, buffers, content
        flat = [shape.flatten(buffer) for shape, buffer in zip(shapes, buffers, strict=True)]
        return [dist.P2POp(dist.irecv, tensor, peer, self.group.tensors) for tensor in flat if len(tensor)]


def _tag(task: Task) -> int:
    return 1 + 2 * ((task.chunk * 1024 + task.stage) * 2 + (task.action == "forward"))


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

    def scale_grads(self, _factor: int) -> None:
        """The loss is weighted instead."""
