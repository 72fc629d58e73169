"""The engine whose stages run in other processes. It cuts batches and judges gradients, and the ranks do the rest."""

import dataclasses
import math
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from dlnb.core.errors import NotFinite, Unusable
from dlnb.core.events import Validated
from dlnb.pipeline.common.torch_internals import mark_stepped
from dlnb.pipeline.data.batch import Batch
from dlnb.pipeline.distributed.driver import lazy_fetch
from dlnb.pipeline.distributed.driver.layer_settings import LayerSettings
from dlnb.pipeline.distributed.driver.pack_stages import PackedStages, StagePacker
from dlnb.pipeline.distributed.driver.ranks import Team
from dlnb.pipeline.distributed.driver.weight_sync import KINDS, Mirror, settings_of
from dlnb.pipeline.distributed.protocol import messages
from dlnb.pipeline.distributed.protocol.messages import Order, Report, Seating
from dlnb.pipeline.distributed.protocol.rescue_files import Bookmark
from dlnb.pipeline.engines.base import Engine, Numerics, StepResult
from dlnb.pipeline.optim.train_state import TrainState
from dlnb.pipeline.optim.update import GradientNorm, Updater
from dlnb.pipeline.planning.planner import ChosenPlan
from dlnb.pipeline.rng.per_chunk import RngMode
from dlnb.pipeline.runtime.evaluate import marks, validating
from dlnb.pipeline.runtime.forward_backward import LossTargets
from dlnb.pipeline.split.export.traced_blocks import Program, TracedBlocks
from dlnb.workers.calls.rank_processes import RanksLost


class Leaving(RanksLost):
    """Their machines are about to end, and the ranks can still be asked."""


