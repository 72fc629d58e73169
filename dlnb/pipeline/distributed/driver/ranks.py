"""Sends requests to a run's ranks, and collects their answers or raises their errors."""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch

from dlnb.core.broadcast import publish
from dlnb.core.errors import Failed
from dlnb.core.events import Emit, Use, Used
from dlnb.pipeline.common.devices import CPU
from dlnb.pipeline.distributed.protocol import pickling, process_group
from dlnb.pipeline.distributed.protocol.messages import Cause, ErrorReply
from dlnb.pipeline.planning import device_maps
from dlnb.pipeline.plans.options import PlanOptions
from dlnb.pipeline.plans.topology import RankInfo, Topology
from dlnb.workers.calls import payload
from dlnb.workers.calls.rank_connection import SILENCE, RankConnection
from dlnb.workers.calls.rank_processes import RankProcesses, RanksLost

Calls = Mapping[int, tuple[Any, ...]]  # For each rank, the arguments.
_FATAL = (Cause.INCOMPATIBLE, Cause.OUT_OF_SYNC)


class RankClient:
    def __init__(self, rank_processes: RankProcesses, plan_options: PlanOptions, emit: Emit) -> None:
        """Starts the processes, and doesn't wait for them."""
        self._rank_processes, self._emit = rank_processes, emit
        self.interrupts: Callable[[], int] = lambda: 0
        self.abandoned = False
        self.in_use: Collection[int] = ()
        if rank_processes.lines[0].title:
            found = [(connection, f"cuda:{n}") for connection in rank_processes.lines for n in range(connection.gpus)]
            found += [(connection, "cpu") for connection in rank_processes.lines if not connection.gpus]
        else:
            found = [(rank_processes.lines[0], str(device)) for device in device_maps.given_devices(plan_options)]
        count = device_maps.processes(plan_options, len(found), on_cpu=found[0][1] == "cpu")
        self._request_id = 0
        self._start([found[rank * len(found) // count] for rank in range(count)])
        rank_processes.on_beat = self._report_use

    def _start(self, hosts: list[tuple[RankConnection, str]]) -> None:
        self._hosts = hosts  # For each rank, the connection to its worker and its device.
        self.broken = False  # The ranks can no longer be asked.
        self.update_failed = False  # A request that was not waited for has failed.
        self._awaited: set[tuple[int, int]] = set()  # The rank and the request id of each missing answer.
        self._known: set[object] = set()  # Modules and code that the ranks have been told of.
        self._rank_processes.start("dlnb.pipeline.distributed.rank.main", [connection for connection, _ in hosts])

    def __len__(self) -> int:
        return len(self._hosts)

    @property
    def is_local(self) -> bool:
        return not self._hosts[0][0].title

    def go_on_without(self, ranks: Collection[int]) -> bool:
        """Restarts without `ranks`. Returns False if no rank would be left."""
        left = [host for rank, host in enumerate(self._hosts) if rank not in ranks and not host[0].lost]
        if left:
            self._start(left)
        return bool(left)

    def leaving(self) -> dict[int, str]:
        """The ranks whose machine is about to end, and why."""
        return {
            rank: f"{connection.title} is about to end, since {connection.warned}."
            for rank, (connection, _) in enumerate(self._hosts)
            if connection.warned and rank in self.in_use
        }

    def topology(self, precision: torch.dtype | None) -> Topology:
        """Waits for the ranks to start, connects them to each other, and measures their links and speeds."""
        address, ranks = self._hosts[0][0].address, range(len(self))
        port = self.ask("start_store", {0: (address, len(self))})[0]
        nccl = all(device != "cpu" for _, device in self._hosts)
        if nccl:  # NCCL refuses two ranks on one card, which two workers on one machine may both see.
            nccl = len(set(self.ask("gpu_id", {rank: (self._hosts[rank][1],) for rank in ranks}).values())) == len(self)
        joined = self.ask("join", {rank: (address, port, len(self), self._hosts[rank][1], nccl) for rank in ranks})
        here = all(joined[rank][0] == process_group.machine() and self._hosts[rank][1] == "cpu" for rank in ranks)
        local = self.is_local or here
        measured = self.ask("measure", dict.fromkeys(ranks, (precision, not local)))
        own, infos = 0 if local else process_group.time_matmul(CPU, precision), []
        for rank, (connection, device) in enumerate(self._hosts):
            machine, free = joined[rank]
            device_id = f"{machine}/{'' if device == 'cpu' else connection.title}/{device}"
            infos.append(RankInfo(self._name(rank), device, device_id, free, measured[rank][1] / own if own else 1.0))
        return Topology(tuple(infos), tuple(measured[rank][0] for rank in ranks[:-1]), local)

    def _name(self, rank: int) -> str:
        connection, device = self._hosts[rank]
        return f"{connection.name.lower()} {device}".strip()

    def pack(self, thing: Any, refer: Callable[[torch.Tensor], Any] | None = None) -> bytes:
        """Sends ahead the local modules and the lines of source that `thing` needs."""
        packer = pickling.Packer(refer)
        body = packer.pack(thing)
        names, lines = payload.imports_and_sources(
            packer.modules, [code for code in packer.codes if code not in self._known]
        )
        if (names := {name.partition(".")[0] for name in names} - self._known) or lines:
            self._known |= {*names, *packer.codes}
            about = {"modules": self._rank_processes.send_modules(names), "sources": lines}
            self.tell("add_modules", dict.fromkeys(range(len(self)), (about,)))
        return body

    def tell(self, name: str, calls: Calls) -> int:
        """Calls the method `name` of `Rank` without waiting, and returns its id. The next `ask` raises any error."""
        bodies = {rank: self.pack((name, args)) for rank, args in calls.items()}
        self._request_id += 1
        for rank, body in bodies.items():
            self._awaited.add((rank, self._request_id))
            self._rank_processes.send(rank, self._request_id, body)
        return self._request_id

    def ask(self, name: str, calls: Calls, abandonable: bool = False, patient: bool = False) -> dict[int, Any]:
        """Calls the method `name` of `Rank`, and waits for the answers. A dead or frozen rank raises RanksLost.

        Two interrupts end the wait, unless `patient` is set. Only an `abandonable` request can be dropped midway with
        the ranks still usable.
        """
        request_id, before = self.tell(name, calls), self.interrupts()
        answers, errors, limit = {}, list[tuple[int, int, ErrorReply]](), float("inf")
        try:
            while self._awaited and time.monotonic() < limit:
                if (abandonable and self.abandoned) or (self.interrupts() > before + 1 and not patient):
                    self.broken |= not abandonable
                    raise KeyboardInterrupt
                if (answer := self._rank_processes.receive()) and answer[:2] in self._awaited:
                    self._awaited.remove(answer[:2])
                    value = pickling.unpack(answer.body, on_rank=False)
                    if isinstance(value, ErrorReply):
                        errors.append((answer.request_id, answer.rank, value))
                        if value.cause in _FATAL:  # Most likely a rank has died. Wait until it is named.
                            limit = min(limit, time.monotonic() + SILENCE + 1)
                    elif answer.request_id == request_id:
                        answers[answer.rank] = value
            if any(reply.cause in _FATAL for *_, reply in errors):
                self.broken = True
                while time.monotonic() < limit:
                    self._rank_processes.receive()
        except KeyboardInterrupt:
            self.broken |= not abandonable and name != "fetch"  # A fetch can simply be repeated.
            self._awaited -= {(rank, request_id) for rank in calls}
            for rank in calls if abandonable else ():
                self._rank_processes.abandon(rank, request_id)
            raise
        except RanksLost:
            self.broken = True
            raise
        if errors:
            self.update_failed |= any(earlier != request_id for earlier, *_ in errors)
            raise _error_from(errors)
        return answers

    def _report_use(self) -> None:
        found = []
        for rank, (connection, device) in enumerate(self._hosts):
            if rank in self.in_use and (own := connection.beat["beat"].get(str(rank))):
                cards, index = connection.beat["cards"], torch.device(device).index
                card = cards[index] if index is not None and index < len(cards) else {}
                found.append(Use(rank, self._name(rank), *own, card.get("use"), card.get("memory")))  # type: ignore[call-arg]
        if found:
            self._emit(used := Used(tuple(found)))
            publish(used)


def _error_from(errors: Sequence[tuple[int, int, ErrorReply]]) -> BaseException:
    _, rank, reply = min(errors, key=lambda each: (each[0], each[2].cause))
    if reply.cause is Cause.INCOMPATIBLE:
        return Failed(
            f"dlnb's use of torch.distributed.pipelining doesn't fit torch {torch.__version__}: {reply.text}\n"
            "Install a newer dlnb, or an older torch."
        )
    if reply.cause is not Cause.ERROR:
        return Failed(
            f"Rank {rank} could not exchange tensors with the others: {reply.text} "
            "Workers must be able to reach each other, on any port."
        )
    error, notes = pickling.unpack(reply.error, on_rank=False)
    vars(error)["__notes__"] = notes
    if isinstance(error, ModuleNotFoundError):
        error.add_note(f"Rank {rank} doesn't have {error.name}. On a cluster, add its package to `requirements`.")
    if not type(error).__module__.startswith("dlnb."):
        error.add_note(f"On rank {rank}:\n{reply.text.rstrip()}")
    return error  # type: ignore[no-any-return]
