"""Validates on data or with the user's function, and keeps the best weights."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from dlnb.core.errors import BadValue
from dlnb.core.events import Validated
from dlnb.pipeline.common.digests import quick_digest
from dlnb.pipeline.common.error_notes import located
from dlnb.pipeline.data.batch import Batch
from dlnb.pipeline.data.feed import Feed
from dlnb.pipeline.engines.base import Engine
from dlnb.pipeline.metrics import metrics_argument
from dlnb.pipeline.metrics.best import Best, BestMetric
from dlnb.pipeline.optim.train_state import TrainState, on_cpu
from dlnb.pipeline.rng import generators


@dataclass(frozen=True)
class ValidationOptions:
    function: Callable[[Any], Any] | None  # `val`, if it is a function and not data.
    metrics: dict[str, Any]
    goal: BestMetric | None


class Validation:
    def __init__(
        self,
        engine: Engine,
        train_state: TrainState,
        feeds: Callable[[], Feed] | None,
        val_options: ValidationOptions,
        seed: int,
    ) -> None:
        self._engine, self._train_state, self._feeds = engine, train_state, feeds
        self._val_options, self._seed = val_options, seed
        self.best = Best(val_options.goal) if val_options.goal else None
        self._frozen_at_start = self._frozen_digests()

    def measure(self, step: int, fetch: Callable[[Feed, str], Batch | None]) -> Validated:
        if self._val_options.function:
            # The function gets its own RNG, so that sampling from the model doesn't change the training.
            with located(f"in `val`, after step {step}"), generators.PrivateState(generators.seeded(self._seed)):
                with self._engine.calling_model(evaluating=True):
                    results = self._val_options.function(self._train_state.model)
                return Validated(step, metrics_argument.as_floats(results, "`val`"))
        assert self._feeds
        feed = self._feeds()

        def batches() -> Iterator[Batch]:
            while batch := fetch(feed, f"while loading the validation data after step {step}"):
                yield batch
                feed.advance()

        try:
            results = self._engine.evaluate(batches(), step, self._val_options.metrics)
            if not feed.done:
                raise BadValue("`val` gave no batch. Pass validation data that can be read more than once.")
        finally:
            feed.close()
        return results

    def update_best(self, validated: Validated) -> None:
        if self.best and self.best.update(validated.step, validated.metrics):
            earlier = set(self.best.weights)
            self.best.weights, self.best.confusion = {}, validated.confusion  # So that two copies are never held.
            self.best.weights = self._engine.weights()
            kept = earlier.union(self.changed_while_frozen())
            frozen = self._train_state.frozen_weights()
            self.best.weights |= on_cpu({name: weight for name, weight in frozen.items() if name in kept})

    def changed_while_frozen(self) -> list[str]:
        """Frozen weights that change anyway, as a mean teacher's do. `best` copies no other frozen weights."""
        return [name for name, digest in self._frozen_digests().items() if digest != self._frozen_at_start.get(name)]

    def _frozen_digests(self) -> dict[str, str]:
        return (
            {name: quick_digest({0: w}) for name, w in self._train_state.frozen_weights().items()} if self.best else {}
        )

    def add_unfrozen_weights(self) -> None:
        """Adds newly unfrozen weights to `best`. Until the next update, they still have the best step's values."""
        if self.best and self.best.step:
            self.best.weights |= self._engine.weights(without=self.best.weights)

    def load(self, state: dict[str, Any]) -> None:
        self._frozen_at_start = self._frozen_digests()
        if self.best and (saved := state["best"]):
            self.best = Best(self.best.goal, saved["step"], saved["value"], saved["stale"], state["best_weights"])
            self.add_unfrozen_weights()
