"""Searches for the quickest plan that fits in memory, obeys the user's options and keeps the model's result."""

import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch

from dlnb.core.events import Forecast
from dlnb.pipeline.memory.budget import with_headroom
from dlnb.pipeline.planning import memory_model, time_model
from dlnb.pipeline.planning.costs import Costs
from dlnb.pipeline.planning.device_maps import DeviceMap
from dlnb.pipeline.planning.memory_model import Weights
from dlnb.pipeline.planning.planning_cache import TrialResults
from dlnb.pipeline.plans.options import PlanOptions
from dlnb.pipeline.plans.partition import partition, with_transfers
from dlnb.pipeline.plans.plan import RECOMPUTE, Plan

_LONG = 0.25  # A trial of this many seconds is long enough to predict larger chunks from.


@dataclass(frozen=True)
class Candidate:
    plan: Plan
    device_map: DeviceMap
    rows: int  # In a chunk.
    need: int  # Bytes, on the device with the least room to spare.
    room: int
    activations: float  # The most bytes that a stage needs beside its weights, gradients and state.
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
    trial_room: float = math.inf  # Bytes for a trial's activations.
    overhead: int = 0  # Bytes of RAM that the run takes beside its tensors.
    ceiling: float = math.inf  # A plan must need fewer bytes of activations than this, since one has run out of memory.

    def best(self) -> Candidate:
        """Measures a few chunk sizes, and then that of the best plan so far, until the best plan's size is measured."""
        topology, profile = self.fixed.topology, self.findings.profile
        if self.fixed in self.findings.searched:
            return self._pick(measured=bool(topology))
        most = -(-self.rows // self._chunk_counts()[0])
        for threads in dict.fromkeys(each.threads for each in self.device_maps):
            self._measure(threads, min(most, max(self.findings.behaviour.min_rows, 1 + bool(topology))))
            if topology and not topology.local:
                self._measure_while_quick(threads, most)
                return self._pick()
            self._measure(threads, self._rows_that_fit(threads, min(most, max(2, -(-self.rows // 4)))))
        # In this process, the time to the first step counts for more than the last percent of a prediction.
        for _ in range(3 if topology else 0):
            best = self._pick()
            if not best.fits or profile.has(best.threads, best.rows):
                break
            self._measure(best.threads, best.rows)
        self.findings.searched.add(self.fixed)
        return self._pick(measured=bool(topology))

    def activations_of(self, plan: Plan) -> float:
        """The bytes that an earlier `plan` needs for this batch's activations."""
        device_map = next((each for each in self.device_maps if each.lanes == plan.lanes), self.device_maps[0])
        rows = -(-self.rows // plan.chunks)
        plan = plan if plan.stages > 1 else dataclasses.replace(plan, balance=(len(self.weights.sizes),))
        return self._weigh(plan, device_map, self.findings.profile.at(device_map.threads, rows), rows)[0].activations

    def fits_in_one_chunk(self, best: Candidate) -> bool:
        """Whether the stages of `best` have room for the whole batch at once."""
        costs = self.findings.profile.at(best.threads, self.rows)
        return self._weigh(dataclasses.replace(best.plan, chunks=1), best.device_map, costs, self.rows)[0].fits

    def rows_for_a_plain_step(self) -> int:
        """How many rows fit with neither chunks nor recomputation."""
        costs = self.findings.profile.at(next(iter(self.findings.profile.points)), self.rows)
        weights = sum(map(self.weights.of_block, range(len(self.weights.sizes))))
        given = self.fixed.memory if not self.fixed.topology else None
        room = given * len(set(self.device_maps[0].slots)) - self.overhead if given else sum(self.free.values())
        share = (room - weights) / max(1, 1.25 * (costs.saved + costs.fixed).sum() + 4 * costs.largest.max())
        return min(self.rows, max(0, int(self.rows * share)))

    def _measure(self, threads: int, rows: int) -> None:
        profile = self.findings.profile
        if not profile.has(threads, rows) and (rows < profile.too_many_rows or threads not in profile.points):
            self.measure(threads, rows)

    def _measure_while_quick(self, threads: int, most: int) -> None:
        """Measures more rows only while trials are quick: this machine may be slow, but tiny trials are only noise."""
        for wanted in (4**power for power in range(1, 9)):
            self._measure(threads, rows := self._rows_that_fit(threads, min(most, wanted)))
            costs = self.findings.profile.at(threads, rows)
            if rows < wanted or (costs.forward + costs.backward).sum() > _LONG:
                return

    def _rows_that_fit(self, threads: int, rows: int) -> int:
        """At most `rows`, and few enough for a trial in which every block is recomputed."""
        while rows > 2:
            costs = self.findings.profile.at(threads, rows)
            need = (costs.inputs + costs.fixed).sum() + (costs.saved + costs.overlap + 4 * costs.largest).max()
            if need < min(self.fixed.memory or math.inf, self.trial_room, *self.free.values()):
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
        if fixed.chunks or behaviour.unchunkable or behaviour.uncountable:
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
        # If chunks change the result, there are as few as memory allows.
        avoid_chunks = bool(behaviour.inexact_in_chunks)
        # The first count stands if it fits. Other counts would change an earlier call's random numbers. And where
        # chunks can't overlap they gain nothing, so recomputation comes first, since it can't change the result.
        keep_first = self.fixed.earlier_chunks or device_map.lanes * replicas == 1 or behaviour.one_at_a_time
        fitted = False
        cheap_plan_fits = not topology  # On a cluster, with its large batches, yet more chunks may avoid recomputation.
        for turn, chunks in enumerate(self._chunk_counts()):
            only_for_memory = avoid_chunks or (keep_first and turn == 1)
            if fitted and (only_for_memory or (cheap_plan_fits and chunks > 8 * len(devices) * replicas)):
                return
            rows = -(-self.rows // max(1, min(chunks, self.rows // behaviour.min_rows)))
            costs, plan_ranks = self.findings.profile.at(threads, rows), sum(pipelines[:chunks], ())
            for schedule in self._schedules(device_map, chunks):
                for balance in self._balances(device_map, costs):
                    for recompute in self._recomputations():
                        plan = Plan(balance, names, chunks, schedule, recompute, device_map.lanes, plan_ranks)
                        candidate = self._predict(plan, device_map, costs, rows)
                        yield dataclasses.replace(
                            candidate,
                            score=candidate.score
                            * (4**turn if avoid_chunks else 4 if turn and self.fixed.earlier_chunks else 1),
                        )
                        if candidate.fits:
                            fitted, cheap_plan_fits = True, cheap_plan_fits or recompute == self._recomputations()[0]
                            break

    def _schedules(self, device_map: DeviceMap, chunks: int) -> list[str]:
        behaviour = self.findings.behaviour
        if self.fixed.schedule or device_map.lanes < len(device_map.devices):
            return [self.fixed.schedule or "interleaved"]
        if chunks == 1 and not self.fixed.topology:
            return ["1f1b"]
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
        if self.fixed.recompute or (self.fixed.topology and (behaviour.unrepeatable or behaviour.counting)):
            return [self.fixed.recompute or "never"]
        return list(RECOMPUTE[::-1])

    def _predict(self, plan: Plan, device_map: DeviceMap, costs: Costs, rows: int) -> Candidate:
        candidate, real, holds = self._weigh(plan, device_map, costs, rows)
        if not candidate.fits:
            return candidate
        # Each stage keeps the activations of its last segments, as far as there is room.
        keeps = plan.recompute == "always" and not (self.fixed.recompute or plan.ranks)
        for stage in range(plan.stages) if keeps else ():
            while real.segments[stage]:
                fewer = (*real.segments[:stage], real.segments[stage][:-1], *real.segments[stage + 1 :])
                if not (other := self._weigh(dataclasses.replace(plan, segments=fewer), device_map, costs, rows))[
                    0
                ].fits:
                    break
                candidate, real, holds = other
        whole = not self.findings.objective.splits and plan.chunks > 1
        seconds, idle, spans = time_model.time(real, costs, self.weights, whole, self.fixed.topology)
        plan = dataclasses.replace(plan, segments=real.segments, forecast=Forecast(seconds, idle, tuple(holds), spans))
        # Among plans that are as quick but for noise, the simplest wins.
        score = seconds * 1.01 ** math.log2(plan.chunks * plan.stages) * (1.03 if plan.schedule == "zero-bubble" else 1)
        return dataclasses.replace(candidate, plan=plan, score=score)

    def _weigh(self, plan: Plan, device_map: DeviceMap, costs: Costs, rows: int) -> tuple[Candidate, Plan, list[int]]:
        """Also returns the plan as one replica follows it, and the bytes that each stage is predicted to hold."""
        whole = not self.findings.objective.splits and plan.chunks > 1
        real = dataclasses.replace(plan, chunks=-(-min(plan.chunks, self.rows) // plan.replicas))
        real = dataclasses.replace(real, segments=plan.segments or memory_model.segments(real, costs))
        holds, needs, activations = self._memory(real, costs, whole)
        budgets, devices = Counter[tuple[object, int]](), dict[tuple[object, int], torch.device]()
        for replica in range(plan.replicas):
            for stage, need in enumerate(needs):
                slot = plan.ranks[replica * plan.lanes + stage % plan.lanes] if plan.ranks else device_map.slots[stage]
                key = self._budget(slot, device_map.devices[stage])
                budgets[key], devices[key] = budgets[key] + need, torch.device(plan.devices[stage])
        extra = self.overhead // len(budgets)
        totals = [
            (with_headroom(need, devices[key]) + extra * (devices[key].type == "cpu"), key[1])
            for key, need in budgets.items()
        ]
        need, room = max(totals, key=lambda pair: pair[0] - pair[1])
        if activations >= self.ceiling or (rows >= self.findings.profile.too_many_rows and not plan.ranks):
            need = max(need, room + 1)
        # In this process, the view compares the prediction with the real peak.
        return Candidate(plan, device_map, rows, need, room, activations), real, holds if plan.ranks else needs

    def _memory(self, plan: Plan, costs: Costs, whole: bool) -> tuple[list[int], list[int], float]:
        return memory_model.memory(plan, costs, self.weights, whole)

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
