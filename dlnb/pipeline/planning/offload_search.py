"""Searches for a plan that offloads. It starts with everything offloaded, and keeps as much on the device as fits."""

import bisect
from dataclasses import dataclass, field, replace

import torch

from dlnb.core.events import Forecast
from dlnb.pipeline.common.devices import CPU
from dlnb.pipeline.offload.tiers import Tiers
from dlnb.pipeline.planning import offload_model, time_model
from dlnb.pipeline.planning.costs import Costs
from dlnb.pipeline.planning.device_maps import DeviceMap
from dlnb.pipeline.planning.offload_model import Offloadable
from dlnb.pipeline.planning.search import Candidate, Search
from dlnb.pipeline.plans import schedule
from dlnb.pipeline.plans.plan import Plan, ranges

_IN_THREADS = 1.15  # Each thread has a heap of its own, whose pages a tight budget hands back after every turn.
# What stays on a device first. A GPU recomputes quickly and copies slowly, and a CPU does the opposite.
_FIRST_ON_A_GPU = ("weights", "inputs", "state", "activations")
_FIRST_ON_A_CPU = ("inputs", "activations", "weights", "state")
_MOST_THREADS = 16  # Breadth-first takes one for each chunk.


@dataclass
class OffloadSearch(Search):
    tiers: Tiers = field(kw_only=True)
    offloadable: Offloadable = field(kw_only=True)

    def rows_for_a_plain_step(self) -> int:
        return 0

    def _schedules(self, device_map: DeviceMap, chunks: int) -> list[str]:
        found, behaviour = super()._schedules(device_map, chunks), self.findings.behaviour
        if self.fixed.schedule:
            return found
        # If all chunks go through one block before the next, its weights are read only once in each pass.
        suits = len(device_map.devices) == 1 and 1 < chunks <= _MOST_THREADS and self.findings.objective.splits
        shares_state = behaviour.one_at_a_time or (behaviour.inexact_in_chunks and not behaviour.batch_norm)
        found = [each for each in found if each != "zero-bubble"]
        return [schedule.BREADTH_FIRST, *found] if suits and not shares_state else found

    def _recomputations(self) -> list[str]:
        return [self.fixed.recompute or "always"]

    def _predict(self, plan: Plan, device_map: DeviceMap, costs: Costs, rows: int) -> Candidate:
        kept = [0] * plan.stages  # For each stage, how many of its `_in_order` stay on the device.
        orders = [
            self._in_order(plan, part, device)
            for part, device in zip(ranges(plan.balance), device_map.devices, strict=True)
        ]

        def weigh(stage: int, count: int) -> tuple[Candidate, Plan, list[int]]:
            counts = [*kept[:stage], count, *kept[stage + 1 :]]
            staying = {
                each for (always, others), n in zip(orders, counts, strict=True) for each in (*always, *others[:n])
            }
            return self._weigh(self.offloadable.plan_keeping(plan, staying), device_map, costs, rows)

        candidate, real, needs = weigh(0, 0)
        if not candidate.fits:
            return candidate
        for stage, (_, others) in enumerate(orders):
            counts = range(1, len(others) + 1)
            kept[stage] = bisect.bisect(counts, False, key=lambda count: not weigh(stage, count)[0].fits)
        candidate, real, needs = weigh(0, kept[0])
        whole = not self.findings.objective.splits and plan.chunks > 1
        computing, idle, spans = time_model.time(real, costs, self.weights, whole)
        if plan.schedule == schedule.BREADTH_FIRST and device_map.devices[0] == CPU:
            computing *= _IN_THREADS
        offload = offload_model.with_traffic(real, costs, self.weights, self.offloadable, self.tiers, computing)
        seconds = computing + offload.waiting
        forecast = Forecast(seconds, idle, tuple(needs), spans)
        return replace(candidate, plan=replace(candidate.plan, forecast=forecast, offload=offload), score=seconds)

    def _in_order(
        self, plan: Plan, part: slice, device: torch.device
    ) -> tuple[list[tuple[str, int]], list[tuple[str, int]]]:
        """What has to stay on a stage's device, and the rest, with what saves the most time for its size first."""
        indices, recomputes = range(part.stop - 1, part.start - 1, -1), plan.recompute == "always"
        # On a GPU, the backward pass of a block that is not recomputed would keep the copies of its weights.
        fixed = [index for index in indices if index in self.findings.needs.kept or not recomputes]
        always = [(kind, index) for index in fixed for kind in ("inputs", *["weights"] * (device != CPU))]
        kinds = list(_FIRST_ON_A_CPU if device == CPU else _FIRST_ON_A_GPU)
        if self.fixed.recompute:
            kinds.remove("activations")
        return always, [(kind, index) for kind in kinds for index in indices]

    def _memory(self, plan: Plan, costs: Costs, whole: bool) -> tuple[list[int], list[int], float]:
        needs = offload_model.memory(plan, costs, self.weights, self.offloadable, whole)
        return needs, needs, max(needs)  # All of it counts as activations, since any part can be made smaller.

    def activations_of(self, plan: Plan) -> float:
        room = self.fixed.memory or min(self.free.values())
        return max(plan.forecast.memory) if plan.offload and plan.forecast else room
