"""Holds the user's callbacks, and saves the state of those that have a state_dict."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from dlnb.pipeline.data import sources
from dlnb.pipeline.model import attributes
from dlnb.pipeline.optim.train_state import TrainState
from dlnb.pipeline.rng import generators

Callback = Callable[[Any, dict[str, float]], Any]


class Callbacks:
    def __init__(self, functions: Sequence[Callback], seed: int, train_state: TrainState) -> None:
        self.functions, self._train_state = functions, train_state
        # Callbacks get their own RNG, so that adding a callback doesn't change the shuffling.
        self.rng = generators.PrivateState(generators.seeded(generators.derive_seed(seed, "callbacks")))
        # The checkpoint has these objects already. Saved as a callback, a frozen model would be rewritten each time.
        layers = [layer for module in train_state.modules for layer in module.modules()]
        self._saved_elsewhere = set(map(id, [train_state.optimizer, *layers]))
        self._stateful = _by_name(functions, self._saved_elsewhere)
        self._absent: dict[str, Any] = {}  # States of callbacks that only the saved run had. Later saves keep them.

    def state(self) -> dict[str, Any]:
        states = self._absent | {name: owner.state_dict() for name, owner in self._stateful.items()}
        return {"states": states, "draws": self.rng.state if self.functions else None}

    def load(self, saved: dict[str, Any]) -> None:
        states = saved["states"]
        self._absent = {name: state for name, state in states.items() if name not in self._stateful}
        for name in self._stateful.keys() & states.keys():
            self._stateful[name].load_state_dict(states[name])
        self.rng.state = saved["draws"] or self.rng.state

    def differences(self, saved: dict[str, Any]) -> list[str]:
        theirs, ours = saved["states"].keys(), self._stateful.keys()
        return [
            *(f"The checkpoint has no state for the callback {name}, which starts anew." for name in ours - theirs),
            *(f"The saved run had the callback {name}. Its state is kept, and not updated." for name in theirs - ours),
        ]

    def unsaved(self, scheduler: Any, data: Any) -> list[str]:
        """Warns of each object with a state, such as an EMA, that a plain function uses and no checkpoint holds."""
        others = [scheduler, *sources.parts(data).values(), *self._stateful.values()]
        saved = self._saved_elsewhere | set(map(id, others))
        weights = set(self._train_state.weights.values())
        return [
            f"A callback uses {name}, whose state is not in the checkpoint. If the callback changes it, make the "
            "callback an object with state_dict() and load_state_dict(), so that a resume restores it."
            for name, value in dict(pair for each in self.functions for pair in attributes.variables(each)).items()
            if hasattr(type(value), "load_state_dict") and id(value) not in saved
            if not (isinstance(value, nn.Module) and weights.intersection(value.parameters()))  # It wraps the model.
        ]


def _by_name(functions: Sequence[Callback], without: set[int]) -> dict[str, Any]:
    """Finds the callbacks that have a state, also behind a method such as `ema.update`. Keyed by class name."""
    owners = {id(owner): owner for owner in (getattr(function, "__self__", function) for function in functions)}
    found, counts = {}, Counter[str]()
    for owner in owners.values():
        if hasattr(owner, "state_dict") and hasattr(owner, "load_state_dict") and id(owner) not in without:
            name = type(owner).__name__
            counts[name] += 1
            found[name if counts[name] == 1 else f"{name} {counts[name]}"] = owner
    return found
