"""Defines `Run`, which `fit` returns."""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dlnb.core.events import Validated
from dlnb.core.units import plural
from dlnb.pipeline.training.records import RECORDS, Record

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from torch.optim import Optimizer

    from dlnb.pipeline.plans.plan import Plan
    from dlnb.pipeline.run_state.history import History
    from dlnb.pipeline.training.trainer import Trainer
    from dlnb.pipeline.view import View

_last: "Run | None" = None


def latest() -> "Run | None":
    """The run of this process that began most recently."""
    return _last


class Run:
    """A training run.

    Attributes:
        name: The `name` that it was given, or else its number, as in "run 3".
        status: "running", "finished", "stopped", "interrupted" or "failed".
        plan: The `stages`, `balance`, `chunks`, `schedule` and `recompute` in use.
        optimizer: Pass it to another call to go on training.
    """

    def __init__(self, history: "History", plan: "Plan", optimizer: "Optimizer", view: "View") -> None:
        global _last
        self.name = view.number(len(RECORDS) + 1)
        RECORDS.append(record := Record(self.name, history))
        self._record = record
        self.plan = plan
        self.optimizer = optimizer
        self._trainer: Trainer | None = None
        self._history = history
        self._view = view
        self._error: BaseException | None = None
        self._thread: threading.Thread | None = None
        self._stop_asked = False
        self._best: Validated | None = None  # The earlier step whose weights the model was given at the end.
        self._load_best: Callable[[Any], None] | None = None  # Set if the run was cut short after its best step.
        self._ended = threading.Event()
        _last = self

    @property
    def status(self) -> str:
        return self._record.status

    @status.setter
    def status(self, status: str) -> None:
        self._record.status = status

    @property
    def losses(self) -> list[float]:
        """The loss of each step, including the steps before a resume."""
        return list(self._history.losses)

    @property
    def history(self) -> list[dict[str, float]]:
        """A flat dict for each step: step, epoch, loss, lr, and val_loss and val_accuracy where measured."""
        return self._history.records()

    def wait(self) -> "Run":
        """Wait for the end, and raise the run's error if it failed. An interrupt ends only the wait."""
        try:
            self._join()
        except KeyboardInterrupt:
            raise KeyboardInterrupt("The run goes on. Its stop() ends it.") from None
        if self.status == "failed" and self._error:
            raise self._error
        return self

    def stop(self) -> "Run":
        """End the run after its current step, saved if `save` was given, and wait for that."""
        if trainer := self._trainer:
            trainer.stop_asked = True
        self._stop_asked = True
        self._join()
        return self

    def plot(self) -> "Figure":
        """The curves and the timeline as a matplotlib Figure."""
        return self._view.figure()

    def __repr__(self) -> str:
        history = self._history
        last = {"loss": history.losses[-1]} if history.losses else {}
        last |= next(reversed(list(history.validations.values())), {})
        shown = self._best.metrics if self._best else last
        numbers = f", best step {self._best.step:,}" if self._best else ""
        numbers += "".join(f", {name} {value:.4g}" for name, value in shown.items())
        return f"<Run {self.status}: {plural(history.step, 'step')}{numbers}>"

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        return {**self._view.bundle(), "text/plain": repr(self)}

    def _join(self) -> None:
        # Only a background run has a thread to wait for. The run's own threads must not wait, or they would deadlock.
        if self._thread and not threading.current_thread().name.startswith("dlnb-"):
            while not self._ended.wait(0.1):  # Short waits let an interrupt through everywhere.
                self._while_waiting()
            self._thread.join()

    def _while_waiting(self) -> None:
        """A hook for subclasses. An error from it ends the wait, and the run goes on."""
