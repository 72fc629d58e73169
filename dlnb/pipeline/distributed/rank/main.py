"""The main loop of a rank. It answers the driver's requests one at a time, each with the `Rank` method of that name."""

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
from dlnb.pipeline.distributed.protocol import pickling, process_group, rescue_files, torch_settings
from dlnb.pipeline.distributed.protocol.messages import BatchRequest, Cause, ErrorReply, RankSetup, Report
from dlnb.pipeline.distributed.protocol.process_group import Group, OutOfSync, collective
from dlnb.pipeline.distributed.protocol.rescue_files import RescuePoint
from dlnb.pipeline.distributed.rank.p2p import PeerFailed
from dlnb.pipeline.distributed.rank.shard import Shard
from dlnb.pipeline.distributed.rank.stages import RankStages
from dlnb.pipeline.optim.train_state import settings_of
from dlnb.pipeline.plans.topology import Link
from dlnb.pipeline.rng import generators
from dlnb.pipeline.runtime.evaluate import Evaluator
from dlnb.workers.agent import runner
from dlnb.workers.agent.ranks.rank_main import RankChannel


def serve(channel: RankChannel) -> None:
    # The user's code must run as in the notebook. Seeing a group, torchmetrics would wait for ranks that never come.
    dist.is_initialized = lambda: False
    logging.getLogger("torch.distributed.pipelining").setLevel(logging.CRITICAL)  # One failure would fill every log.
    rank = Rank()
    channel.on_abandon = rank.abandon
    with rank.interrupts.caught():
        while received := channel.receive():
            channel.send(received[0], rank.answer(*received))
            del received
        rank.write_rescue_file()


