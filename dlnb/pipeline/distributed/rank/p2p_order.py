"""A schedule as the actions of torch.distributed.pipelining, sends and receives among them."""

from functools import lru_cache
from typing import Any

from dlnb.pipeline.common.torch_internals import PIPELINING
from dlnb.pipeline.plans.schedule import Schedule

Kind = PIPELINING.kind
RECEIVES = {Kind.RECV_F: "forward", Kind.RECV_B: "backward"}


@lru_cache(maxsize=64)
def lowered(tasks: Schedule, in_step: bool) -> dict[int, list[Any]]:
    """With `in_step`, as NCCL needs, two lanes take all their messages, in both directions, in the same order."""
    halved = any(task.action == "weights" for task in tasks[0])
    kinds = {
        "forward": Kind.FORWARD,
        "backward": Kind.BACKWARD_INPUT if halved else Kind.FULL_BACKWARD,
        "weights": Kind.BACKWARD_WEIGHT,
    }
    actions = {n: [PIPELINING.action(t.stage, kinds[t.action], t.chunk) for t in lane] for n, lane in enumerate(tasks)}
    stages = 1 + max(task.stage for lane in tasks for task in lane)
    added = PIPELINING.add_send_recv(actions, lambda stage: stage % len(tasks), stages)
    return {lane: _with_waits(_receiving_late(each, len(tasks), in_step)) for lane, each in added.items()}


def _with_waits(actions: list[Any]) -> list[Any]:
    """An older runtime waits for every send at its end. A newer one must be told to."""
    if not hasattr(Kind, "WAIT_SEND_F"):
        return actions
    waits = {kind: getattr(Kind, f"WAIT_{kind.name}") for kind in (Kind.SEND_F, Kind.SEND_B)}
    return actions + [
        PIPELINING.action(stage, waits[kind], chunk) for stage, kind, chunk, *_ in actions if kind in waits
    ]


def _receiving_late(actions: list[Any], lanes: int, in_step: bool) -> list[Any]:
    """A receive waits for its note, so it is put off for as long as two lanes' messages keep their order."""
    found, waiting = [], dict[int, list[Any]]()
    for action in actions:
        stage, kind, chunk = action[:3]
        onward = 1 if kind in (Kind.SEND_F, Kind.RECV_B, Kind.BACKWARD_INPUT, Kind.FULL_BACKWARD) else -1
        queue = waiting.setdefault((stage + onward) % lanes, [])
        if kind in RECEIVES:
            queue.append(action)
            continue
        needed = PIPELINING.action(stage, Kind.RECV_F if kind is Kind.FORWARD else Kind.RECV_B, chunk)
        due = queue.index(needed) + 1 if needed in queue else 0
        if kind in (Kind.SEND_F, Kind.SEND_B):
            due = len(queue) * in_step
        found += [*queue[:due], action]
        del queue[:due]
    return found
