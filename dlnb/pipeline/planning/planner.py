"""Chooses what the user left on "auto", and refuses options that would give a wrong result."""

import copy
import dataclasses
from dataclasses import dataclass

import torch
from torch import nn

from dlnb.core.errors import BadValue
from dlnb.core.events import Noted, StageSummary
from dlnb.core.units import format_size, plural
from dlnb.machine.memory import free_on
from dlnb.pipeline.common import autograd_graphs, devices
from dlnb.pipeline.common.compare_tensors import tolerance
from dlnb.pipeline.common.devices import Placement
from dlnb.pipeline.common.error_notes import located
from dlnb.pipeline.common.torch_internals import SAVED_TENSORS, BatchNorm
from dlnb.pipeline.common.trees import to_device
from dlnb.pipeline.data.batch import Batch
from dlnb.pipeline.loss import builtin_losses
from dlnb.pipeline.loss.infer_count import Count, Uncountable, losses_of
from dlnb.pipeline.loss.objective import Objective
from dlnb.pipeline.model.hooks import runs_only_torch_code
from dlnb.pipeline.model.sandbox import WriteGuard, sandboxed
from dlnb.pipeline.optim import optimizer_cost
from dlnb.pipeline.optim.train_state import TrainState
from dlnb.pipeline.planning import device_maps, planning_cache
from dlnb.pipeline.planning.chunk_gradients import ChunkGradients
from dlnb.pipeline.planning.layer_behaviour import LayerBehaviour, observe_layers
from dlnb.pipeline.planning.memory_model import Weights
from dlnb.pipeline.planning.model_settings import Settings
from dlnb.pipeline.planning.planning_cache import TrialResults
from dlnb.pipeline.planning.probe import Probe
from dlnb.pipeline.planning.search import Candidate, Search
from dlnb.pipeline.plans.options import PlanOptions
from dlnb.pipeline.plans.partition import partition
from dlnb.pipeline.plans.plan import Plan
from dlnb.pipeline.split.blocks import Blocks, children, is_plain_sequential, unsplit
from dlnb.pipeline.split.export.trace import Untraceable
from dlnb.pipeline.split.export.traced_blocks import TraceCache, TracedBlocks


@dataclass(frozen=True)
class ChosenPlan:
    plan: Plan
    blocks: Blocks
    objective: Objective
    behaviour: LayerBehaviour
    plain_rows: int  # How many rows of the batch fit in memory in a step without chunks.
    dry_runs: dict[Plan, float]
    chunks_given: bool
    one_chunk_fits: bool
    chunk_check: ChunkGradients | None  # For a plan whose chunks are exact now, and that the user's code could spoil.


def refuse_early(model: nn.Module, fixed: PlanOptions) -> None:
    """Makes the checks that need no batch."""
    device_maps.check_names(model, fixed.starts)
    if _by_children(model, fixed):
        device_maps.balance(children(model), fixed)


