"""A run's ranks as the engine sees them: asked together, and answering with a value or an error."""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch

from dlnb.core.broadcast import publish
from dlnb.core.errors import Failed
from dlnb.core.events import Emit, Use, Used
from dlnb.pipeline.common.devices import CPU
from dlnb.pipeline.distributed.protocol import pickling, process_group
from dlnb.pipeline.distributed.protocol.messages import Trouble
from dlnb.pipeline.planning import device_maps
from dlnb.pipeline.plans.options import PlanOptions
from dlnb.pipeline.plans.topology import RankInfo, Topology
from dlnb.workers.calls import payload
from dlnb.workers.calls.rank_connection import SILENCE, RankConnection
from dlnb.workers.calls.rank_processes import RankProcesses, RanksLost

Calls = Mapping[int, tuple[Any, ...]]  # For each rank, the arguments.


class Team:
    def __init__(self, rank_processes: RankProcesses, plan_options: PlanOptions, emit: Emit) -> None:
        """Starts the processes, and doesn't wait for them."""
        self._rank_processes, self._emit = rank_processes, emit
        self.interrupts: Callable[[], int] = lambda: 0
        self.abandoned = False
        self.in_use: Collection[int] = ()
        if rank_processes.lines[0].title:
            found = [(line, f"cuda:{n}") for line in rank_processes.lines for n in range(line.gpus)]
            found += [(line, "cpu") for line in rank_processes.lines if not line.gpus]
        else:
            found = [(rank_processes.lines[0], str(device)) for device in device_maps.given_devices(plan_options)]
        count = device_maps.processes(plan_options, len(found), on_cpu=found[0][1] == "cpu")
        self._ticket = 0
        self._start([found[rank * len(found) // count] for rank in range(count)])
        rank_processes.on_beat = self._report_use

    def _start(self, seats: list[tuple[RankConnection, str]]) -> None:
        self._seats = seats
        self.broken = False  # The ranks can no longer be asked.
        self.spoiled = False  # Something that was not waited for has failed.
        self._awaited: set[tuple[int, int]] = set()  # Ranks and tickets.
        self._known: set[object] = set()  # Modules and code that the ranks have been told of.
        self._rank_processes.start("dlnb.pipeline.distributed.rank.main", [line for line, _ in seats])

    def __len__(self) -> int:
        return len(self._seats)

    @property
    def is_local(self) -> bool:
        return not self._seats[0][0].title

    def go_on_without(self, ranks: Collection[int]) -> bool:
        """False if none would be left."""
        left = [seat for rank, seat in enumerate(self._seats) if rank not in ranks and not seat[0].lost]
        if left:
            self._start(left)
        return bool(left)

    def leaving(self) -> dict[int, str]:
        """The ranks whose machine is about to end, and why."""
        return {
            rank: f"{line.title} is about to end, since {line.warned}."
            for rank, (line, _) in enumerate(self._seats)
            if line.warned and rank in self.in_use
        }

    def topology(self, precision: torch.dtype | None) -> Topology:
        """Waits for the ranks, joins them and measures them."""
        address, ranks = self._seats[0][0].address, range(len(self))
        port = self.ask("host", {0: (address, len(self))})[0]
        nccl = len(set(self._seats)) == len(self) and all(device != "cpu" for _, device in self._seats)
        joined = self.ask("join", {rank: (address, port, len(self), self._seats[rank][1], nccl) for rank in ranks})
        here = all(joined[rank][0] == process_group.machine() and self._seats[rank][1] == "cpu" for rank in ranks)
        local = self.is_local or here
        measured = self.ask("measure", dict.fromkeys(ranks, (precision, not local)))
        own = 0 if local else process_group.pace(CPU, precision)
        seats = tuple(
            RankInfo(self._name(rank), device, f"{machine}/{line.title * (device != 'cpu')}/{device}", free, slowness)
            for rank, (line, device) in enumerate(self._seats)
            for (machine, free), slowness in [(joined[rank], measured[rank][1] / own if own else 1.0)]
        )
        return Topology(seats, tuple(measured[rank][0] for rank in ranks[:-1]), local)

    def _name(self, rank: int) -> str:
        line, device = self._seats[rank]
        return f"{line.title.partition(' (')[0].lower()} {device}".strip()

    def pack(self, thing: Any, refer: Callable[[torch.Tensor], Any] | None = None) -> bytes:
        """Sends ahead the local modules and the lines of source that `thing` needs."""
        packer = pickling.Packer(refer)
        body = packer.pack(thing)
        names, lines = payload.needs(packer.modules, [code for code in packer.codes if code not in self._known])
        if (names := {name.partition(".")[0] for name in names} - self._known) or lines:
            self._known |= {*names, *packer.codes}
            about = {"modules": self._rank_processes.provide(names), "sources": lines}
            self.tell("learn", dict.fromkeys(range(len(self)), (about,)))
        return body

    def tell(self, name: str, calls: Calls) -> int:
        """An error is raised by the next `ask`."""
        bodies = {rank: self.pack((name, args)) for rank, args in calls.items()}
        self._ticket += 1
        for rank, body in bodies.items():
            self._awaited.add((rank, self._ticket))
            self._rank_processes.send(rank, self._ticket, body)
        return self._ticket

    def ask(self, name: str, calls: Calls, abandonable: bool = False, patient: bool = False) -> dict[int, Any]:
        """Two interrupts give the ranks up, unless it is `patient`. A dead or frozen one is found in any case."""
        ticket, before = self.tell(name, calls), self.interrupts()
        answers, troubles, limit = {}, list[tuple[int, int, Trouble]](), float("inf")
        try:
            while self._awaited and time.monotonic() < limit:
                if (abandonable and self.abandoned) or (self.interrupts() > before + 1 and not patient):
                    self.broken |= not abandonable
                    raise KeyboardInterrupt
                if (answer := self._rank_processes.receive()) and answer[:2] in self._awaited:
                    self._awaited.remove(answer[:2])
                    value = pickling.unpack(answer.body, on_rank=False)
                    if isinstance(value, Trouble):
                        troubles.append((answer.ticket, answer.rank, value))
                        if value.kind == "severed":  # Most likely a rank is dead, and is about to be named.
                            limit = min(limit, time.monotonic() + SILENCE + 1)
                    elif answer.ticket == ticket:
                        answers[answer.rank] = value
            if any(trouble.kind == "severed" for *_, trouble in troubles):
                self.broken = True
                while time.monotonic() < limit:
                    self._rank_processes.receive()
        except KeyboardInterrupt:
            self.broken |= not abandonable and name != "give"  # That can be asked again.
            self._give_up(ticket, calls if abandonable else ())
            raise
        except RanksLost:
            self.broken = True
            raise
        if troubles:
            self.spoiled |= any(earlier != ticket for earlier, *_ in troubles)
            raise _raised(troubles)
        return answers

    def _give_up(self, ticket: int, ranks: Collection[int]) -> None:
        self._awaited = {each for each in self._awaited if each[1] != ticket}
        for rank in ranks:
            self._rank_processes.abandon(rank, ticket)

    def _report_use(self) -> None:
        found = []
        for rank, (line, device) in enumerate(self._seats):
            if rank in self.in_use and (own := line.beat["beat"].get(str(rank))):
                cards, index = line.beat["cards"], torch.device(device).index
                card = cards[index] if index is not None and index < len(cards) else {}
                found.append(Use(rank, self._name(rank), *own, card.get("use"), card.get("memory")))  # type: ignore[call-arg]
        if found:
            self._emit(used := Used(tuple(found)))
            publish(used)


def _raised(troubles: Sequence[tuple[int, int, Trouble]]) -> BaseException:
    order = ("error", "severed", "voided")
    _, rank, trouble = min(troubles, key=lambda each: (each[0], order.index(each[2].kind)))
    if trouble.kind != "error" and trouble.text.startswith(("AttributeError", "TypeError", "AssertionError")):
        return Failed(
            f"dlnb's use of torch.distributed.pipelining doesn't fit torch {torch.__version__}: {trouble.text}\n"
            "Install a newer dlnb, or an older torch."
        )
    if trouble.kind != "error":
        return Failed(
            f"Rank {rank} could not exchange tensors with the others: {trouble.text} "
            "Workers must be able to reach each other, on any port."
        )
    error, notes = pickling.unpack(trouble.error, on_rank=False)
    vars(error)["__notes__"] = notes
    if isinstance(error, ModuleNotFoundError):
        error.add_note(f"Rank {rank} doesn't have {error.name}. On a cluster, add its package to `requirements`.")
    if not type(error).__module__.startswith("dlnb."):
        error.add_note(f"On rank {rank}:\n{trouble.text.rstrip()}")
    return error  # type: ignore[no-any-return]
