"""The interface between the trainer and an engine, and the code that the threaded and distributed engines share."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from dlnb.core.errors import Mismatch
from dlnb.core.events import Offloaded, Span, Validated
from dlnb.pipeline.common.cross_device import across_devices
from dlnb.pipeline.common.devices import autocast
from dlnb.pipeline.data.batch import Batch
from dlnb.pipeline.model.sandbox import sandboxed
from dlnb.pipeline.model.train_eval_mode import modes_of, set_modes
from dlnb.pipeline.optim.train_state import TrainState, on_cpu
from dlnb.pipeline.optim.update import LossScale, not_finite
from dlnb.pipeline.planning.planner import ChosenPlan
from dlnb.pipeline.plans.plan import Plan

_MISCOUNTED = (
    "On some batches the model's loss divides by something other than its rows or labels. Those steps run again, "
    "with the right weights or in one chunk. Give `loss_count` to avoid that."
)


@dataclass(frozen=True)
class Numerics:
    seed: int
    earlier_steps: int  # Steps of earlier calls with this optimizer, whose random numbers this run must not repeat.
    precision: torch.dtype | None
    clip: float | None
    scale: LossScale | None


class StepResult(NamedTuple):
    loss: float
    usable: bool  # False if fp16 overflowed, and there is nothing to update with.
    spans: tuple[Span, ...]
    norm: float  # Of the gradient, before clipping.


# attempt(chunks, corrected weights or None) runs a step. It returns the loss and `verify_count.correction`.
Attempt = Callable[[list[Batch], list[float] | None], tuple[float, list[float] | None]]


class Engine(ABC):
    """Owns the weights and the optimizer's state from its creation until `close`."""

    is_consistent = True  # The engine's state is that of a completed step, and can be read.
    _is_spread = True  # The weights may be on other devices than the user's code expects.

    def __init__(self, train_state: TrainState, choice: ChosenPlan, numerics: Numerics) -> None:
        self._train_state, self._numerics = train_state, numerics
        self._modes = modes_of(train_state.model)
        self._miscounted = False
        self.notes: list[str] = []  # Warnings for the user. The trainer removes each as it shows it.
        self.new_plan: tuple[Plan, str] | None = None  # One that the engine has changed to, and why.
        self._adopt(choice)

    def _adopt(self, choice: ChosenPlan) -> None:
        self._blocks, self._plan, self._objective = choice.blocks, choice.plan, choice.objective
        self._choice, self._min_rows = choice, choice.behaviour.min_rows
        self._chunk_check, self._one_chunk = choice.chunk_check if choice.watches_chunks else None, False

    @abstractmethod
    def gradients(self, batch: Batch, step: int, timed: bool) -> StepResult:
        """Compute, check and clip the batch's gradients. If this raises, the model is as it was."""

    @abstractmethod
    def update(self) -> None:
        """Apply those gradients."""

    @abstractmethod
    def dry_run(self, batch: Batch, scale: float) -> float:
        """A step without an update: returns the loss, and leaves `scale` times its gradients on the weights.

        Every random number is the same constant.
        """

    @abstractmethod
    def evaluate(self, batches: Iterable[Batch], step: int, metrics: dict[str, Any]) -> Validated: ...

    @abstractmethod
    def memory(self) -> tuple[int, ...]:
        """The most bytes that each stage has held. Call it after a step's update."""

    def has_new_peak(self) -> bool:
        """Whether `memory` may have changed since the first step."""
        return False

    def offloaded(self) -> Offloaded | None:
        """What is offloaded, and what that has cost since the last call. Call it between steps."""
        return None

    def keep(self, tensors: dict[str, Any]) -> dict[str, Any]:
        """Copies of the best weights, on the CPU."""
        return on_cpu(tensors)

    @abstractmethod
    def abandon(self) -> None:
        """Make the running `gradients` or `evaluate` raise KeyboardInterrupt. Safe in a signal handler."""

    @abstractmethod
    def close(self, keep_gradients: bool = False) -> None:
        """Leave the result in the user's model and optimizer."""

    def outcome(self, step: int) -> str:
        """A sentence that says what the user's model holds, once the engine is closed after `step`."""
        return f"The model is as it was after step {step:,}."

    def loading(self) -> AbstractContextManager[None]:
        """The context for the user's code that makes a batch."""
        return nullcontext()

    def scheduling(self) -> AbstractContextManager[None]:
        """The context for the user's scheduler."""
        return nullcontext()

    @contextmanager
    def calling_model(self, evaluating: bool) -> Iterator[None]:
        """Inside, the user's code can call the model."""
        model = self._train_state.model
        try:
            with across_devices(model) if self._is_spread else nullcontext(), ExitStack() as stack:
                if evaluating:
                    stack.enter_context(self._evaluating())
                    stack.enter_context(autocast(next(model.parameters()).device, self._numerics.precision))
                yield
        finally:
            if model.training:  # A callback may freeze a layer's mode on purpose.
                self._modes = {module: module.training for module in self._modes}
            self._restore_modes()

    def within_budget(self) -> AbstractContextManager[None]:
        """The context for other work of the run that takes memory, such as a save."""
        return nullcontext()

    def editing(self) -> AbstractContextManager[None]:
        """The context for the user's code that may read or change the weights or the optimizer's state."""
        return nullcontext()

    def set_optimizer_mode(self, training: bool) -> None:
        """A schedule-free optimizer keeps one set of weights for training, and another for validating and saving."""
        optimizer: Any = self._train_state.optimizer
        if callable(getattr(optimizer, "train", None)) and callable(getattr(optimizer, "eval", None)):
            with self.editing():
                optimizer.train() if training else optimizer.eval()

    def loss_without_training(self, batch: Batch) -> float:
        with sandboxed(*self._train_state.modules):
            return self.dry_run(batch, 1.0)

    def weights_not_finite(self) -> list[str]:
        """The names of the trained weights that hold NaN or inf."""
        return not_finite({name: w.detach() for name, w in self._train_state.weights.items() if w.requires_grad})

    def weights(self, without: Iterable[str] = ()) -> dict[str, Any]:
        """A copy of the model's state, except frozen weights and the names in `without`."""
        return self._train_state.snapshot(without, self.keep)

    def load_snapshot(self, weights: dict[str, Any]) -> None:
        self._train_state.load_snapshot(weights)

    def state(self) -> dict[str, Any]:
        """Weights and optimizer state by name, the same under any plan."""
        return self._train_state.state() | self._scale_state()

    def load(self, state: dict[str, Any]) -> None:
        self._load_train_state(state)
        if self._numerics.scale and state["loss_scale"]:
            vars(self._numerics.scale).update(state["loss_scale"])

    def _load_train_state(self, state: dict[str, Any]) -> None:
        self._train_state.load(state)

    def _scale_state(self) -> dict[str, Any]:
        return {"loss_scale": self._numerics.scale and dataclasses.asdict(self._numerics.scale)}

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        modules = self._train_state.modules
        modes = {part: training for module in modules for part, training in modes_of(module).items()}
        try:
            with self.editing():
                for module in modules:
                    module.eval()
            with torch.no_grad():
                yield
        finally:
            with self.editing():
                set_modes(modes)

    def _keep_training(self) -> None:
        """Another cell may call model.eval() during a background run."""
        if not self._train_state.model.training:
            self.notes.append("Something put the model in eval mode, and the run undid that. Stop it to use the model.")
            self._restore_modes()

    def _restore_modes(self) -> None:
        if any(module.training != training for module, training in self._modes.items()):
            with self.editing():
                set_modes(self._modes)

    def _recheck_chunks(self, batch: Batch, step: int) -> None:
        """A callback or the data can make chunks inexact in mid-run, as by switching on mixup."""
        if not (self._chunk_check and batch.cuttable and batch.rows >= 2 * self._min_rows):
            return
        reason = self._chunk_check.at_step(batch, step)
        if reason and self._choice.chunks_given:
            self.notes.append(f"From step {step:,} on, the result differs from the plain loop's: {reason}.")
            self._chunk_check = None
            return
        if reason and not self._choice.one_chunk_fits:
            raise Mismatch(
                f"At step {step:,}, {reason}, and the whole batch doesn't fit in memory. Step {step:,} was not taken. "
                f"To go on in chunks, with another result than the plain loop's, give `chunks={self._plan.chunks}`."
            )
        if reason and not self._one_chunk:
            self.notes.append(f"From step {step:,} on, batches are not cut into chunks, because {reason}.")
        self._one_chunk = bool(reason)

    def _chunks(self, batch: Batch, count: int | None = None, has_graph: bool = True) -> list[Batch]:
        chunks = batch.chunks(1 if self._one_chunk else count or self._plan.chunks, self._min_rows)
        if len(chunks) > 1 and self._objective.own_count:
            self._objective.own_count.recheck(self._train_state.model, batch, has_graph)
        return chunks

    def _validation_chunks(self, batch: Batch, count: int | None = None) -> list[Batch]:
        # The count also weights the batches against each other.
        if (own := self._objective.own_count) and not own.is_known and batch.cuttable:
            with suppress(Exception):  # Batches are then weighted by their rows.
                own.infer(self._train_state.model, batch)
        # Validation has no graph to verify the weights with.
        return [batch] if self._miscounted else self._chunks(batch, count, has_graph=False)

    def _with_verified_weights(self, batch: Batch, attempt: Attempt, rewind: Callable[[], None]) -> float:
        chunks = self._chunks(batch)
        value, weights = attempt(chunks, None)
        if weights is None:
            return value
        if not (self._objective.own_count and self._objective.own_count.narrow(chunks, weights)):
            if not self._miscounted and _MISCOUNTED not in self.notes:  # A dry run may have left it there.
                self.notes.append(_MISCOUNTED)
            self._miscounted = True
        rewind()
        return attempt(chunks if weights else [batch], weights)[0]
