"""Gathers what the planner chooses from: it places the model for trials, runs them, and caches their results."""

from dataclasses import dataclass, replace

import torch

from dlnb.pipeline.common import autograd_graphs
from dlnb.pipeline.common.devices import CPU, Placement
from dlnb.pipeline.data.batch import Batch
from dlnb.pipeline.loss import builtin_losses
from dlnb.pipeline.loss.infer_count import Count
from dlnb.pipeline.loss.objective import Objective
from dlnb.pipeline.memory.budget import Budget
from dlnb.pipeline.model.hooks import runs_only_torch_code
from dlnb.pipeline.offload.streaming import Streaming
from dlnb.pipeline.optim import optimizer_cost
from dlnb.pipeline.optim.train_state import TrainState
from dlnb.pipeline.planning import device_maps, explain, planning_cache, process_checks
from dlnb.pipeline.planning.chunk_gradients import ChunkGradients
from dlnb.pipeline.planning.layer_behaviour import fails_on_a_part, observe_layers
from dlnb.pipeline.planning.memory_model import Weights
from dlnb.pipeline.planning.offload_model import Offloadable
from dlnb.pipeline.planning.offload_search import OffloadSearch
from dlnb.pipeline.planning.planning_cache import TrialResults
from dlnb.pipeline.planning.search import Search
from dlnb.pipeline.planning.trials import TooManyRows, Trials
from dlnb.pipeline.plans.options import PlanOptions
from dlnb.pipeline.plans.partition import partition
from dlnb.pipeline.plans.plan import Offload
from dlnb.pipeline.runtime.layout import Needs
from dlnb.pipeline.split.blocks import Blocks, unsplit
from dlnb.pipeline.split.called_blocks import CalledBlocks
from dlnb.pipeline.split.cut_points import CutPoints

_BESIDE_THE_CACHE = 0.8  # The share of free RAM for a plan that offloads. Linux needs the rest to read ahead.


