"""Rebuilds a detached run's history, plan and ending from its journal."""

from typing import Any

from dlnb.core import errors
from dlnb.core.errors import Failed, Lost
from dlnb.core.events import Ended, Restored, Saved, Started, Stepped, Validated
from dlnb.pipeline.detached import journal
from dlnb.pipeline.plans.plan import Plan
from dlnb.pipeline.run_state.history import History

_RANKS_LOST = ("RanksLost", "Leaving", "Gone")  # Earlier versions of dlnb wrote "Gone" for RanksLost.


class Replay:
    def __init__(self, place: str) -> None:
        self.reader = journal.Reader(f"The journal of the run that saves to {place}")
        self.history = History()
        self.plan: Plan | None = None
        self.ending: Ended | None = None
        self.saved_step = self.saves = 0
        self.unshown: list[Any] = [Started("gpipe", "queued", (), None, None)]
        self._raised = ""

    def read(self, content: bytes) -> None:
        for entry in self.reader.feed(content):
            match entry:
                case Plan():
                    self.plan = entry
                case journal.Raised(kind):
                    self._raised = kind
                case Ended():
                    self.ending = entry
                case Stepped(_, epoch, loss, lr, details=details):
                    self.history.add(epoch, loss, lr, details)
                case Validated(step, metrics):
                    self.history.validations[step] = metrics
                case Restored(losses, lrs, epochs, validations, columns):
                    rows = {name: list(row) for name, row in columns.items()}
                    self.history.replace_with(History(list(losses), list(lrs), list(epochs), dict(validations), rows))
                case Saved(step):
                    self.saved_step, self.saves = step, self.saves + 1
            if not isinstance(entry, Plan | journal.Raised | Ended):
                self.unshown.append(entry)

    def take_unshown(self) -> list[Any]:
        events, self.unshown = self.unshown, []
        return events

    def error(self, title: str) -> BaseException | None:
        """The run's error, if it failed. One of dlnb's errors keeps its class, and any other becomes Failed."""
        if not self.ending or self.ending.status != "failed":
            return None
        kind: Any = Lost if self._raised in _RANKS_LOST else getattr(errors, self._raised, None)
        return kind(self.ending.error) if kind else Failed(f"{title} failed.\n{self.ending.error}")
