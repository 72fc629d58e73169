"""Turns a schedule into the actions of torch.distributed.pipelining, with the sends and receives in their order."""

from functools import lru_cache
from typing import Any

from dlnb.pipeline.common.torch_internals import PIPELINING
from dlnb.pipeline.plans.schedule import Schedule

Kind = PIPELINING.kind
RECEIVES = {Kind.RECV_F: "forward", Kind.RECV_B: "backward"}


@lru_cache(maxsize=64)
def to_actions(tasks: Schedule, same_order: bool) -> dict[int, list[Any]]:
    """With `same_order`, which NCCL needs, a rank handles all its messages in an order that its peers agree with."""
    split_backward = any(task.action == "weights" for task in tasks[0])
    kinds = {
        "forward": Kind.FORWARD,
        "backward": Kind.BACKWARD_INPUT if split_backward else Kind.FULL_BACKWARD,
        "weights": Kind.BACKWARD_WEIGHT,
    }
    actions = {n: [PIPELINING.action(t.stage, kinds[t.action], t.chunk) for t in own] for n, own in enumerate(tasks)}
    stages = 1 + max(task.stage for own in tasks for task in own)
    added = PIPELINING.add_send_recv(actions, lambda stage: stage % len(tasks), stages)
    return {position: _with_waits(_receiving_late(each, len(tasks), same_order)) for position, each in added.items()}


def _with_waits(actions: list[Any]) -> list[Any]:
    """torch 2.8 waits for every send at the end by itself. A newer torch needs an action for each wait."""
    if not hasattr(Kind, "WAIT_SEND_F"):
        return actions
    waits = {kind: getattr(Kind, f"WAIT_{kind.name}") for kind in (Kind.SEND_F, Kind.SEND_B)}
    sends = [action[:3] for action in actions if action[1] in waits]
    return actions + [PIPELINING.action(stage, waits[kind], chunk) for stage, kind, chunk in sends]


def _receiving_late(actions: list[Any], ranks: int, same_order: bool) -> list[Any]:
    """A receive blocks until its header arrives, so delay it as long as the order of messages allows."""
    found, waiting = [], dict[int, list[Any]]()
    for action in actions:
        stage, kind, chunk = action[:3]
        onward = 1 if kind in (Kind.SEND_F, Kind.RECV_B, Kind.BACKWARD_INPUT, Kind.FULL_BACKWARD) else -1
        # Older torch puts the messages of all peers on one CUDA stream, so none may overtake another.
        queue = waiting.setdefault(0 if same_order else (stage + onward) % ranks, [])
        if kind in RECEIVES:
            queue.append(action)
            continue
        needed = PIPELINING.action(stage, Kind.RECV_F if kind is Kind.FORWARD else Kind.RECV_B, chunk)
        due = queue.index(needed) + 1 if needed in queue else 0
        if kind in (Kind.SEND_F, Kind.SEND_B):
            due = len(queue) * same_order
        found += [*queue[:due], action]
        del queue[:due]
    return found