@dataclass
class Planner:
    train_state: TrainState
    batch: Batch
    objective: Objective
    fixed: PlanOptions
    placement: Placement

    def choose(self) -> ChosenPlan:
        model, fixed = self.train_state.model, self.fixed
        if _by_children(model, fixed) and not self.batch.keywords:
            return self._plan_for(children(model))
        # A trace takes seconds, and one stage needs it only to recompute a layer at a time.
        if device_maps.wanted_stages(fixed) == 1 and not fixed.balance and fixed.recompute != "always":
            try:
                choice = self._plan_for(unsplit(model))
                if choice.plan.chunks == 1 or fixed.chunks:  # Otherwise a trace shows whether chunks are safe.
                    return choice
            except Exception as error:
                if not (isinstance(error, _TooLarge) or devices.is_out_of_memory(error)):
                    raise
        return self._plan_for(self._traced())

    def _traced(self) -> Blocks:
        model, fixed, cache = self.train_state.model, self.fixed, planning_cache.of(self.train_state.model)
        traces = TraceCache(fixed.precision, device_maps.wanted_stages(fixed), fixed.starts)
        key = planning_cache.model_key(model), traces.precision, traces.min_blocks, traces.named
        traces = cache.traces.get(key, traces)
        try:
            with located("in a trial on the first batch before step 1"):
                blocks = TracedBlocks(model, self.batch, traces)
        except Untraceable as error:
            return unsplit(model, str(error))
        cache.keep(cache.traces, (planning_cache.model_key(model), *key[1:]), traces)
        return blocks

    def _plan_for(self, blocks: Blocks) -> ChosenPlan:
        balance = device_maps.balance(blocks, self.fixed)
        if balance and self.fixed.starts:
            self.fixed = self.fixed.with_balance(balance)
        maps = device_maps.options(blocks, self.fixed)
        stage_devices = maps[0].devices
        sizes = [autograd_graphs.size(block.tensors) for block in blocks.items]
        cuts = balance or partition(sizes, len(stage_devices))
        stages = zip(blocks.by_stage(cuts), stage_devices, strict=True)
        loss = [(module, stage_devices[-1]) for module in self.train_state.modules[1:]]
        self.placement.place([(block.module, device) for stage, device in stages for block in stage] + loss)
        probe = Probe(blocks, cuts, stage_devices, self.fixed.precision)
        with sandboxed(*self.train_state.modules) as write_guard, torch.enable_grad():
            found = self._findings(blocks, probe, write_guard)
            if len(blocks) == 1 or not found.behaviour.uncuttable:
                self._refuse_options(found)
                search = self._search(found, probe, maps, balance)
                best = self._exact(search, search.best())
                self._refuse_size(best, found)
                plan = dataclasses.replace(best.plan, layers=_layers(best.plan, blocks, self.fixed))
                return ChosenPlan(
                    dataclasses.replace(plan, notes=_notes(plan, blocks, self.fixed, found)),
                    blocks,
                    found.objective,
                    found.behaviour,
                    search.rows_for_a_plain_step(),
                    found.dry_runs,
                    self.fixed.chunks_given,
                    plan.chunks == 1 or search.fits_in_one_chunk(best),
                    self._chunk_check(found) if plan.chunks > 1 else None,
                )
        return self._plan_for(unsplit(blocks.model, found.behaviour.uncuttable))

    def _findings(self, blocks: Blocks, probe: Probe, write_guard: WriteGuard) -> TrialResults:
        model, cache = blocks.model, planning_cache.of(blocks.model)
        cut = tuple(block.name for block in blocks.items), blocks.traced, self.fixed.precision, probe.stage_devices[0]
        key = planning_cache.model_key(model), planning_cache.call_key(self.batch, self.objective), cut
        if key not in cache.findings:
            found = self._resolve_loss(observe_layers(probe, self.batch, self.objective, write_guard), probe)
            found.behaviour.forget_tensors()
            key = planning_cache.model_key(model), *key[1:]  # A first call may have filled in its configuration.
            bare = dataclasses.replace(found.objective, loss=builtin_losses.models_own_loss, loss_count=None)
            cache.keep(cache.findings, key, dataclasses.replace(found, objective=bare))
        known = cache.findings[key]
        splits, count = known.objective.splits, copy.copy(known.objective.own_count)
        return dataclasses.replace(known, objective=dataclasses.replace(self.objective, splits=splits, own_count=count))

    def _resolve_loss(self, found: LayerBehaviour, probe: Probe) -> TrialResults:
        """Finds out how the batch's loss is put together from its chunks' losses."""
        objective = self.objective
        if objective.is_own:
            objective(found.output, None)  # Raises if the model returns no loss.
            objective = dataclasses.replace(objective, splits=True, own_count=None if objective.loss_count else Count())
            try:
                if objective.own_count and not found.unchunkable:
                    objective.own_count.infer(probe.model, self.batch)
                elif not found.unchunkable:
                    allowed = tolerance(self.train_state.dtype, torch.cuda.is_initialized())
                    objective.compare(found.sample, *losses_of(probe.model, found.sample), max(1e-4, allowed))
            except Uncountable as error:
                return TrialResults(found, objective, str(error))
        elif objective.loss_count is None:
            splits = builtin_losses.splits(objective.loss, builtin_losses.logits(found.output), found.sample.target)
            objective = dataclasses.replace(objective, splits=splits)
        else:
            objective, device = dataclasses.replace(objective, splits=True), probe.stage_devices[-1]
            if len(found.pieces) > 1 and not found.unchunkable:
                with probe.seeded(probe.blocks[-1]), probe.autocast(device):
                    objective.confirm(to_device(found.sample, device), found.pieces)
        return TrialResults(found, objective)

    def _search(
        self, found: TrialResults, probe: Probe, maps: list[device_maps.DeviceMap], balance: tuple[int, ...] | None
    ) -> Search:
        optimizer, blocks, batch = self.train_state.optimizer, probe.source, self.batch
        kind = repr((type(optimizer), {name: value for name, value in optimizer.defaults.items() if name != "lr"}))
        if kind not in found.updates:
            found.updates[kind] = optimizer_cost.measure(optimizer, probe.stage_devices[0])
        trained = [weight for weight in self.train_state.weights.values() if weight.requires_grad]
        # The memory that the model and the optimizer take now counts as free, since every plan's need includes it.
        present = [*trained, *blocks.model.state_dict().values(), *devices.state_tensors(optimizer)]
        free = {
            device: free_on(device) + autograd_graphs.size(tensor for tensor in present if tensor.device == device)
            for device in probe.stage_devices
        }

        def measure(threads: int, rows: int) -> None:
            chunk = batch if found.behaviour.unchunkable else batch.take(slice(rows))
            found.profile.add(
                probe, found.objective, found.behaviour.rng_modes, chunk, threads, chunk.rows < batch.rows
            )

        weights = Weights.of(blocks.items, trained, found.updates[kind])
        return Search(found, weights, self.fixed, maps, balance, batch.rows, free, measure)

    def _exact(self, search: Search, best: Candidate) -> Candidate:
        """`best`, or else the best plan with one chunk, if chunks that the user didn't ask for change the result."""
        found, behaviour = search.findings, search.findings.behaviour
        if not best.fits or best.plan.chunks == 1:
            return best
        if not behaviour.compared_gradients and (check := self._chunk_check(found)):
            with located("in a trial on the first batch before step 1"):
                difference = check.difference(self.batch)
            behaviour.changed_by_chunks, behaviour.compared_gradients = difference or "", difference is not None
        if self.fixed.chunks_given or not behaviour.inexact_in_chunks:
            return best
        exact = dataclasses.replace(search, fixed=dataclasses.replace(self.fixed, chunks=1)).best()
        if not exact.fits:
            raise _TooLarge(
                f"No exact plan fits: {self._room(exact)}, and the smallest needs {format_size(exact.need, up=True)} "
                f"on a device. Chunks would fit, but they change the result: {behaviour.inexact_in_chunks}. "
                f"To accept that, give `chunks={best.plan.chunks}`. Or use more `devices`, or smaller batches."
            )
        return exact

    def _chunk_check(self, found: TrialResults) -> ChunkGradients | None:
        model, behaviour = self.train_state.model, found.behaviour
        has_norms = any(isinstance(layer, BatchNorm) for layer in model.modules())  # A callback may unfreeze one.
        if behaviour.inexact_in_chunks or (runs_only_torch_code(model) and not has_norms):
            return None
        check = ChunkGradients(model, found.objective, behaviour.min_rows, self.fixed.precision)
        if behaviour.compared_gradients:
            check.remember(Settings.of(model, self.batch), "")
        return check

    def _room(self, best: Candidate) -> str:
        return f"`memory` is {format_size(best.room)}" if self.fixed.memory else f"{format_size(best.room)} is free"

    def _refuse_options(self, found: TrialResults) -> None:
        fixed, behaviour = self.fixed, found.behaviour
        chunked = (fixed.chunks or 1) > 1
        if chunked and behaviour.unchunkable:
            raise BadValue(f"A batch can't be cut into chunks: {behaviour.unchunkable}. Use `chunks=1`.")
        if chunked and found.uncountable:
            raise BadValue(found.uncountable)
        if reason := behaviour.unrepeatable:
            if fixed.recompute not in (None, "never"):
                raise BadValue(f'Recomputation would give wrong gradients: {reason}. Use `recompute="never"`.')
            if chunked and not found.objective.splits and fixed.schedule not in (None, "gpipe"):
                raise BadValue(
                    f'This loss needs two forward passes under {fixed.schedule}, but {reason}. Use `schedule="gpipe"`.'
                )

    def _refuse_size(self, best: Candidate, found: TrialResults) -> None:
        if not best.fits:
            reason = found.behaviour.unchunkable or found.behaviour.unrepeatable
            raise _TooLarge(
                f"No plan fits: {self._room(best)}, and the smallest needs {format_size(best.need, up=True)} on a "
                f"device ({best.plan}). Use more `devices`, an optimizer with less state, or a larger `memory`."
                + (f" Chunks can't help, because {reason}." if reason else f" {found.uncountable}".rstrip())
            )


