"""The user's callbacks, and the state of those that have a state_dict."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from dlnb.pipeline import generators

Callback = Callable[[Any, dict[str, float]], Any]


class Callbacks:
    def __init__(self, functions: Sequence[Callback], seed: int) -> None:
        self.functions = functions
        # Their own, so that adding a callback doesn't change the shuffling.
        self.draws = generators.Stream(generators.seeded(generators.mix(seed, "callbacks")))
        self._stateful = _by_name(functions)
        self._absent: dict[str, Any] = {}  # Saved for a callback that this call lacks. Later saves keep it.

    def state(self) -> dict[str, Any]:
        states = self._absent | {name: owner.state_dict() for name, owner in self._stateful.items()}
        return {"states": states, "draws": self.draws.state if self.functions else None}

    def load(self, saved: dict[str, Any]) -> None:
        states = saved["states"]
        self._absent = {name: state for name, state in states.items() if name not in self._stateful}
        for name in self._stateful.keys() & states.keys():
            self._stateful[name].load_state_dict(states[name])
        self.draws.state = saved["draws"] or self.draws.state

    def differences(self, saved: dict[str, Any]) -> list[str]:
        theirs, ours = saved["states"].keys(), self._stateful.keys()
        return [
            *(f"The checkpoint has no state for the callback {name}, which starts anew." for name in ours - theirs),
            *(f"The saved run had the callback {name}. Its state is kept, and not updated." for name in theirs - ours),
        ]


def _by_name(functions: Sequence[Callback]) -> dict[str, Any]:
    """The objects with a state among the callbacks, or behind a method such as `ema.update`, by their class."""
    owners = {id(owner): owner for owner in (getattr(function, "__self__", function) for function in functions)}
    found, counts = {}, Counter[str]()
    for owner in owners.values():
        if hasattr(owner, "state_dict") and hasattr(owner, "load_state_dict"):
            name = type(owner).__name__
            counts[name] += 1
            found[name if counts[name] == 1 else f"{name} {counts[name]}"] = owner
    return found
