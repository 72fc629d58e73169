"""Chooses what the user left on "auto", and refuses options that would give a wrong result."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import nn

from dlnb.pipeline.common.torch_internals import BLOCK_CALLS
from dlnb.pipeline.data.batch import Batch
from dlnb.pipeline.loss.objective import Objective
from dlnb.pipeline.memory.budget import with_headroom
from dlnb.pipeline.optim import optimizer_cost
from dlnb.pipeline.planning import chunk_trials, device_maps, explain, last_resort, process_checks
from dlnb.pipeline.planning.chunk_gradients import ChunkGradients
from dlnb.pipeline.planning.explain import TooLarge
from dlnb.pipeline.planning.layer_behaviour import LayerBehaviour
from dlnb.pipeline.planning.measurer import Measurer, first_needs
from dlnb.pipeline.planning.model_settings import Settings
from dlnb.pipeline.planning.planning_cache import TrialResults
from dlnb.pipeline.planning.search import Candidate, Search
from dlnb.pipeline.planning.trials import TooManyRows
from dlnb.pipeline.plans.options import PlanOptions
from dlnb.pipeline.plans.plan import Plan
from dlnb.pipeline.runtime.layout import Needs
from dlnb.pipeline.split.blocks import Blocks, children, is_plain_sequential, unsplit
from dlnb.pipeline.split.called_blocks import CalledBlocks
from dlnb.pipeline.split.cut_points import CutPoints

_MOST_REFINEMENTS = 3
_AFTER_RUNNING_OUT = 0.8  # The next plan's activations must be at most this share of those that didn't fit.


@dataclass(frozen=True)
class ChosenPlan:
    plan: Plan
    planner: "Planner"
    blocks: Blocks
    objective: Objective
    behaviour: LayerBehaviour
    needs: Needs
    chunk_check: ChunkGradients
    fixed_bytes: float  # Of weights, gradients and the optimizer's state.
    watches_chunks: bool = False  # The plan's chunks are exact now, and the user's code could spoil that.
    one_chunk_fits: bool = True
    plain_rows: int = 0  # How many rows of the batch fit in memory with neither chunks nor recomputation.
    spare: float = 0.0  # How many times this batch's activations would fit. 0 if they have not been measured.

    @property
    def chunks_given(self) -> bool:
        return self.planner.fixed.chunks_given


def refuse_early(model: nn.Module, fixed: PlanOptions) -> None:
    """Makes the checks that need no batch."""
    device_maps.check_names(model, fixed.starts)
    if _by_children(model, fixed):
        device_maps.balance(children(model), fixed)
    if fixed.memory or not fixed.allow_plain_loop:
        BLOCK_CALLS.require()


@dataclass
class Planner(Measurer):
    def __post_init__(self) -> None:
        fixed = self.fixed
        if fixed.chunks and not (fixed.chunks_given or fixed.topology):  # A longer batch may need more than these.
            self.fixed = replace(fixed, chunks=None, earlier_chunks=fixed.chunks)

    def choose(self, batch: Batch, measure: bool) -> ChosenPlan:
        """Unless it has to `measure`, a run on one device begins as the plain loop, with no trial."""
        model, fixed = self.train_state.model, self.fixed
        is_sequential = _by_children(model, fixed) and not batch.keywords
        one_stage = device_maps.wanted_stages(fixed) == 1 and not fixed.balance
        plain = one_stage and fixed.allow_plain_loop and (fixed.earlier_chunks or 1) == 1 and not fixed.topology
        untried = BLOCK_CALLS.problem or (plain and not measure)
        if untried and (choice := self._plain_loop(children(model) if is_sequential else unsplit(model))):
            return choice
        if is_sequential or not fixed.topology:
            return self._offloading_if_needed(
                lambda planner: planner._plan_for(children(model) if is_sequential else planner._called(batch), batch)
            )
        # A trace takes seconds, and one stage needs it only to recompute a layer at a time.
        if one_stage and fixed.recompute != "always":
            try:
                return self._plan_for(unsplit(model), batch)
            except TooLarge:
                pass
        return self._plan_for(process_checks.traced(model, batch, fixed), batch)

    def again(
        self,
        earlier: ChosenPlan,
        batch: Batch,
        step: int,
        ran_out: bool = False,
        chunks: int | None = None,
        untried: bool = False,
    ) -> ChosenPlan:
        """A plan for a batch that `earlier` may not fit, or on which it `ran_out` of memory. The stages stay.

        With `untried`, a plain loop stays one, as long as the weights fit.
        """
        self.streaming.updates.finish()
        if untried and earlier.plan.is_plain_loop and (choice := self._plain_loop(earlier.blocks)):
            return replace(choice, needs=earlier.needs, objective=earlier.objective)
        plan, fixed = earlier.plan, replace(self.fixed, earlier_chunks=earlier.plan.chunks)
        if chunks:
            fixed = replace(fixed, chunks=chunks, chunks_given=True)
        if plan.stages > 1:
            fixed = replace(fixed, stages=plan.stages, balance=plan.balance, starts=())
        kept = tuple((earlier.blocks.items[index].name, why) for index, why in earlier.needs.kept.items())
        planner = replace(self, fixed=fixed, kept=kept, step=step, offloaded_before=bool(plan.offload))
        is_whole = earlier.blocks.items[0].module is earlier.blocks.model
        choice = planner._offloading_if_needed(
            lambda each: each._plan_for(
                each._called(batch) if is_whole else earlier.blocks, batch, plan if ran_out else None
            )
        )
        choice.needs.streams |= earlier.needs.streams
        choice.needs.one_at_a_time = choice.needs.one_at_a_time or earlier.needs.one_at_a_time
        return choice

    def place(self, choice: ChosenPlan) -> None:
        """Moves the model to the plan's devices, and reserves the space for what it offloads."""
        plan = choice.plan
        self._place(choice.blocks, plan.balance, tuple(map(torch.device, plan.devices)), plan.offload)
        if plan.offload:
            self.streaming.tiers.reserve(plan.offload.in_ram + plan.offload.on_disk)

    def _offloading_if_needed(self, choose: Callable[["Planner"], ChosenPlan]) -> ChosenPlan:
        if self.offloads:
            return choose(self)
        return last_resort.offloading(
            self.train_state, self.fixed, self.budget, lambda offloads: choose(replace(self, offloads=offloads))
        )

    def _plain_loop(self, blocks: Blocks) -> ChosenPlan | None:
        """None if the weights, their gradients and the optimizer's state already don't fit."""
        device = device_maps.given_devices(self.fixed)[0]
        plan = Plan(
            (len(blocks),), (str(device),), 1, self.fixed.schedule or "1f1b", self.fixed.recompute or "never", 1
        )
        update = optimizer_cost.measure(self.train_state.optimizer, device, longest=64)
        ((held, largest, trained),) = (weights := self._weights(blocks, update)).of_stages(plan)
        need = with_headroom(held + update.workspace(largest, trained, device.type), device)
        if need > (self.fixed.memory or self.budget.free(device)) and not BLOCK_CALLS.problem:
            return None
        found = TrialResults(LayerBehaviour(), self._fresh_objective(), first_needs(blocks))
        plan = replace(
            plan, layers=explain.layers(plan, blocks, self.fixed), notes=explain.notes(plan, blocks, self.fixed, found)
        )
        check = self._chunk_check(blocks, found, found.needs)
        return ChosenPlan(
            plan,
            self,
            blocks,
            found.objective,
            found.behaviour,
            found.needs,
            check,
            held + weights.in_backward(largest),
        )

    def _called(self, batch: Batch) -> Blocks:
        """The modules that the model's own forward calls. A trial shows in what order."""
        model, wanted = self.train_state.model, device_maps.wanted_stages(self.fixed)
        cut_points = CutPoints(model, self.fixed.starts)
        while len(cut_points.paths) < wanted and cut_points.refine():
            pass
        for _ in range(_MOST_REFINEMENTS):
            if not cut_points.paths:
                break
            blocks = CalledBlocks.of(model, cut_points.paths)
            self._place_for_trials(blocks, None)
            calls = self._findings(blocks, batch).behaviour.calls
            # A module may be used through a method other than forward, and its children be called.
            if calls and (len(set(calls)) >= wanted or not cut_points.can_refine()):
                return CalledBlocks.of(model, cut_points.paths, calls)
            cut_points.refine()
        return unsplit(model, "its forward calls too few of its modules")

    def _plan_for(self, blocks: Blocks, batch: Batch, ran_out: Plan | None = None) -> ChosenPlan:
        balance = device_maps.balance(blocks, self.fixed)
        if balance and self.fixed.starts:
            self.fixed = self.fixed.with_balance(balance)
        maps = self._place_for_trials(blocks, balance)
        found = self._findings(blocks, batch)
        behaviour, needs = found.behaviour, found.needs
        if self.fixed.topology and behaviour.uncuttable and len(blocks) > 1:
            return self._plan_for(unsplit(blocks.model, behaviour.uncuttable), batch)
        kept = behaviour.overwriting | dict(self.kept)
        needs.kept |= {block.index: kept[block.name] for block in blocks.items if block.name in kept}
        explain.refuse_options(self.fixed, found)
        try:
            search = self._search(blocks, batch, found, maps, balance)
            best = self._best(search, blocks, batch, ran_out)
        except TooManyRows as error:
            raise explain.too_large_for_a_trial(self.fixed, self.budget, error) from None
        explain.refuse_size(self.fixed, best, found)
        plan, needs = best.plan, replace(copy.deepcopy(needs), careful=True, one_at_a_time=behaviour.one_at_a_time)
        plan = replace(
            plan, layers=explain.layers(plan, blocks, self.fixed), notes=explain.notes(plan, blocks, self.fixed, found)
        )
        if plan.offload and not self.offloaded_before:
            plan = replace(plan, notes=(*plan.notes, explain.offloading(plan, self.streaming.tiers)))
        found = replace(found, objective=replace(found.objective, own_count=copy.copy(found.objective.own_count)))
        check = self._chunk_check(blocks, found, needs, plan.chunks)
        if behaviour.compared_gradients:
            check.remember(Settings.of(blocks.model, batch), "")
        return ChosenPlan(
            plan,
            self,
            blocks,
            found.objective,
            behaviour,
            needs,
            check,
            fixed_bytes=sum(held + largest for held, largest, _ in search.weights.of_stages(plan)),
            watches_chunks=plan.chunks > 1 and chunk_trials.could_change(blocks.model, behaviour),
            one_chunk_fits=plan.chunks == 1 or search.fits_in_one_chunk(best),
            plain_rows=search.rows_for_a_plain_step(),
            spare=1 + (best.room - best.need) / (1.1 * best.activations or 1),
        )

    def _best(self, search: Search, blocks: Blocks, batch: Batch, ran_out: Plan | None) -> Candidate:
        """The best plan, and one with a single chunk if chunks that the user didn't ask for would change the result."""
        found, behaviour, best = search.findings, search.findings.behaviour, search.best()
        self.budget.measure_overhead()
        search.overhead = self.budget.overhead
        if ran_out:
            search.ceiling = _AFTER_RUNNING_OUT * search.activations_of(ran_out)
        best = search.best() if ran_out or search.overhead else best
        if best.fits and best.plan.chunks > 1 and not behaviour.tried_chunks:
            check = self._chunk_check(blocks, found, found.needs, best.plan.chunks)
            chunk_trials.run(check, batch, found, search.rows_for_a_plain_step(), self.fixed.chunks_given)
            explain.refuse_options(self.fixed, found)
            best = search.best()
        if not best.fits or best.plan.chunks == 1 or self.fixed.chunks_given or not behaviour.inexact_in_chunks:
            return best
        exact = replace(search, fixed=replace(self.fixed, chunks=1)).best()
        if not exact.fits:
            raise explain.too_large_to_be_exact(self.fixed, exact, best, behaviour)
        return exact


def _by_children(model: nn.Module, fixed: PlanOptions) -> bool:
    """A Sequential's blocks are its layers, unless a stage must begin inside one of them."""
    if not is_plain_sequential(model):
        return False
    nested = any(len(list(layer.children())) > 1 for layer in model.children())
    too_few = nested and not fixed.balance and (fixed.stages or 1) > len(model._modules)
    return not too_few and all(name in model._modules for name in fixed.starts)