class Rank:
    def __init__(self) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        self.interrupts = Interrupts(lambda: None)
        self._number = int(os.environ["RANK"])
        self._files = Path.cwd()
        self._request_id = self._abandoned = 0
        self._store: Any = None
        self._stages: RankStages | None = None
        self._rescue_point: RescuePoint | None = None
        self._evaluator: Evaluator | None = None  # Outlives the stages, which a batch of a new shape replaces.

    def answer(self, request_id: int, body: bytearray) -> bytes:
        self._request_id, self.interrupts.count = request_id, 0
        try:
            name, args = pickling.unpack(body)
            if self._stages and name != "update":
                self._stages.rewind()
            return pickling.pack(getattr(self, name)(*args))
        except PeerFailed:
            return pickling.pack(ErrorReply(Cause.PEER_FAILED))
        except OutOfSync as error:
            incompatible = isinstance(error.__cause__, AttributeError | TypeError | AssertionError)
            return pickling.pack(ErrorReply(Cause.INCOMPATIBLE if incompatible else Cause.OUT_OF_SYNC, str(error)))
        except BaseException as error:
            return pickling.pack(_error_reply(error))

    def abandon(self, request_id: int) -> None:
        self._abandoned = request_id
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

    def _check(self) -> None:
        if self._abandoned >= self._request_id:
            raise KeyboardInterrupt

    @contextmanager
    def _working(self) -> Iterator[None]:
        self._check()
        self.interrupts.count = 0
        with self.interrupts.allowed(at=1):
            yield

    def write_rescue_file(self) -> None:
        """Runs once the driver is gone."""
        if self._rescue_point and self._stages:
            self._stages.rewind()
            rescue_files.write(self._files, self._rescue_point, self._number, self._shard.named(self._stages.owned))

    def add_modules(self, about: dict[str, dict[str, str]]) -> None:
        runner.use_local_modules(about, self._files.parent / "modules")

    def start_store(self, address: str, size: int) -> int:
        self._leave()
        self._store, port = process_group.start_store(address, size)
        return port

    def _leave(self) -> None:
        if dist.group.WORLD:
            dist.destroy_process_group()
        self._stages = self._rescue_point = self._store = None
        self._abandoned = 0

    def gpu_id(self, device: str) -> str:
        return str(torch.cuda.get_device_properties(device).uuid)

    def join(self, address: str, port: int, size: int, device: str, nccl: bool) -> tuple[str, int]:
        if self._number:
            self._leave()
        with collective():
            store = self._store or process_group.connect_to_store(address, port, size)
            self._group = Group(store, self._number, size, torch.device(device), nccl)
        self._shard = Shard(self._group.device)
        self._peaks: dict[int, int] | None = None  # Each stage's activation memory in the first real step.
        return process_group.machine(), memory.free_on(self._group.device)

    def measure(self, precision: torch.dtype | None, timed: bool) -> tuple[Link | None, float]:
        with collective():
            link = self._group.measure_link()
        return link, process_group.time_matmul(self._group.device, precision) if timed else 0.0

    def store(self, kind: str, items: dict[int, Any]) -> None:
        self._shard.store(kind, items)

    def fetch(self, kind: str, numbers: list[int]) -> dict[int, Any]:
        return self._shard.fetch(kind, numbers)

    def settings(self) -> list[dict[str, Any]]:
        return list(map(settings_of, self._shard.optimizer.param_groups))

    def set_up(self, setup: RankSetup, code: bytes, infos: bytes, optimizer_spec: bytes) -> None:
        plan, self._seed = setup.plan, setup.seed
        peers = [plan.ranks[position :: plan.lanes] for position in range(plan.lanes)]
        sets = {tuple(sorted(ranks)) for ranks in (*setup.holders.values(), *peers) if len(ranks) > 1}
        pipelines = [plan.ranks[first:][: plan.lanes] for first in range(0, len(plan.ranks), plan.lanes)]
        pairs = [(each[n % len(each)], each[(n + 1) % len(each)]) for each in pipelines for n in range(plan.stages - 1)]
        with collective():
            self._group.make_subgroups(sorted({*sets, tuple(sorted(plan.ranks))}), pairs)
        if self._number in plan.ranks:
            torch_settings.adopt(setup.settings)
            torch.set_num_threads(setup.threads or torch.get_num_threads())
            self._shard.keep(pickling.unpack(infos, self._shard.tensors), optimizer_spec)
            own = pickling.unpack(code, self._shard.tensors)
            self._stages = RankStages(self._group, self._shard, setup, own, self._working, self._check)

    def train(self, request: BatchRequest) -> Report:
        assert self._stages
        record_memory = self._peaks is None and not request.constant_rng
        report = self._stages.train(request, record_memory)
        if record_memory:
            self._peaks = self._stages.peaks
        return report

    def update(
        self, factor: float | None, settings: list[dict[str, Any]], step: int, point: RescuePoint | None
    ) -> None:
        assert self._stages
        earlier, self._rescue_point = self._rescue_point, None  # Half an update must not be saved.
        seed = generators.derive_seed(self._seed, "update", step)
        torch.default_generator.manual_seed(seed)  # So that an optimizer gets the same random numbers in all replicas.
        with error_notes.located(f"in the optimizer, at step {step}. Some weights may have been updated"):
            self._stages.update(factor, settings)
        if point:
            self._rescue_point = point.after(earlier)

    def evaluate(self, request: BatchRequest, step: int, first: bool) -> None:
        assert self._stages
        with torch.no_grad():
            self._evaluator = self._stages.evaluate(request, step, None if first else self._evaluator)

    def evaluation_result(self) -> Validated:
        assert self._evaluator
        return self._evaluator.result()

    def memory(self) -> dict[int, int]:
        assert self._stages and self._peaks
        return self._stages.memory(self._peaks)


def _error_reply(error: BaseException) -> ErrorReply:
    """Packs an error for the driver. One that doesn't survive pickling becomes a RuntimeError."""
    notes = vars(error).pop("__notes__", [])
    text = "".join(traceback.format_exception(type(error), error, user_frames(error.__traceback__), chain=False))
    vars(error)["__notes__"] = notes
    content = pickling.pack((RuntimeError(f"{type(error).__name__}: {error}"), notes))
    with suppress(Exception):
        pickling.unpack(whole := pickling.pack((error, notes)), on_rank=False)
        content = whole
    return ErrorReply(Cause.ERROR, text, content)
