"""The engine for this process. It adds to `ThreadsEngine` what a plan needs that offloads, as any new plan may.

Such a plan updates a weight only when it is next used. So whatever reads the weights first finishes those updates.
"""

import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from torch import Tensor

from dlnb.core.events import Offloaded, Validated
from dlnb.pipeline.common.trees import map_tensors
from dlnb.pipeline.data.batch import Batch
from dlnb.pipeline.engines.base import Numerics, StepResult
from dlnb.pipeline.engines.threaded import ThreadsEngine
from dlnb.pipeline.memory.budget import return_free_memory
from dlnb.pipeline.offload.streaming import WeightWatch
from dlnb.pipeline.offload.updater import OffloadedUpdater
from dlnb.pipeline.optim.train_state import TrainState
from dlnb.pipeline.optim.update import Updater
from dlnb.pipeline.planning.planner import ChosenPlan

_PARTLY_UPDATED = "Some weights may have been updated and others not. Go on from the last checkpoint, with `resume`."


class OffloadingEngine(ThreadsEngine):
    def __init__(self, train_state: TrainState, choice: ChosenPlan, numerics: Numerics) -> None:
        self._streaming = choice.planner.streaming
        self._tiers, self._updates = self._streaming.tiers, self._streaming.updates
        self._seconds = 0.0  # In steps, since `offloaded` was last called.
        self._tiers.waited = self._tiers.written = 0
        super().__init__(train_state, choice, numerics)

    @property
    def is_consistent(self) -> bool:  # type: ignore[override]
        return self._updates.failure is None

    def gradients(self, batch: Batch, step: int, timed: bool) -> StepResult:
        if not isinstance(self._updater, OffloadedUpdater):
            return super().gradients(batch, step, timed)
        self._updater.forget_gradients()
        with self._timed():
            return super().gradients(batch, step, timed)

    def update(self) -> None:
        with self._timed() if self._plan.offload else nullcontext():
            super().update()

    def offloaded(self) -> Offloaded | None:
        tiers, seconds = self._tiers, self._seconds
        if not (self._plan.offload and seconds):
            return None
        waiting, written = min(1.0, tiers.waited / seconds / self._plan.lanes), 3600 * tiers.written / seconds
        self._seconds = tiers.waited = tiers.written = 0
        return Offloaded(*tiers.use(), waiting, written)

    def evaluate(self, batches: Iterable[Batch], step: int, metrics: dict[str, Any]) -> Validated:
        self._finish()
        waited = self._tiers.waited
        try:
            return super().evaluate(batches, step, metrics)
        finally:
            self._tiers.waited = waited

    def loading(self) -> AbstractContextManager[Any]:
        return self.scheduling()

    def scheduling(self) -> AbstractContextManager[Any]:
        return WeightWatch(self._streaming) if self._updates.are_pending else nullcontext()

    @contextmanager
    def calling_model(self, evaluating: bool) -> Iterator[None]:
        if isinstance(self._updater, OffloadedUpdater):
            with self.within_budget(), self._timed():
                self._updater.show_gradients()
        with self._tiers.taking_back() if self._plan.offload else nullcontext(), super().calling_model(evaluating):
            yield

    def editing(self) -> AbstractContextManager[None]:
        self._finish()
        return super().editing()

    def loss_without_training(self, batch: Batch) -> float:
        self._finish()
        return super().loss_without_training(batch)

    def weights_not_finite(self) -> list[str]:
        self._finish()
        return super().weights_not_finite()

    def weights(self, without: Iterable[str] = ()) -> dict[str, Any]:
        self._finish()
        copies = super().weights(without)
        self._budget.copies *= not self._plan.offload
        return copies

    def keep(self, tensors: dict[str, Any]) -> dict[str, Any]:
        if not self._plan.offload:
            return super().keep(tensors)
        names = {id(value): name for name, value in tensors.items()}
        return map_tensors(lambda each: self._tiers.copy_of(each, ("best", names.get(id(each), id(each)))), tensors)  # type: ignore[no-any-return]

    def load_snapshot(self, weights: dict[str, Any]) -> None:
        self._finish()
        super().load_snapshot(weights)

    def state(self) -> dict[str, Any]:
        self._finish()
        return super().state()

    def close(self, keep_gradients: bool = False) -> None:
        try:
            if self.is_consistent:
                self._finish()
        finally:
            if (failure := self._updates.failure) and _PARTLY_UPDATED not in getattr(failure, "__notes__", ()):
                failure.add_note(_PARTLY_UPDATED)
            if isinstance(self._updater, OffloadedUpdater):
                self._updater.forget_gradients()
            super().close(keep_gradients)

    def _load_train_state(self, state: dict[str, Any]) -> None:
        """Loads the optimizer's state for one weight at a time, since the optimizer puts it all on the devices."""
        if not self._plan.offload:
            super()._load_train_state(state)
            return
        train_state, loaded = self._train_state, {}
        train_state.load_modules(state)
        for part in [{}, *({name: entry} for name, entry in state["optimizer"]["state"].items())]:
            train_state.load_optimizer(state | {"optimizer": state["optimizer"] | {"state": part}})
            for weight in map(train_state.weights.__getitem__, part):
                if weight in self._tiers.states:
                    self._tiers.offload_state(weight)
                loaded[weight] = train_state.optimizer.state[weight]
            return_free_memory()
        train_state.optimizer.state.update(loaded)

    def _new_updater(self, names: dict[Tensor, str]) -> Updater:
        if not self._plan.offload:
            return super()._new_updater(names)
        optimizer, numerics = self._train_state.optimizer, self._numerics
        return OffloadedUpdater(optimizer, names, numerics.clip, numerics.scale, self._streaming)

    def _finish(self) -> None:
        if self._updates.are_pending:
            with self.within_budget(), self._timed():
                self._updates.finish()

    @contextmanager
    def _timed(self) -> Iterator[None]:
        began = time.perf_counter()
        try:
            yield
        finally:
            self._seconds += time.perf_counter() - began
