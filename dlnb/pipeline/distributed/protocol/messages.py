"""What the engine and its ranks tell each other."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from dlnb.core.events import Span
from dlnb.pipeline.common.torch_internals import Term
from dlnb.pipeline.loss.objective import Objective
from dlnb.pipeline.optim.update import GradientNorm
from dlnb.pipeline.plans.plan import Plan
from dlnb.pipeline.rng.per_chunk import RngMode
from dlnb.pipeline.runtime.forward_backward import LossTargets
from dlnb.pipeline.split.blocks import Block
from dlnb.pipeline.split.export.traced_blocks import Program


@dataclass(frozen=True)
class Part:
    """The user's code that one lane runs."""

    stages: dict[int, list[Block]]
    programs: list[Program]
    objective: Objective | None  # With the last stage.
    metrics: dict[str, Any]


class Traits(NamedTuple):
    """All of one of the model's tensors but its values."""

    name: str
    keys: list[tuple[str, str]]  # "model" or "loss", and its key in that one's state.
    is_weight: bool
    requires_grad: bool
    attributes: dict[str, Any]
    hooks: list[Any]
    later_hooks: list[Any]


@dataclass(frozen=True)
class Seating:
    """The same for every rank."""

    plan: Plan
    holders: dict[int, tuple[int, ...]]  # The ranks that have each tensor. The first answers for it.
    seed: int
    precision: torch.dtype | None
    writers: frozenset[int]
    threads: int | None
    settings: dict[str, Any]  # Of torch itself.


class Order(NamedTuple):
    """One batch, for one rank."""

    key: object
    when: str
    chunks: int  # Of this replica.
    first: int
    guards: list[RngMode]
    programs: list[int]
    # These two hold the user's objects. A rank unpacks them only once its failure can't strand the others.
    inputs: bytes | None
    aim: bytes
    whole: bool = False
    scale: float = 1.0
    timed: bool = False
    stilled: bool = False


class Report(NamedTuple):
    loss: float
    terms: list[list[Term]]
    size: GradientNorm  # Of the gradients that this rank answers for.
    spans: tuple[Span, ...]
    drew: bool  # Something drew unguarded, so the step could not be repeated.
    loss_guard: RngMode


class Trouble(NamedTuple):
    """In place of an answer."""

    kind: str  # "error", "voided" or "severed"
    text: str
    error: bytes = b""


def shared_out(
    order: Order, inputs: list[Any], aim: LossTargets, plan: Plan, pack: Callable[[Any], bytes]
) -> dict[int, tuple[Order]]:
    """The replicas take the chunks in runs. Each rank gets only what its stages read."""
    found, edges = {}, [-(-len(inputs) * replica // plan.replicas) for replica in range(plan.replicas + 1)]
    for replica, (start, stop) in enumerate(pairwise(edges)):
        own = order._replace(chunks=stop - start, first=start, programs=order.programs[start:stop])
        share = aim if aim.whole else replace(aim, targets=aim.targets[start:stop], weights=aim.weights[start:stop])
        for lane, rank in enumerate(plan.seats[replica * plan.lanes :][: plan.lanes]):
            told = share if lane == (plan.stages - 1) % plan.lanes else replace(share, targets=[])
            found[rank] = (own._replace(inputs=None if lane else pack(inputs[start:stop]), aim=pack(told)),)
    return found
