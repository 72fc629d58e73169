"""Validates on data or with the user's function, and keeps the best weights."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from torch import nn

from dlnb.core.errors import BadValue
from dlnb.core.events import Validated
from dlnb.machine.memory import is_out_of_memory
from dlnb.pipeline.common.digests import quick_digest
from dlnb.pipeline.common.error_notes import located
from dlnb.pipeline.data.batch import Batch
from dlnb.pipeline.data.feed import Feed
from dlnb.pipeline.engines.base import Engine
from dlnb.pipeline.metrics import metrics_argument
from dlnb.pipeline.metrics.best import Best, BestMetric
from dlnb.pipeline.model.sandbox import sandboxed
from dlnb.pipeline.optim.train_state import TrainState, on_cpu
from dlnb.pipeline.rng import generators, per_thread


@dataclass(frozen=True)
class ValidationOptions:
    function: Callable[[Any], Any] | None  # `val`, if it is a function and not data.
    metrics: dict[str, Any]
    goal: BestMetric | None


@dataclass(eq=False, repr=False)
class Validation:
    engine: Engine
    train_state: TrainState
    open_feed: Callable[[], Feed] | None  # None if `val` is a function.
    options: ValidationOptions
    seed: int

    def __post_init__(self) -> None:
        self.best = Best(self.options.goal) if self.options.goal else None
        self._frozen_at_start = self._frozen_digests()

    def measure(self, step: int, fetch: Callable[[Feed, str], Batch | None]) -> Validated:
        if self.options.function:
            # The function gets its own RNG, so that sampling from the model doesn't change the training.
            with located(f"in `val`, after step {step}"), generators.PrivateState(generators.seeded(self.seed)):
                with self.engine.calling_model(evaluating=True):
                    results = self.options.function(self.train_state.model)
                return Validated(step, metrics_argument.as_floats(results, "`val`"))
        assert self.open_feed
        feed = self.open_feed()

        def batches() -> Iterator[Batch]:
            while batch := fetch(feed, f"while loading the validation data after step {step}"):
                yield batch
                feed.advance()

        with closing(feed):
            validated = self.engine.evaluate(batches(), step, self.options.metrics)
        if not feed.done:
            raise BadValue("`val` gave no batch. Pass validation data that can be read more than once.")
        return validated

    def try_out(self, first: Batch) -> None:
        """Raises now what would otherwise wait for the end of an epoch. It leaves no trace in the user's objects."""
        holder = nn.Module()  # The sandbox follows a module's hooks to their globals and closures.
        for function in (self.train_state.loss, *self.options.metrics.values()):
            if isinstance(function, FunctionType):
                holder.register_forward_hook(function)
        with per_thread.apart(), sandboxed(*self.train_state.modules, holder), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                self.engine.evaluate([first], 0, self.options.metrics)
            except Exception as error:
                if not self.options.metrics or is_out_of_memory(error):
                    raise
                # A metric may need more than one batch, as AUC needs both classes, or a model that has been trained.
                with suppress(ArithmeticError):
                    self.measure(0, lambda feed, _: feed.peek())

    def update_best(self, validated: Validated) -> None:
        if self.best and self.best.update(validated.step, validated.metrics):
            earlier = set(self.best.weights)
            with self.engine.within_budget():
                self.best.weights, self.best.confusion = {}, validated.confusion  # So that two copies are never held.
                self.best.weights = self.engine.weights()
            kept = earlier.union(self.changed_while_frozen())
            frozen = self.train_state.frozen_weights()
            self.best.weights |= on_cpu({name: weight for name, weight in frozen.items() if name in kept})

    def changed_while_frozen(self) -> list[str]:
        """Frozen weights that change anyway, as a mean teacher's do. `best` copies no other frozen weights."""
        return [name for name, digest in self._frozen_digests().items() if digest != self._frozen_at_start.get(name)]

    def _frozen_digests(self) -> dict[str, str]:
        frozen = self.train_state.frozen_weights() if self.best else {}
        return {name: quick_digest({0: weight}) for name, weight in frozen.items()}

    def add_unfrozen_weights(self) -> None:
        """Adds newly unfrozen weights to `best`. Until the next update, they still have the best step's values."""
        if self.best and self.best.step:
            self.best.weights |= self.engine.weights(without=self.best.weights)

    def load(self, state: dict[str, Any]) -> None:
        self._frozen_at_start = self._frozen_digests()
        if self.best and (saved := state["best"]):
            self.best = Best(
                self.best.goal, saved["step"], saved["value"], saved["stale"], self.engine.keep(state["best_weights"])
            )
            self.add_unfrozen_weights()
