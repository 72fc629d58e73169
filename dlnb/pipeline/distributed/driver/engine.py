"""The engine whose stages run in other processes.

It splits each batch, and decides from the gradients' norm how to clip them. The ranks do the rest.
"""

import dataclasses
import math
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from dlnb.core.errors import NotFinite
from dlnb.core.events import Validated
from dlnb.pipeline.common.torch_internals import mark_stepped
from dlnb.pipeline.data.batch import Batch
from dlnb.pipeline.distributed.driver import lazy_fetch
from dlnb.pipeline.distributed.driver.layer_settings import LayerSettings
from dlnb.pipeline.distributed.driver.pack_stages import PackedStages, StagePacker
from dlnb.pipeline.distributed.driver.ranks import RankClient
from dlnb.pipeline.distributed.driver.weight_sync import WEIGHTS_AND_STATE, WeightSync
from dlnb.pipeline.distributed.protocol import messages
from dlnb.pipeline.distributed.protocol.messages import BatchRequest, RankSetup, Report
from dlnb.pipeline.distributed.protocol.rescue_files import RescuePoint
from dlnb.pipeline.engines.base import Engine, Numerics, StepResult
from dlnb.pipeline.loss.chunk_losses import LossTargets
from dlnb.pipeline.optim.train_state import TrainState, settings_of
from dlnb.pipeline.optim.update import GradientNorm, Updater
from dlnb.pipeline.planning.planner import ChosenPlan
from dlnb.pipeline.rng.per_chunk import ChunkRng, RngMode, cudnn_dropout_weights
from dlnb.pipeline.runtime.evaluate import eval_targets, validating
from dlnb.pipeline.split.export.traced_blocks import Program, TracedBlocks
from dlnb.workers.calls.rank_processes import RanksLost


class Leaving(RanksLost):
    """These ranks still answer, but their machines are about to shut down."""


