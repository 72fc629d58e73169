"""Searches for the quickest plan that fits in memory, obeys the user's options and keeps the model's result."""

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
from dlnb.pipeline.planning.device_maps import DeviceMap
from dlnb.pipeline.planning.memory_model import Weights
from dlnb.pipeline.planning.planning_cache import TrialResults
from dlnb.pipeline.plans.options import PlanOptions
from dlnb.pipeline.plans.partition import partition, with_transfers
from dlnb.pipeline.plans.plan import RECOMPUTE, Plan

_GAIN = 1.15  # Timings are noisy, so on one device, stages or chunks must be this much quicker than the plain loop.
_SHORT = 0.01  # A plain step of fewer seconds than this is always kept.
_LONG = 0.25  # A trial of this many seconds is long enough to predict larger chunks from.


@dataclass(frozen=True)
class Candidate:
    plan: Plan
    device_map: DeviceMap
    rows: int  # In a chunk.
    need: int  # Bytes, on the device with the least room to spare.
    room: int
    score: float = math.inf

    @property
    def threads(self) -> int:
        return self.device_map.threads

    @property
    def fits(self) -> bool:
        return self.need <= self.room


@dataclass
class Search:
    findings: TrialResults
    weights: Weights
    fixed: PlanOptions
    device_maps: list[DeviceMap]
    balance: tuple[int, ...] | None
    rows: int
    free: dict[torch.device, int]
    measure: Callable[[int, int], None]  # measure(threads, rows) adds a measurement to the profile.

    def best(self) -> Candidate:
        """Measures a few chunk sizes, and then that of the best plan so far, until the best plan's size is measured."""
        counts = self._chunk_counts()
        if self.fixed in self.findings.searched:
            return self._pick(measured=True)
        topology = self.fixed.topology
        for threads in dict.fromkeys(each.threads for each in self.device_maps):
            self._measure(threads, min(-(-self.rows // counts[0]), 2))
            if topology and not topology.local:
                self._measure_while_quick(threads, -(-self.rows // counts[0]))
                return self._pick()
            if len(counts) > 1:
                self._measure(threads, self._rows_that_fit(threads, -(-self.rows // max(4, counts[0]))))
        for _ in range(3):
            best = self._pick()
            if not best.fits or self.findings.profile.has(best.threads, best.rows):
                break
            self._measure(best.threads, best.rows)
        self.findings.searched.add(self.fixed)
        return self._pick(measured=True) if best.fits else best

    def fits_in_one_chunk(self, best: Candidate) -> bool:
        """Whether the stages of `best` have room for the whole batch at once."""
        costs = self.findings.profile.at(best.threads, self.rows)
        return self._predict(dataclasses.replace(best.plan, chunks=1), best.device_map, costs, self.rows).fits

    def rows_for_a_plain_step(self) -> int:
        costs = self.findings.profile.at(next(iter(self.findings.profile.points)), self.rows)
        weights = sum(map(self.weights.of_block, range(len(self.weights.sizes))))
        share = (sum(self.free.values()) - weights) / max(1, 2 * costs.saved.sum() + 4 * costs.largest.max())
        return min(self.rows, max(2, int(self.rows * share)))

    def _measure(self, threads: int, rows: int) -> None:
        if not self.findings.profile.has(threads, rows):
            self.measure(threads, rows)

    def _measure_while_quick(self, threads: int, most: int) -> None:
        """Measures more rows only while trials are quick: this machine may be slow, but tiny trials are only noise."""
        for wanted in (4**power for power in range(1, 9)):
            self._measure(threads, rows := self._rows_that_fit(threads, min(most, wanted)))
            costs = self.findings.profile.at(threads, rows)
            if rows < wanted or (costs.forward + costs.backward).sum() > _LONG:
                return

    def _rows_that_fit(self, threads: int, rows: int) -> int:
        room = min(self.fixed.memory or math.inf, *self.free.values())
        while rows > 2:
            costs = self.findings.profile.at(threads, rows)
            if (costs.inputs + costs.saved + costs.overlap + 3 * costs.largest).max() < room / 2:
                break
            rows //= 2
        return rows

    def _pick(self, measured: bool = False) -> Candidate:
        found = [candidate for device_map in self.device_maps for candidate in self._candidates(device_map)]
        fitting = [candidate for candidate in found if candidate.fits]
        if not fitting:
            return min(found, key=lambda candidate: candidate.need - candidate.room)
        if measured:
            fitting = [each for each in fitting if self.findings.profile.has(each.threads, each.rows)] or fitting
        return min(fitting, key=lambda candidate: candidate.score)

    def _chunk_counts(self) -> list[int]:
        fixed, behaviour = self.fixed, self.findings.behaviour
        if fixed.chunks or behaviour.unchunkable or behaviour.unrepeatable or self.findings.uncountable:
            return [fixed.chunks or 1]
        first, most = fixed.earlier_chunks or 1, max(1, self.rows // behaviour.min_rows)
        return [first, *(count for count in sorted({*(2**n for n in range(most.bit_length())), most}) if count > first)]

    def _candidates(self, device_map: DeviceMap) -> Iterator[Candidate]:
        behaviour, threads, topology = self.findings.behaviour, device_map.threads, self.fixed.topology
        # No replicas if the loss needs the whole batch, or if each replica would change its own buffers.
        pipelines = device_map.pipelines[
            : 1 if behaviour.buffer_writers or not self.findings.objective.splits else None
        ]
        devices = [topology.ranks[slot].device for slot in device_map.slots] if topology else device_map.devices
        names, replicas = tuple(map(str, devices)), len(pipelines) or 1
        # If chunks change the result, or an earlier call's random numbers, more of them are used only to save memory.
        avoid_chunks = bool(behaviour.inexact_in_chunks or self.fixed.earlier_chunks)
        # Likewise in one stage: chunks gain little there, and the user's code may react in a way that no trial saw.
        avoid_chunks |= device_map.lanes * replicas == 1 and not behaviour.only_torch_code
        fitted = False
        cheap_plan_fits = not topology  # On a cluster, with its large batches, yet more chunks may avoid recomputation.
        for turn, chunks in enumerate(self._chunk_counts()):
            if fitted and (avoid_chunks or (cheap_plan_fits and chunks > 8 * len(devices) * replicas)):
                return
            rows = -(-self.rows // max(1, min(chunks, self.rows // behaviour.min_rows)))
            costs, plan_ranks = self.findings.profile.at(threads, rows), sum(pipelines[:chunks], ())
            for schedule in self._schedules(device_map, chunks):
                for balance in self._balances(device_map, costs):
                    for recompute in self._recomputations():
                        plan = Plan(balance, names, chunks, schedule, recompute, device_map.lanes, plan_ranks)
                        candidate = self._predict(plan, device_map, costs, rows)
                        yield dataclasses.replace(candidate, score=candidate.score * (4**turn if avoid_chunks else 1))
                        if candidate.fits:
                            fitted, cheap_plan_fits = True, cheap_plan_fits or recompute == self._recomputations()[0]
                            break

    def _schedules(self, device_map: DeviceMap, chunks: int) -> list[str]:
        behaviour = self.findings.behaviour
        if self.fixed.schedule or device_map.lanes < len(device_map.devices):
            return [self.fixed.schedule or "interleaved"]
        if not self.findings.objective.splits:
            return ["gpipe"] if behaviour.unrepeatable or behaviour.counting else ["gpipe", "1f1b"]
        # A hook on an activation would be called in both halves of a backward pass.
        may_split = device_map.lanes > 1 and chunks > 1 and behaviour.only_torch_code
        return ["1f1b", "zero-bubble"] if may_split else ["1f1b"]

    def _balances(self, device_map: DeviceMap, costs: Costs) -> list[tuple[int, ...]]:
        """Balances by time, by memory, and by both. A distributed run adds one that counts links and ranks' speeds."""
        if self.balance:
            return [self.balance]

        def shares(values: np.ndarray) -> np.ndarray:
            merged: np.ndarray = np.append(values[:-2], values[-2:].sum())  # The loss is with the last block.
            merged /= values.sum() or 1
            return merged

        time = shares(costs.forward + costs.backward)
        size = shares(costs.saved + np.array([*map(self.weights.of_block, range(len(time))), 0]))
        found = [partition(time * (1 - mix) + size * mix, len(device_map.devices)) for mix in (0, 0.5, 1)]
        if topology := self.fixed.topology:
            slowness, links = time_model.slowness_and_links(topology, device_map.pipelines, len(device_map.devices))
            transfers = [np.array(list(map(link.seconds, costs.inputs))) for link in links]
            found.append(with_transfers(time * (costs.forward + costs.backward).sum(), slowness, transfers))
        return list(dict.fromkeys(found))

    def _recomputations(self) -> list[str]:
        behaviour = self.findings.behaviour
        if self.fixed.recompute or behaviour.unrepeatable or behaviour.counting:
            return [self.fixed.recompute or "never"]
        return list(RECOMPUTE[::-1])

    def _predict(self, plan: Plan, device_map: DeviceMap, costs: Costs, rows: int) -> Candidate:
        whole = not self.findings.objective.splits
        real = dataclasses.replace(plan, chunks=-(-min(plan.chunks, self.rows) // plan.replicas))
        real = dataclasses.replace(real, segments=memory_model.segments(real, costs))
        holds, needs = memory_model.memory(real, costs, self.weights, whole)
        budgets = Counter[tuple[object, int]]()
        for replica in range(plan.replicas):
            for stage, need in enumerate(needs):
                slot = plan.ranks[replica * plan.lanes + stage % plan.lanes] if plan.ranks else device_map.slots[stage]
                budgets[self._budget(slot, device_map.devices[stage])] += need
        need, room = max(((need, key[1]) for key, need in budgets.items()), key=lambda pair: pair[0] - pair[1])
        if need > room:
            return Candidate(plan, device_map, rows, need, room)
        seconds, idle, spans = time_model.time(real, costs, self.weights, whole, self.fixed.topology)
        plan = dataclasses.replace(plan, segments=real.segments, forecast=Forecast(seconds, idle, tuple(holds), spans))
        # Among plans that are as quick but for noise, the simplest wins.
        score = seconds * 1.01 ** math.log2(plan.chunks * plan.stages) * (1.03 if plan.schedule == "zero-bubble" else 1)
        if len(set(device_map.slots)) == 1 and not (self.fixed.stages or plan.ranks) and plan.stages * plan.chunks > 1:
            score = max(_SHORT, score * _GAIN) + seconds / 100
        return Candidate(plan, device_map, rows, need, room, score)

    def _budget(self, slot: int, device: torch.device) -> tuple[object, int]:
        """A key for the memory that a stage uses, and the size of that memory."""
        if self.fixed.memory:
            return slot, self.fixed.memory
        if not (topology := self.fixed.topology):
            return device, self.free[device]
        rank = topology.ranks[slot]
        # On this machine's GPUs, the memory that the model takes now is freed before the ranks need it.
        own = self.free.get(torch.device(rank.device)) if topology.local and rank.device != "cpu" else None
        return rank.pool, own or min(each.free for each in topology.ranks if each.pool == rank.pool)