@dataclass
class Measurer:
    """What one plan is made for. `Planner` adds the decisions."""

    train_state: TrainState
    objective: Objective
    fixed: PlanOptions
    placement: Placement
    budget: Budget
    streaming: Streaming
    keeps_best: bool  # A copy of the trained weights is kept in RAM.
    offloads: bool = False
    kept: tuple[tuple[str, str], ...] = ()  # Blocks that steps could not recompute, by name and with the reason.
    offloaded_before: bool = False  # The plan that this one replaces has offloaded too.
    step: int = 0  # The step that it plans for, in mid-run.

    @property
    def logit_bytes(self) -> int:
        """Logits can be lazy only if the model itself turns them into the loss."""
        return self.budget.logit_bytes() if self.objective.is_own else 0

    def _place(
        self, blocks: Blocks, balance: tuple[int, ...], devices: tuple[torch.device, ...], offload: Offload | None
    ) -> None:
        by_block = [device for device, count in zip(devices, balance, strict=True) for _ in range(count)]
        self.streaming.tiers.arrange(blocks, by_block, offload)

    def _place_for_trials(self, blocks: Blocks, balance: tuple[int, ...] | None) -> list[device_maps.DeviceMap]:
        """Spreads the model over the devices, since it needn't fit on one. Returns the maps to consider."""
        maps = device_maps.options(blocks, self.fixed)
        sizes = [autograd_graphs.size(block.tensors) for block in blocks.items]
        balance, offload = balance or partition(sizes, len(maps[0].devices)), None
        if self.offloaded_before:
            return maps  # To offload what the last plan has kept would only wear the disk.
        if self.offloads:
            offload = self._offloadable(blocks).for_trials()
        self._place(blocks, balance, maps[0].devices, offload)
        return maps

    def _offloadable(self, blocks: Blocks) -> Offloadable:
        return Offloadable.of(blocks, self.streaming.tiers, device_maps.given_devices(self.fixed)[0], self.keeps_best)

    def _trials(self, blocks: Blocks, needs: Needs) -> Trials:
        when = f"in a trial before step {self.step}" if self.step else "in a trial on the first batch before step 1"
        streaming = self.streaming if self.offloads else None
        return Trials(
            self.train_state, blocks, self.fixed.precision, self.budget, needs, when, self.logit_bytes, streaming
        )

    def _fresh_objective(self) -> Objective:
        objective = self.objective
        count = Count() if objective.is_own and not objective.loss_count else None
        return replace(objective, splits=objective.is_own or bool(objective.loss_count), own_count=count)

    def _findings(self, blocks: Blocks, batch: Batch) -> TrialResults:
        model, cache, fixed = blocks.model, planning_cache.of(blocks.model), self.fixed
        cut = frozenset(block.name for block in blocks.items), type(blocks), device_maps.wanted_stages(fixed) > 1
        how = (
            fixed.precision,
            device_maps.given_devices(fixed)[0],
            bool(fixed.topology),
            fixed.memory,
            self.kept,
            self.offloads,
        )
        key = planning_cache.model_key(model), planning_cache.call_key(batch, self.objective), cut, how
        if key not in cache.findings:
            objective, trials = self._fresh_objective(), self._trials(blocks, first_needs(blocks))
            try:
                behaviour = observe_layers(trials, batch, objective, least=2 if fixed.topology else 1)
                if fixed.topology:
                    process_checks.check(trials, behaviour, batch, objective)
            except TooManyRows as error:
                raise explain.too_large_for_a_trial(fixed, self.budget, error) from None
            splits = objective.splits or behaviour.loss_splits
            bare = replace(objective, loss=builtin_losses.models_own_loss, loss_count=None, splits=splits)
            # The blocks of a model that calls them get their indices only now.
            needs = (
                trials.needs
                if blocks.chained
                else Needs(streams=trials.needs.streams, all_logits=trials.needs.all_logits)
            )
            key = planning_cache.model_key(model), *key[1:]  # A first call may have filled in its configuration.
            cache.keep(cache.findings, key, TrialResults(behaviour, bare, needs))
        known = cache.findings[key]
        splits, count = known.objective.splits, known.objective.own_count
        return replace(known, objective=replace(self.objective, splits=splits, own_count=count))

    def _weights(self, blocks: Blocks, update: optimizer_cost.OptimizerCost) -> Weights:
        if (
            self.keeps_best
            and not (self.fixed.topology or self.offloads)
            and device_maps.given_devices(self.fixed)[0].type == "cpu"
        ):
            update = update._replace(state=update.state + 1)
        return Weights.of(blocks, list(self.train_state.weights.values()), update)

    def _search(
        self,
        blocks: Blocks,
        batch: Batch,
        found: TrialResults,
        maps: list[device_maps.DeviceMap],
        balance: tuple[int, ...] | None,
    ) -> Search:
        optimizer, trials = self.train_state.optimizer, self._trials(blocks, found.needs)
        kind = repr((type(optimizer), {name: value for name, value in optimizer.defaults.items() if name != "lr"}))
        if kind not in found.updates:
            longest = 256 if self.fixed.memory else 1024
            found.updates[kind] = optimizer_cost.measure(optimizer, maps[0].devices[0], longest)
        free = {device: self.budget.free(device) for device in maps[0].devices}

        def measure(threads: int, rows: int) -> None:
            behaviour = found.behaviour
            chunk = batch if behaviour.unchunkable else batch.take(slice(rows))
            writes = bool(behaviour.overwriting or (behaviour.inexact_in_chunks and not behaviour.batch_norm))
            try:
                found.profile.add(trials, found.objective, chunk, threads, writes, chunk.rows < batch.rows)
            except Exception as error:
                if chunk.rows == batch.rows or isinstance(error, TooManyRows):
                    raise
                behaviour.unchunkable = fails_on_a_part(error)  # Fewer rows happened to work.
                explain.refuse_options(self.fixed, found)
                measure(threads, batch.rows)

        weights = self._weights(blocks, found.updates[kind])
        if not self.offloads:
            return Search(found, weights, self.fixed, maps, balance, batch.rows, free, measure, trials.room())
        free = {device: int(size * (_BESIDE_THE_CACHE if device == CPU else 1)) for device, size in free.items()}
        return OffloadSearch(
            found,
            weights,
            self.fixed,
            maps,
            balance,
            batch.rows,
            free,
            measure,
            trials.room(),
            tiers=self.streaming.tiers,
            offloadable=self._offloadable(blocks),
        )

    def _chunk_check(self, blocks: Blocks, found: TrialResults, needs: Needs, chunks: int = 1) -> ChunkGradients:
        model, fixed = blocks.model, self.fixed
        if blocks.traced or blocks.why_unsplit or len(blocks) == 1:  # The comparison runs the model's own forward.
            paths = CutPoints(model, ()).paths
            blocks, needs = CalledBlocks.of(model, paths) if paths else unsplit(model), Needs()
        interleave = device_maps.wanted_stages(fixed) > 1 and not (found.behaviour.only_torch_code or fixed.topology)
        trials = self._trials(blocks, needs)
        check = ChunkGradients(trials, found.objective, found.behaviour.min_rows, interleave, found.shapes)
        # torch's own layers mix any two rows if they mix any. And a user who gives `chunks` has chosen accumulation.
        check.chunks = 0 if fixed.chunks_given or runs_only_torch_code(model) else chunks
        return check


def first_needs(blocks: Blocks) -> Needs:
    """Hugging Face's gradient checkpointing is seen at once, which spares the first step a second pass."""
    checkpoints = any(vars(module).get("gradient_checkpointing") is True for module in blocks.model.modules())
    return Needs(streams={0} if checkpoints and not (blocks.chained and len(blocks) > 1) else set())