class _TooLarge(BadValue):
    """No plan fits in memory."""


def _by_children(model: nn.Module, fixed: PlanOptions) -> bool:
    """A Sequential needs no trace, unless a stage must begin inside one of its layers."""
    if not is_plain_sequential(model):
        return False
    nested = any(len(list(layer.children())) > 1 for layer in model.children())
    too_few = nested and not fixed.balance and (fixed.stages or 1) > len(model._modules)
    return not too_few and all(name in model._modules for name in fixed.starts)


def _layers(plan: Plan, blocks: Blocks, fixed: PlanOptions) -> tuple[StageSummary, ...]:
    found = []
    for stage, (items, device) in enumerate(zip(blocks.by_stage(plan.balance), plan.devices, strict=True)):
        size = sum(map(torch.numel, {weight for block in items for weight in block.module.parameters()}))
        first = items[0].name if blocks.traced else ""
        if fixed.topology:
            ranks = plan.ranks[stage % plan.lanes :: plan.lanes]
            names = dict.fromkeys(fixed.topology.ranks[rank].name for rank in ranks)
            device = ", ".join(names) if len(names) < 4 else f"{len(names)} devices"
        found.append(StageSummary(tuple(block.kind for block in items), device, size, stage % plan.lanes, first))
    return tuple(found)