class DistributedEngine(Engine):
    def __init__(
        self,
        train_state: TrainState,
        choice: ChosenPlan,
        numerics: Numerics,
        team: Team,
        metrics: dict[str, Any],
        spill: Path | None = None,
    ) -> None:
        super().__init__(train_state, choice, numerics)
        self._team, self._metrics, self._spill = team, metrics, spill
        self._updater = Updater(train_state.optimizer, {}, numerics.clip, numerics.scale)
        self.bookmark: Callable[[dict[str, Any]], Bookmark | None] | None = None
        self.reseat(choice, 0)

    def reseat(self, choice: ChosenPlan, step: int) -> None:
        """For ranks that have nothing yet. They will get what the user's model and optimizer hold."""
        self._adopt(choice)
        self._writers, self._team.in_use = choice.behaviour.writers, choice.plan.seats
        self._mirror = Mirror(self._train_state, self._team, self._spill)
        self._dealer = StagePacker(self._train_state, choice, self._metrics, self._team, self._mirror)
        self._programs: list[Program] = []
        self._hands: list[PackedStages] = []
        self._layer_settings = LayerSettings(self._train_state)  # As they were dealt.
        self._doubtful = True  # The user's code may have changed what the ranks were dealt.
        self._due: tuple[float | None, int] | None = None  # An update that the ranks have yet to hear of.
        self._updated = False
        self.step = self.mirrored = step  # Of the ranks' weights, and of the user's model.

    @property
    def sound(self) -> bool:  # type: ignore[override]
        return not (self._team.broken or self._team.spoiled)

    @property
    def is_mirrored(self) -> bool:
        """The user's model and optimizer hold the latest step, so the ranks can be done without."""
        return not (self._mirror.torn or self._mirror.behind.intersection(KINDS))

    def try_to_fetch(self) -> None:
        with suppress(RanksLost):
            self._pull()

    def outcome(self, step: int) -> str:
        if "values" in self._mirror.torn:
            return "The model's weights are a mixture of two steps, since fetching them broke off."
        if self.mirrored == step and not self.is_mirrored:
            return f"The model has the weights of step {step:,}, but the optimizer's state could not be fetched."
        if self.mirrored == step:
            return super().outcome(step)
        return f"The model has the weights of step {self.mirrored:,}, since the later ones could not be fetched."

    def begin(self, batch: Batch, step: int) -> None:
        self.step = self.mirrored = step
        self._enter(self._chunks(batch))

    def gradients(self, batch: Batch, step: int, timed: bool) -> StepResult:
        self._send_update()
        if leaving := self._team.leaving():
            raise Leaving(" ".join(dict.fromkeys(leaving.values())), leaving)
        self._keep_training()
        scale = self._numerics.scale.value if self._numerics.scale else 1.0
        loss, reports = self._backpropagate(batch, step, scale, timed=timed)
        if not math.isfinite(loss):
            raise NotFinite(f"The loss is {loss} at step {step}.")
        sizes = [report.size for report in reports]
        size = GradientNorm(
            math.hypot(*(each.norm for each in sizes)), next(filter(None, (s.broken for s in sizes)), None)
        )
        self._verdict = self._updater.judge(size, step), step
        if self._verdict[0] is None:
            self._commit()
        return StepResult(loss, self._verdict[0] is not None, tuple(span for each in reports for span in each.spans))

    def update(self) -> None:
        mark_stepped(self._train_state.optimizer)
        if self._numerics.scale:
            self._numerics.scale.succeeded()
        self._commit()

    def _commit(self) -> None:
        """A bookmark must hold the trainer's state after this step, so with one the update waits for the next call."""
        self._due, self.step = self._verdict, self._verdict[1]
        self._settings = self._mirror.changed_settings() if self._verdict[0] is not None else []
        self._mirror.behind |= {*KINDS, "gradients"}
        if not (self.bookmark and self._updated):
            self._send_update()

    def _send_update(self) -> None:
        if self._due:
            (factor, step), self._due = self._due, None
            groups = list(map(settings_of, self._train_state.optimizer.param_groups))
            mark = self.bookmark and self._updated and self.bookmark(self._scale_state() | {"groups": groups})
            calls = {
                rank: (
                    factor,
                    self._settings,
                    step,
                    (mark._replace(state=None, steps=[]) if place else mark) if mark else None,
                )
                for place, rank in enumerate(self._plan.seats)
            }
            # The next batch loads meanwhile. Only the first is waited for, since it shows most mistakes.
            (self._team.tell if self._updated else self._team.ask)("update", calls)
            self._updated = True

    def rehearse(self, batch: Batch, scale: float, stilled: bool = True) -> float:
        self._doubtful = True
        loss = self._backpropagate(batch, 0, scale, stilled=True)[0]
        self._mirror.behind.add("gradients")
        self._pull(["gradients"])
        self._doubtful = True
        return loss

    def loss_of(self, chunk: Batch) -> float:
        self._doubtful = True
        try:
            return self._attempt(chunk, [chunk], None, 0, 1.0, stilled=True)[0]
        finally:
            self._doubtful = True

    @contextmanager
    def loading(self) -> Iterator[None]:
        with lazy_fetch.on_call(self._train_state.modules, lambda: self._pull(["values"])):
            yield
        self._doubtful = (
            self._doubtful
            or LayerSettings(self._train_state).differ_from(self._layer_settings)
            or self._dealer.is_outdated()
        )

    def evaluate(self, batches: Iterable[Batch], step: int, metrics: dict[str, Any]) -> Validated:
        plan = self._plan
        last = plan.seats[(plan.stages - 1) % plan.lanes]
        self._send_update()
        try:
            with self._evaluating():
                self._doubtful, number = True, -1
                for number, batch in enumerate(batches):
                    chunks = self._chunks_to_judge(batch)
                    inputs, programs = self._enter(chunks, anew=not number)
                    marked = self._team.pack(marks(self._objective, batch, chunks, bool(metrics)))
                    order = Order(
                        ("val", number), validating(step), len(chunks), 0, self._draws.guards, programs, None, b""
                    )
                    calls = {
                        rank: order._replace(aim=marked if rank == last else b"") for rank in plan.seats[: plan.lanes]
                    }
                    calls[plan.seats[0]] = calls[plan.seats[0]]._replace(inputs=self._team.pack(inputs))
                    self._team.ask("judge", {rank: (each, step, not number) for rank, each in calls.items()}, True)
        finally:
            self._doubtful = True
        return self._team.ask("verdict", {last: ()})[last] if number >= 0 else Validated(step, {})

    @contextmanager
    def whole(self, evaluating: bool) -> Iterator[None]:
        with super().whole(evaluating), self.editing():
            yield
        self._train_state.drop_gradients()
        self._mirror.behind.add("gradients")

    @contextmanager
    def editing(self) -> Iterator[None]:
        if self._team.broken:  # The error that broke it is on its way up, and must not be replaced.
            yield
            return
        self._send_update()
        self._doubtful = True
        with lazy_fetch.lent(self._mirror, self._train_state.optimizer, lambda kind: self._pull([kind])):
            yield

    def loss_without_training(self, batch: Batch) -> float:
        self._doubtful = True
        return self._backpropagate(batch, 0, 1.0, stilled=True)[0]

    def weights_not_finite(self) -> list[str]:
        self._pull(["values"])
        return super().weights_not_finite()

    def memory(self) -> tuple[int, ...]:
        found = self._team.ask("weigh", dict.fromkeys(self._plan.seats[: self._plan.lanes], ()))
        return tuple(size for _, size in sorted(pair for sizes in found.values() for pair in sizes.items()))

    def weights(self, without: Iterable[str] = ()) -> dict[str, Any]:
        if not without:  # Otherwise those that were frozen until now are asked for, which the mirror has.
            self._pull(["values"])
        return super().weights(without)

    def put_back(self, weights: dict[str, Any]) -> None:
        self._pull()
        super().put_back(weights)
        self._mirror.holders, self._doubtful = {}, True

    def state(self) -> dict[str, Any]:
        self._pull()
        return super().state()

    def load(self, state: dict[str, Any]) -> None:
        super().load(state)
        self._mirror.behind, self._mirror.holders, self._mirror.torn, self._doubtful = set(), {}, set(), True
        self.step = self.mirrored = state["step"]
        self._due, self._modes = None, {module: module.training for module in self._modes}

    def abandon(self) -> None:
        self._team.abandoned = True

    def close(self, keep_gradients: bool = False) -> None:
        if not keep_gradients:
            self._train_state.drop_gradients()
        if not self._team.broken:
            self._pull()

    def _pull(self, kinds: Collection[str] = KINDS) -> None:
        self._send_update()
        try:
            self._mirror.pull(kinds)
        finally:
            self.mirrored = self.mirrored if "values" in self._mirror.behind else self.step

    def _enter(self, chunks: list[Batch], anew: bool = True) -> tuple[list[Any], list[int]]:
        """The first block's values and the number of the program, for each chunk. The ranks then have their parts."""
        inputs, needed = [chunk.arguments for chunk in chunks], list[Program]()
        if isinstance(self._blocks, TracedBlocks):
            for chunk, program in zip(chunks, self._blocks.programs(chunks), strict=True):
                if program is None:
                    self.notes.clear()
                    raise Unusable(
                        f"This batch can't be split among processes, because {self._blocks.why_whole}. "
                        'Use `engine="threads"`, which can run the model\'s own forward.'
                    )
                inputs[len(needed)] = program.entry(chunk.arguments)
                needed.append(program)
        kept = self._programs if not self._doubtful or not anew else []
        programs = list({id(each): each for each in (*kept, *needed)}.values())
        if self._doubtful or len(programs) > len(self._programs):
            self._deal(programs)
        return inputs, [list(map(id, programs)).index(id(each)) for each in needed]

    def _deal(self, programs: list[Program]) -> None:
        hands, plan, mirror = self._dealer.hands(programs), self._plan, self._mirror
        if hands != self._hands or not mirror.holders:
            holders: dict[int, tuple[int, ...]] = {}
            for place, rank in sorted(enumerate(plan.seats), key=lambda pair: pair[1]):
                for number in hands[place % plan.lanes].numbers:
                    holders[number] = (*holders.get(number, ()), rank)
            moved = [number for number, ranks in sorted(holders.items()) if ranks != mirror.holders.get(number)]
            if holders != mirror.holders or [hand.recipe for hand in hands] != [hand.recipe for hand in self._hands]:
                self._pull()
                mirror.holders, mirror.told = holders, []
                for kind in KINDS:
                    mirror.push(kind, moved)
            on_cpu = plan.replicas * sum(device == "cpu" for device in plan.devices[: plan.lanes])
            threads = max(1, torch.get_num_threads() // max(1, on_cpu)) if self._team.is_local else None
            bare, numerics = dataclasses.replace(plan, forecast=None, layers=(), notes=()), self._numerics
            seating = Seating(
                bare, holders, numerics.seed, numerics.precision, self._writers, threads, hands[0].settings
            )
            dealt = {rank: hands[place % plan.lanes][:3] for place, rank in enumerate(plan.seats)}
            self._team.ask("arrange", {n: (seating, *dealt.get(n, (b"",) * 3)) for n in range(len(self._team))})
        self._hands, self._programs, self._doubtful, self._layer_settings = (
            hands,
            programs,
            False,
            LayerSettings(self._train_state),
        )

    def _backpropagate(self, batch: Batch, step: int, scale: float, **how: bool) -> tuple[float, list[Report]]:
        reports: list[Report] = []

        def attempt(chunks: list[Batch], weights: list[float] | None) -> tuple[float, list[float] | None]:
            loss, aim, reports[:] = self._attempt(batch, chunks, weights, step, scale, **how)
            return loss, aim.correction([terms for report in reports for terms in report.terms])

        return self._audited(batch, attempt, lambda: None), reports

    def _attempt(
        self, batch: Batch, chunks: list[Batch], weights: list[float] | None, step: int, scale: float, **how: bool
    ) -> tuple[float, LossTargets, list[Report]]:
        key, when = self._numerics.earlier_steps + step, f"at step {step}" if step else "in a trial before step 1"
        aim, (inputs, programs) = LossTargets.of(self._objective, batch, chunks, weights), self._enter(chunks)
        while True:
            order = Order(key, when, 0, 0, self._draws.guards, programs, None, b"", aim.whole, scale, **how)
            answers = self._team.ask(
                "train", messages.shared_out(order, inputs, aim, self._plan, self._team.pack), True
            )
            reports = [answers[rank] for rank in self._plan.seats]
            if not any(report.drew for report in reports):
                return sum(report.loss for report in reports), aim, reports
            if any(report.loss_guard is RngMode.EXCLUSIVE for report in reports):
                self._draws.guards[-1] = RngMode.EXCLUSIVE
            self._draws.distrust()
