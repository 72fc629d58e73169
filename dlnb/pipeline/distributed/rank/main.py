"""A process of a distributed run. It does what the engine asks, one thing at a time."""

import logging
import os
import signal
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from dlnb.core.errors import user_frames
from dlnb.core.events import Validated
from dlnb.core.interrupts import Interrupts
from dlnb.machine import memory
from dlnb.pipeline.common import error_notes
from dlnb.pipeline.distributed.protocol import pickling, process_group, torch_settings
from dlnb.pipeline.distributed.protocol.messages import Order, Report, Seating, Trouble
from dlnb.pipeline.distributed.protocol.process_group import Group, OutOfSync, together
from dlnb.pipeline.distributed.protocol.rescue_files import Bookmark, Will
from dlnb.pipeline.distributed.rank.p2p import PeerFailed
from dlnb.pipeline.distributed.rank.shard import Shard
from dlnb.pipeline.distributed.rank.stages import Lane
from dlnb.pipeline.plans.topology import Link
from dlnb.pipeline.rng import generators
from dlnb.pipeline.runtime.evaluate import Evaluator
from dlnb.workers.agent import runner
from dlnb.workers.agent.member import RankChannel


def serve(member: RankChannel) -> None:
    # The user's code must run as in the notebook. Seeing a group, torchmetrics would wait for ranks that never come.
    dist.is_initialized = lambda: False
    logging.getLogger("torch.distributed.pipelining").setLevel(logging.CRITICAL)  # Each survivor would blame itself.
    rank = Rank()
    member.on_abandon = rank.abandon
    with rank.interrupts.caught():
        while received := member.receive():
            member.send(received[0], rank.answer(*received))
            del received
        rank.part()


class Rank:
    def __init__(self) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        self.interrupts = Interrupts(lambda: None)
        self._number = int(os.environ["RANK"])
        self._files = Path.cwd()
        self._ticket = self._abandoned = 0
        self._store: Any = None
        self._lane: Lane | None = None
        self._will: Will | None = None
        self._judge: Evaluator | None = None  # It outlives a lane, which a batch of a new shape replaces.

    def answer(self, ticket: int, body: bytearray) -> bytes:
        self._ticket, self.interrupts.count = ticket, 0
        try:
            name, args = pickling.unpack(body)
            if self._lane and name != "update":
                self._lane.rewind()
            return pickling.pack(getattr(self, name)(*args))
        except PeerFailed:
            return pickling.pack(Trouble("voided", ""))
        except OutOfSync as error:
            return pickling.pack(Trouble("severed", str(error)))
        except BaseException as error:
            return pickling.pack(_described(error))

    def abandon(self, ticket: int) -> None:
        self._abandoned = ticket
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

    def _check(self) -> None:
        if self._abandoned >= self._ticket:
            raise KeyboardInterrupt

    @contextmanager
    def _working(self) -> Iterator[None]:
        self._check()
        self.interrupts.count = 0
        with self.interrupts.allowed(at=1):
            yield

    def part(self) -> None:
        """The engine is gone."""
        if self._will and self._lane:
            self._lane.rewind()
            self._will.write(self._number, self._shard.named(self._lane.owned))

    def learn(self, about: dict[str, dict[str, str]]) -> None:
        runner.learn(about, self._files.parent / "modules")

    def host(self, address: str, size: int) -> int:
        self._leave()
        self._store, port = process_group.host(address, size)
        return port

    def _leave(self) -> None:
        if dist.group.WORLD:
            dist.destroy_process_group()
        self._lane = self._will = self._store = None
        self._abandoned = 0

    def join(self, address: str, port: int, size: int, device: str, nccl: bool) -> tuple[str, int]:
        if self._number:
            self._leave()
        with together():
            store = self._store or Group.store(address, port, size)
            self._group = Group(store, self._number, size, torch.device(device), nccl)
        self._shard, self._peaks = Shard(self._group.device), dict[int, int]()
        return process_group.machine(), memory.free_on(self._group.device)

    def measure(self, precision: torch.dtype | None, paced: bool) -> tuple[Link | None, float]:
        with together():
            link = self._group.measure_link()
        return link, process_group.pace(self._group.device, precision) if paced else 0.0

    def take(self, kind: str, items: dict[int, Any]) -> None:
        self._shard.take(kind, items)

    def give(self, kind: str, numbers: list[int]) -> dict[int, Any]:
        return self._shard.give(kind, numbers)

    def settings(self) -> list[dict[str, Any]]:
        return self._shard.settings()

    def arrange(self, seating: Seating, part: bytes, traits: bytes, recipe: bytes) -> None:
        plan, self._seed = seating.plan, seating.seed
        twins = [plan.seats[lane :: plan.lanes] for lane in range(plan.lanes)]
        sets = {tuple(sorted(ranks)) for ranks in (*seating.holders.values(), *twins) if len(ranks) > 1}
        pipelines = [plan.seats[first:][: plan.lanes] for first in range(0, len(plan.seats), plan.lanes)]
        pairs = [(line[n % len(line)], line[(n + 1) % len(line)]) for line in pipelines for n in range(plan.stages - 1)]
        with together():
            self._group.form(sorted({*sets, tuple(sorted(plan.seats))}), pairs)
        if self._number in plan.seats:
            torch_settings.adopt(seating.settings)
            torch.set_num_threads(seating.threads or torch.get_num_threads())
            self._shard.keep(pickling.unpack(traits, self._shard.tensors), recipe)
            own = pickling.unpack(part, self._shard.tensors)
            self._lane = Lane(self._group, self._shard, seating, own, self._working, self._check)

    def train(self, order: Order) -> Report:
        assert self._lane
        report = self._lane.train(order, weigh=not (self._peaks or order.stilled))
        self._peaks = self._peaks or self._lane.peaks or ({} if order.stilled else {-1: 0})
        return report

    def update(self, factor: float | None, settings: list[dict[str, Any]], step: int, mark: Bookmark | None) -> None:
        assert self._lane
        will, self._will = self._will, None
        torch.default_generator.manual_seed(
            generators.derive_seed(self._seed, "update", step)
        )  # Alike in all replicas.
        with error_notes.located(f"in the optimizer, at step {step}. Some weights may have been updated"):
            self._lane.update(factor, settings)
        if mark:
            self._will = (will or Will(self._files)).after(mark)

    def judge(self, order: Order, step: int, first: bool) -> None:
        assert self._lane
        with torch.no_grad():
            self._judge = self._lane.judge(order, step, None if first else self._judge)

    def verdict(self) -> Validated:
        assert self._judge
        return self._judge.result()

    def weigh(self) -> dict[int, int]:
        assert self._lane
        return self._lane.memory(self._peaks)


def _described(error: BaseException) -> Trouble:
    notes = vars(error).pop("__notes__", [])
    text = "".join(traceback.format_exception(type(error), error, user_frames(error.__traceback__), chain=False))
    vars(error)["__notes__"] = notes
    content = pickling.pack((RuntimeError(f"{type(error).__name__}: {error}"), notes))
    with suppress(Exception):
        pickling.unpack(whole := pickling.pack((error, notes)), on_rank=False)
        content = whole
    return Trouble("error", text, content)