def _notes(plan: Plan, blocks: Blocks, fixed: PlanOptions, found: TrialResults) -> tuple[Noted, ...]:
    notes, behaviour = [], found.behaviour
    if plan.stages == 1 and not fixed.stages:
        if blocks.why_unsplit:
            notes.append(Noted(f"One stage, because {blocks.why_unsplit}."))
        elif fixed.topology:
            if len(fixed.topology.ranks) > 1 and plan.replicas == 1:
                notes.append(Noted("One process: more would not be quicker. `stages` asks for them anyway."))
        elif plan.devices == ("cpu",):
            notes.append(Noted("One stage: on a CPU, more stages would share the same cores and rarely gain."))
        elif len(device_maps.given_devices(fixed)) > 1:
            notes.append(Noted("One stage: the model fits on one device, and more would not be quicker."))
    reason = behaviour.unchunkable or behaviour.inexact_in_chunks
    if reason and plan.chunks > 1:
        text = f"With {plural(plan.chunks, 'chunk')} the result differs from the plain loop's: {reason}."
        notes.append(Noted(text, warning=True))
    elif blocks.why_unsplit and plan.chunks > 1 and not fixed.chunks:
        text = f"Memory needs {plan.chunks} chunks, which may change the result: {blocks.why_unsplit}."
        notes.append(Noted(text, warning=True))
    elif reason and plan.stages > 1 and not fixed.chunks:
        notes.append(Noted(f"One chunk, so the stages take turns. More would change the result: {reason}."))
    elif found.uncountable and plan.stages > 1 and not fixed.chunks:
        notes.append(Noted(f"One chunk, so the stages take turns. {found.uncountable}"))
    if plan.chunks > 1 and not found.objective.splits and plan.schedule != "gpipe":
        notes.append(Noted("The loss sees the whole batch, which costs this schedule an extra forward pass."))
    if SAVED_TENSORS.problem:
        notes.append(Noted(f"The predicted memory leaves out the activations: {SAVED_TENSORS.problem}."))
    return tuple(notes)
