"""Defines the messages between the driver and its ranks."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from enum import IntEnum, auto
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import torch

from dlnb.core.events import Span
from dlnb.pipeline.common.torch_internals import Term
from dlnb.pipeline.loss.chunk_losses import LossTargets
from dlnb.pipeline.loss.objective import Objective
from dlnb.pipeline.optim.update import GradientNorm
from dlnb.pipeline.plans.plan import Plan
from dlnb.pipeline.rng.per_chunk import RngMode
from dlnb.pipeline.split.blocks import Block
from dlnb.pipeline.split.export.traced_blocks import Program

Item = TypeVar("Item")


@dataclass(frozen=True)
class RankCode:
    """The user's code that one rank of each replica runs."""

    stages: dict[int, list[Block]]
    programs: list[Program]
    objective: Objective | None  # Only the rank with the last stage has it.
    metrics: dict[str, Any]


class TensorInfo(NamedTuple):
    """Everything about one of the model's tensors except its values."""

    name: str
    keys: list[tuple[str, str]]  # Pairs of "model" or "loss" and the tensor's key in that state_dict.
    requires_grad: bool
    attributes: dict[str, Any]
    hooks: list[list[Any]]  # As `pickling.hooks_of` gives them.


@dataclass(frozen=True)
class RankSetup:
    """What every rank is told before it trains."""

    plan: Plan
    holders: dict[int, tuple[int, ...]]  # By tensor number, the ranks that have the tensor. The first one owns it.
    seed: int
    precision: torch.dtype | None
    buffer_writers: frozenset[int]  # The blocks that change their own buffers.
    threads: int | None
    settings: dict[str, Any]  # torch's global settings.


class BatchRequest(NamedTuple):
    """Asks one rank to train on one batch, or to validate it."""

    key: object  # Seeds this batch's random numbers.
    when: str  # For error notes, such as "at step 3".
    rng_modes: list[RngMode]
    programs: list[int]  # For each chunk of a traced model, the index of its program.
    chunks: int = 0  # How many chunks this replica has.
    first: int = 0  # The index of this replica's first chunk in the batch.
    # These two hold the user's objects. A rank unpacks them only once a failure can't leave other ranks waiting.
    inputs: bytes | None = None
    targets: bytes = b""
    whole: bool = False  # The loss is computed on the whole batch, and not chunk by chunk.
    scale: float = 1.0
    timed: bool = False
    constant_rng: bool = False


class Report(NamedTuple):
    loss: float
    terms: list[list[Term]]
    gradients: GradientNorm  # The norm of the gradients that this rank owns.
    spans: tuple[Span, ...]
    used_global_rng: bool  # If so, the step runs again, with that RNG seeded for each chunk.
    rng_modes: list[RngMode]  # With the blocks that turned out to need EXCLUSIVE.


class Cause(IntEnum):
    """Why a rank has no answer. Where several ranks fail, the user is told of the first cause in this order."""

    ERROR = auto()  # The rank's own work raised an exception.
    INCOMPATIBLE = auto()  # This version of torch.distributed.pipelining works differently from what dlnb expects.
    OUT_OF_SYNC = auto()  # An exchange with other ranks failed.
    PEER_FAILED = auto()  # Another rank failed, and reports why.


class ErrorReply(NamedTuple):
    """What a rank sends in place of an answer."""

    cause: Cause
    text: str = ""
    error: bytes = b""


def split_among_ranks(
    request: BatchRequest, inputs: list[Any], targets: LossTargets, plan: Plan, pack: Callable[[Any], bytes]
) -> dict[int, tuple[BatchRequest]]:
    """Gives each replica a run of consecutive chunks. Only first stages get inputs, and only last ones get targets."""
    found, edges = {}, [-(-len(inputs) * replica // plan.replicas) for replica in range(plan.replicas + 1)]
    for replica, (start, stop) in enumerate(pairwise(edges)):
        own = request._replace(chunks=stop - start, first=start, programs=request.programs[start:stop])
        share = targets
        if not targets.whole:
            share = replace(targets, targets=targets.targets[start:stop], weights=targets.weights[start:stop])
        for position, rank in enumerate(plan.ranks[replica * plan.lanes :][: plan.lanes]):
            own_inputs = None if position else pack(inputs[start:stop])
            own_targets = share if position == (plan.stages - 1) % plan.lanes else replace(share, targets=[])
            found[rank] = (own._replace(inputs=own_inputs, targets=pack(own_targets)),)
    return found


def in_buckets(items: Iterable[Item], size_of: Callable[[Item], int], limit: int) -> list[list[Item]]:
    """Groups consecutive items into messages of up to `limit` bytes. A larger item gets a message of its own."""
    buckets, size = list[list[Item]](), 0
    for item in items:
        if not buckets or size + size_of(item) > limit:
            buckets.append([])
            size = 0
        buckets[-1].append(item)
        size += size_of(item)
    return buckets
