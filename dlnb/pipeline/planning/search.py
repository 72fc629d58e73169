"""The quickest plan that fits, among those that the user left open and that keep the model's result."""

import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch

from dlnb.core.events import Forecast
from dlnb.pipeline.planning import memory_model, time_model
from dlnb.pipeline.planning.costs import Costs
from dlnb.pipeline.planning.device_maps import Arrangement
from dlnb.pipeline.planning.memory_model import Weights
from dlnb.pipeline.planning.planning_cache import Findings
from dlnb.pipeline.plans.options import PlanOptions
from dlnb.pipeline.plans.partition import partition, with_tolls
from dlnb.pipeline.plans.plan import RECOMPUTE, Plan

_GAIN = 1.15  # Timings are noisy, so on one device the plain way stands unless another is this much quicker,
_SHORT = 0.01  # and always if its step takes fewer seconds than this.
_LONG = 0.25  # Seconds of a trial from which larger chunks can be foretold.


@dataclass(frozen=True)
class Candidate:
    plan: Plan
    threads: int
    rows: int  # In a chunk.
    need: int  # Bytes, on the device that is shortest of room.
    room: int
    score: float = math.inf

    @property
    def fits(self) -> bool:
        return self.need <= self.room


@dataclass
class Search:
    findings: Findings
    weights: Weights
    plan_options: PlanOptions
    arrangements: list[Arrangement]
    balance: tuple[int, ...] | None
    rows: int
    free: dict[torch.device, int]
    measure: Callable[[int, int], None]  # Adds a number of threads and of rows to the profile.

    def best(self) -> Candidate:
        """Measures few sizes at first, and then that of the best plan, until that is one which was measured."""
        counts = self._chunk_counts()
        if self.plan_options in self.findings.searched:
            return self._pick(measured=True)
        topology = self.plan_options.topology
        for threads in dict.fromkeys(each.threads for each in self.arrangements):
            self._measure(threads, min(-(-self.rows // counts[0]), 2))
            if topology and not topology.local:
                self._measure_while_quick(threads, -(-self.rows // counts[0]))
                return self._pick()
            if len(counts) > 1:
                self._measure(threads, self._affordable(threads, -(-self.rows // max(4, counts[0]))))
        for _ in range(3):
            best = self._pick()
            if not best.fits or self.findings.profile.has(best.threads, best.rows):
                break
            self._measure(best.threads, best.rows)
        self.findings.searched.add(self.plan_options)
        return self._pick(measured=True) if best.fits else best

    def rows_for_a_plain_step(self) -> int:
        costs = self.findings.profile.at(next(iter(self.findings.profile.points)), self.rows)
        fixed = sum(map(self.weights.of_block, range(len(self.weights.sizes))))
        share = (sum(self.free.values()) - fixed) / max(1, 2 * costs.saved.sum() + 4 * costs.largest.max())
        return min(self.rows, max(2, int(self.rows * share)))

    def _measure(self, threads: int, rows: int) -> None:
        if not self.findings.profile.has(threads, rows):
            self.measure(threads, rows)

    def _measure_while_quick(self, threads: int, most: int) -> None:
        """This machine may be far smaller than the workers. But a few rows of a small model measure only noise."""
        for wanted in (4**power for power in range(1, 9)):
            self._measure(threads, rows := self._affordable(threads, min(most, wanted)))
            costs = self.findings.profile.at(threads, rows)
            if rows < wanted or (costs.forward + costs.backward).sum() > _LONG:
                return

    def _affordable(self, threads: int, rows: int) -> int:
        room = min(self.plan_options.memory or math.inf, *self.free.values())
        while rows > 2:
            costs = self.findings.profile.at(threads, rows)
            if (costs.inputs + costs.saved + costs.overlap + 3 * costs.largest).max() < room / 2:
                break
            rows //= 2
        return rows

    def _pick(self, measured: bool = False) -> Candidate:
        found = [candidate for arrangement in self.arrangements for candidate in self._candidates(arrangement)]
        fitting = [candidate for candidate in found if candidate.fits]
        if not fitting:
            return min(found, key=lambda candidate: candidate.need - candidate.room)
        if measured:
            fitting = [each for each in fitting if self.findings.profile.has(each.threads, each.rows)] or fitting
        return min(fitting, key=lambda candidate: candidate.score)

    def _chunk_counts(self) -> list[int]:
        plan_options, behaviour = self.plan_options, self.findings.behaviour
        if plan_options.chunks or behaviour.unchunkable or behaviour.unrepeatable or self.findings.uncountable:
            return [plan_options.chunks or 1]
        first, most = plan_options.earlier_chunks or 1, max(1, self.rows // behaviour.least_rows)
        return [first, *(count for count in sorted({*(2**n for n in range(most.bit_length())), most}) if count > first)]

    def _candidates(self, arrangement: Arrangement) -> Iterator[Candidate]:
        behaviour, threads, topology = self.findings.behaviour, arrangement.threads, self.plan_options.topology
        # Replicas would each see a part of the loss's batch, or change their own buffers.
        pipelines = arrangement.pipelines[: 1 if behaviour.writers or not self.findings.objective.splits else None]
        names = (
            tuple(topology.seats[slot].device for slot in arrangement.slots)
            if topology
            else tuple(map(str, arrangement.devices))
        )
        # Chunks that change the result, or an earlier call's draws, are taken for memory's sake alone.
        reluctant = bool(behaviour.changed_by_chunks or behaviour.counting or self.plan_options.earlier_chunks)
        # In one stage they gain little, and the user's own code may do with them what no trial saw.
        reluctant |= arrangement.lanes * (len(pipelines) or 1) == 1 and not behaviour.hookless
        fitted = False
        easy = not topology  # A cluster's batch is large, and yet more chunks may spare it the recomputation.
        for turn, chunks in enumerate(self._chunk_counts()):
            if fitted and (reluctant or (easy and chunks > 8 * len(arrangement.devices) * (len(pipelines) or 1))):
                return
            rows = -(-self.rows // max(1, min(chunks, self.rows // behaviour.least_rows)))
            costs, seats = self.findings.profile.at(threads, rows), sum(pipelines[:chunks], ())
            for schedule in self._schedules(arrangement, chunks):
                for balance in self._balances(arrangement, costs):
                    for recompute in self._recomputations():
                        plan = Plan(balance, names, chunks, schedule, recompute, arrangement.lanes, seats)
                        candidate = self._judge(plan, arrangement, costs, threads, rows)
                        yield dataclasses.replace(candidate, score=candidate.score * (4**turn if reluctant else 1))
                        if candidate.fits:
                            fitted, easy = True, easy or recompute == self._recomputations()[0]
                            break

    def _schedules(self, arrangement: Arrangement, chunks: int) -> list[str]:
        behaviour = self.findings.behaviour
        if self.plan_options.schedule or arrangement.lanes < len(arrangement.devices):
            return [self.plan_options.schedule or "interleaved"]
        if not self.findings.objective.splits:
            return ["gpipe"] if behaviour.unrepeatable or behaviour.counting else ["gpipe", "1f1b"]
        # A hook on an activation would be called in both halves of a backward pass.
        return ["1f1b", "zero-bubble"] if arrangement.lanes > 1 and chunks > 1 and behaviour.hookless else ["1f1b"]

    def _balances(self, arrangement: Arrangement, costs: Costs) -> list[tuple[int, ...]]:
        """By time, by memory, and between the two. Among processes also by time with their links and speeds."""
        if self.balance:
            return [self.balance]

        def shares(values: np.ndarray) -> np.ndarray:
            merged: np.ndarray = np.append(values[:-2], values[-2:].sum())  # The loss is with the last block.
            merged /= values.sum() or 1
            return merged

        time = shares(costs.forward + costs.backward)
        size = shares(costs.saved + np.array([*map(self.weights.of_block, range(len(time))), 0]))
        found = [partition(time * (1 - mix) + size * mix, len(arrangement.devices)) for mix in (0, 0.5, 1)]
        if self.plan_options.topology:
            slowness, links = time_model.wiring(
                self.plan_options.topology, arrangement.pipelines, len(arrangement.devices)
            )
            tolls = [np.array(list(map(link.seconds, costs.inputs))) for link in links]
            found.append(with_tolls(time * (costs.forward + costs.backward).sum(), slowness, tolls))
        return list(dict.fromkeys(found))

    def _recomputations(self) -> list[str]:
        behaviour = self.findings.behaviour
        if self.plan_options.recompute or behaviour.unrepeatable or behaviour.counting:
            return [self.plan_options.recompute or "never"]
        return list(RECOMPUTE[::-1])

    def _judge(self, plan: Plan, arrangement: Arrangement, costs: Costs, threads: int, rows: int) -> Candidate:
        whole = not self.findings.objective.splits
        real = dataclasses.replace(plan, chunks=-(-min(plan.chunks, self.rows) // plan.replicas))
        real = dataclasses.replace(real, segments=memory_model.segments(real, costs))
        holds, needs = memory_model.memory(real, costs, self.weights, whole)
        budgets = Counter[tuple[object, int]]()
        for replica in range(plan.replicas):
            for stage, need in enumerate(needs):
                slot = plan.seats[replica * plan.lanes + stage % plan.lanes] if plan.seats else arrangement.slots[stage]
                budgets[self._budget(slot, arrangement.devices[stage])] += need
        need, room = max(((need, key[1]) for key, need in budgets.items()), key=lambda pair: pair[0] - pair[1])
        if need > room:
            return Candidate(plan, threads, rows, need, room)
        seconds, idle, spans = time_model.time(real, costs, self.weights, whole, self.plan_options.topology)
        plan = dataclasses.replace(plan, segments=real.segments, forecast=Forecast(seconds, idle, tuple(holds), spans))
        # Among plans that are as quick but for noise, the simplest wins.
        score = seconds * 1.01 ** math.log2(plan.chunks * plan.stages) * (1.03 if plan.schedule == "zero-bubble" else 1)
        if (
            len(set(arrangement.slots)) == 1
            and not (self.plan_options.stages or plan.seats)
            and plan.stages * plan.chunks > 1
        ):
            score = max(_SHORT, score * _GAIN) + seconds / 100
        return Candidate(plan, threads, rows, need, room, score)

    def _budget(self, slot: int, device: torch.device) -> tuple[object, int]:
        """Which room a stage takes from, and its size."""
        if self.plan_options.memory:
            return slot, self.plan_options.memory
        if not (topology := self.plan_options.topology):
            return device, self.free[device]
        seat = topology.seats[slot]
        # The model leaves a GPU of this machine before the ranks take it.
        own = self.free.get(torch.device(seat.device)) if topology.local and seat.device != "cpu" else None
        return seat.pool, own or min(each.free for each in topology.seats if each.pool == seat.pool)