class DistributedEngine(Engine):
    def __init__(
        self,
        train_state: TrainState,
        choice: ChosenPlan,
        numerics: Numerics,
        client: RankClient,
        metrics: dict[str, Any],
        offload_folder: Path | None,
    ) -> None:
        super().__init__(train_state, choice, numerics)
        self._client, self._metrics, self._offload_folder = client, metrics, offload_folder
        self._updater = Updater(train_state.optimizer, {}, numerics.clip, numerics.scale)
        self.rescue_points: Callable[[dict[str, Any]], RescuePoint | None] | None = None
        self.restart(choice, 0)

    def restart(self, choice: ChosenPlan, step: int) -> None:
        """Starts over with empty ranks. They will be sent what the user's model and optimizer hold."""
        self._adopt(choice)
        modes = [*choice.behaviour.rng_modes, RngMode.WATCHED if choice.objective.is_custom else RngMode.NONE]
        if any(device.startswith("cuda") for device in choice.plan.devices):
            in_cudnn = cudnn_dropout_weights(self._train_state.model)
            for block in choice.blocks.items:
                if in_cudnn.intersection(block.tensors):
                    modes[block.index] = RngMode.EXCLUSIVE
        self._rng = ChunkRng(self._numerics.seed, modes)
        self._buffer_writers, self._client.in_use = choice.behaviour.buffer_writers, choice.plan.ranks
        self._sync = WeightSync(self._train_state, self._client, self._offload_folder)
        self._stage_packer = StagePacker(self._train_state, choice, self._metrics, self._client, self._sync)
        self._programs: list[Program] = []
        self._packed: list[PackedStages] = []
        self._layer_settings = LayerSettings(self._train_state)  # As they were last sent to the ranks.
        self._may_have_changed = True  # The user's code may have changed the layers since they were sent.
        self._unsent_update: tuple[float | None, int] | None = None  # The clip factor and step of an unsent update.
        self._updated = False  # Whether these ranks have had their first update.
        self._step = self._synced_step = step  # The step of the ranks' weights, and that of the user's model.

    @property
    def is_consistent(self) -> bool:  # type: ignore[override]
        return not (self._client.broken or self._client.update_failed)

    @property
    def is_synced(self) -> bool:
        """Whether the user's model and optimizer hold the latest step, so that losing the ranks loses nothing."""
        return not (self._sync.half_fetched or self._sync.stale.intersection(WEIGHTS_AND_STATE))

    def try_to_fetch(self) -> None:
        with suppress(RanksLost):
            self._pull()

    def outcome(self, step: int) -> str:
        if "values" in self._sync.half_fetched:
            return "The model's weights are a mixture of two steps, since fetching them was cut short."
        if self._synced_step == step and not self.is_synced:
            return f"The model has the weights of step {step:,}, but the optimizer's state could not be fetched."
        if self._synced_step == step:
            return super().outcome(step)
        return f"The model has the weights of step {self._synced_step:,}, since the later ones could not be fetched."

    def send_stages_for(self, batch: Batch) -> None:
        self._prepare_inputs(self._chunks(batch))

    def gradients(self, batch: Batch, step: int, timed: bool) -> StepResult:
        self._send_update()
        if leaving := self._client.leaving():
            raise Leaving(" ".join(dict.fromkeys(leaving.values())), leaving)
        self._keep_training()
        self._recheck_chunks(batch, step)
        scale = self._numerics.scale.value if self._numerics.scale else 1.0
        loss, reports = self._backpropagate(batch, step, scale, timed=timed)
        if not math.isfinite(loss):
            raise NotFinite(f"The loss is {loss} at step {step}.")
        norm = math.hypot(*(report.gradients.norm for report in reports))
        not_finite_in = next(filter(None, (report.gradients.not_finite_in for report in reports)), None)
        factor = self._updater.clip_factor(GradientNorm(norm, not_finite_in), step)
        self._next_update = factor, step
        if factor is None:
            self._commit()
        return StepResult(loss, factor is not None, tuple(span for report in reports for span in report.spans), norm)

    def update(self) -> None:
        mark_stepped(self._train_state.optimizer)
        if self._numerics.scale:
            self._numerics.scale.succeeded()
        self._commit()

    def _commit(self) -> None:
        """With rescue files, the update waits for the next request, so that it can carry the trainer's new state."""
        self._unsent_update, self._step = self._next_update, self._next_update[1]
        self._settings = self._sync.changed_settings() if self._next_update[0] is not None else []
        self._sync.stale |= {*WEIGHTS_AND_STATE, "gradients"}
        if not (self.rescue_points and self._updated):
            self._send_update()

    def _send_update(self) -> None:
        if self._unsent_update:
            (factor, step), self._unsent_update = self._unsent_update, None
            groups, point = list(map(settings_of, self._train_state.optimizer.param_groups)), None
            if self.rescue_points and self._updated:
                point = self.rescue_points(self._scale_state() | {"groups": groups})
            without_state = point and point._replace(state=None, steps=[])
            calls = dict.fromkeys(self._plan.ranks, (factor, self._settings, step, without_state))
            calls[self._plan.ranks[0]] = factor, self._settings, step, point
            # Wait only for the first update, which shows most mistakes. Later ones overlap with loading a batch.
            (self._client.tell if self._updated else self._client.ask)("update", calls)
            self._updated = True

    def dry_run(self, batch: Batch, scale: float) -> float:
        loss = self.loss_without_training(batch, scale)
        self._sync.stale.add("gradients")
        self._pull(["gradients"])
        self._may_have_changed = True
        return loss

    def loss_of(self, chunk: Batch) -> float:
        self._may_have_changed = True
        try:
            return self._attempt(chunk, [chunk], None, 0, 1.0, constant_rng=True)[0]
        finally:
            self._may_have_changed = True

    @contextmanager
    def loading(self) -> Iterator[None]:
        with lazy_fetch.fetch_on_call(self._train_state.modules, lambda: self._pull(["values"])):
            yield
        if not self._may_have_changed:
            changed = LayerSettings(self._train_state).differ_from(self._layer_settings)
            self._may_have_changed = changed or self._stage_packer.is_outdated()

    def evaluate(self, batches: Iterable[Batch], step: int, metrics: dict[str, Any]) -> Validated:
        ranks = self._plan.ranks[: self._plan.lanes]  # Only the first replica validates.
        last = ranks[(self._plan.stages - 1) % len(ranks)]
        self._send_update()
        try:
            with self._evaluating():
                self._may_have_changed, number = True, -1
                for number, batch in enumerate(batches):
                    chunks = self._validation_chunks(batch)
                    inputs, programs = self._prepare_inputs(chunks, anew=not number)
                    targets = self._client.pack(eval_targets(self._objective, batch, chunks, bool(metrics)))
                    key, when = ("val", number), validating(step)
                    request = BatchRequest(key, when, self._rng.rng_modes, programs, len(chunks))
                    calls = dict.fromkeys(ranks, request) | {last: request._replace(targets=targets)}
                    calls[ranks[0]] = calls[ranks[0]]._replace(inputs=self._client.pack(inputs))
                    self._client.ask("evaluate", {rank: (each, step, not number) for rank, each in calls.items()}, True)
        finally:
            self._may_have_changed = True
        return self._client.ask("evaluation_result", {last: ()})[last] if number >= 0 else Validated(step, {})

    @contextmanager
    def calling_model(self, evaluating: bool) -> Iterator[None]:
        with super().calling_model(evaluating), self.editing():
            yield
        self._train_state.drop_gradients()
        self._sync.stale.add("gradients")

    @contextmanager
    def editing(self) -> Iterator[None]:
        if self._client.broken:  # The ranks' error is propagating, and a new error must not replace it.
            yield
            return
        self._send_update()
        self._may_have_changed = True
        with lazy_fetch.fetch_on_access(self._sync, self._train_state.optimizer, lambda kind: self._pull([kind])):
            yield

    def loss_without_training(self, batch: Batch, scale: float = 1.0) -> float:
        self._may_have_changed = True
        return self._backpropagate(batch, 0, scale, constant_rng=True)[0]

    def weights_not_finite(self) -> list[str]:
        self._pull(["values"])
        return super().weights_not_finite()

    def memory(self) -> tuple[int, ...]:
        found = self._client.ask("memory", dict.fromkeys(self._plan.ranks[: self._plan.lanes], ()))
        return tuple(size for _, size in sorted(pair for sizes in found.values() for pair in sizes.items()))

    def weights(self, without: Iterable[str] = ()) -> dict[str, Any]:
        if not without:  # With `without`, only newly unfrozen weights are wanted, and the model has those.
            self._pull(["values"])
        return super().weights(without)

    def load_snapshot(self, weights: dict[str, Any]) -> None:
        self._pull()
        super().load_snapshot(weights)
        self._sync.holders, self._may_have_changed = {}, True

    def state(self) -> dict[str, Any]:
        self._pull()
        return super().state()

    def load(self, state: dict[str, Any]) -> None:
        super().load(state)
        self._sync.stale, self._sync.holders, self._sync.half_fetched, self._may_have_changed = set(), {}, set(), True
        self._step = self._synced_step = state["step"]
        self._unsent_update, self._modes = None, {module: module.training for module in self._modes}

    def abandon(self) -> None:
        self._client.abandoned = True

    def close(self, keep_gradients: bool = False) -> None:
        if not keep_gradients:
            self._train_state.drop_gradients()
        if not self._client.broken:
            self._pull()

    def _pull(self, kinds: Collection[str] = WEIGHTS_AND_STATE) -> None:
        self._send_update()
        try:
            self._sync.pull(kinds)
        finally:
            self._synced_step = self._synced_step if "values" in self._sync.stale else self._step

    def _prepare_inputs(self, chunks: list[Batch], anew: bool = True) -> tuple[list[Any], list[int]]:
        """Returns each chunk's inputs and the number of its traced program. Sends the ranks any code they lack."""
        inputs, needed = [chunk.arguments for chunk in chunks], list[Program]()
        if isinstance(self._blocks, TracedBlocks):
            needed = self._blocks.programs(chunks)
            inputs = [program.entry(raw) for program, raw in zip(needed, inputs, strict=True)]
        kept = self._programs if not self._may_have_changed or not anew else []
        programs = list({id(each): each for each in (*kept, *needed)}.values())
        if self._may_have_changed or len(programs) > len(self._programs):
            self._send_stages(programs)
        return inputs, [list(map(id, programs)).index(id(each)) for each in needed]

    def _send_stages(self, programs: list[Program]) -> None:
        """Sends the ranks their stages if those have changed, and moves each tensor to the ranks that now need it."""
        all_packed, plan, sync = self._stage_packer.pack_all(programs), self._plan, self._sync
        if all_packed != self._packed or not sync.holders:
            holders: dict[int, tuple[int, ...]] = {}
            for position, rank in sorted(enumerate(plan.ranks), key=lambda pair: pair[1]):
                for number in all_packed[position % plan.lanes].numbers:
                    holders[number] = (*holders.get(number, ()), rank)
            moved = [number for number, ranks in sorted(holders.items()) if ranks != sync.holders.get(number)]
            specs = [packed.optimizer_spec for packed in all_packed]
            if holders != sync.holders or specs != [packed.optimizer_spec for packed in self._packed]:
                self._pull()
                sync.holders, sync.sent = holders, []
                for kind in WEIGHTS_AND_STATE:
                    sync.push(kind, moved)
            on_cpu = plan.replicas * sum(device == "cpu" for device in plan.devices[: plan.lanes])
            threads = max(1, torch.get_num_threads() // max(1, on_cpu)) if self._client.is_local else None
            bare = dataclasses.replace(plan, forecast=None, layers=(), notes=())
            seed, precision = self._numerics.seed, self._numerics.precision
            setup = RankSetup(bare, holders, seed, precision, self._buffer_writers, threads, all_packed[0].settings)
            by_rank = {rank: all_packed[position % plan.lanes][:3] for position, rank in enumerate(plan.ranks)}
            self._client.ask("set_up", {n: (setup, *by_rank.get(n, (b"",) * 3)) for n in range(len(self._client))})
        self._packed, self._programs, self._may_have_changed = all_packed, programs, False
        self._layer_settings = LayerSettings(self._train_state)

    def _backpropagate(self, batch: Batch, step: int, scale: float, **how: Any) -> tuple[float, list[Report]]:
        reports: list[Report] = []

        def attempt(chunks: list[Batch], weights: list[float] | None) -> tuple[float, list[float] | None]:
            loss, targets, reports[:] = self._attempt(batch, chunks, weights, step, scale, **how)
            return loss, targets.correction([terms for report in reports for terms in report.terms])

        return self._with_verified_weights(batch, attempt, lambda: None), reports

    def _attempt(
        self, batch: Batch, chunks: list[Batch], weights: list[float] | None, step: int, scale: float, **how: Any
    ) -> tuple[float, LossTargets, list[Report]]:
        key, when = self._numerics.earlier_steps + step, f"at step {step}" if step else "in a trial before step 1"
        targets = LossTargets.of(self._objective, batch, chunks, weights)
        inputs, programs = self._prepare_inputs(chunks)
        while True:
            request = BatchRequest(key, when, self._rng.rng_modes, programs, whole=targets.whole, scale=scale, **how)
            calls = messages.split_among_ranks(request, inputs, targets, self._plan, self._client.pack)
            answers = self._client.ask("train", calls, abandonable=True)
            reports = [answers[rank] for rank in self._plan.ranks]
            if not any(report.used_global_rng for report in reports):
                return sum(report.loss for report in reports), targets, reports
            by_block = zip(*(report.rng_modes for report in reports), strict=True)
            self._rng.rng_modes = [RngMode.EXCLUSIVE if RngMode.EXCLUSIVE in modes else modes[0] for modes in by_block]
            self._rng.give_private_generators()
