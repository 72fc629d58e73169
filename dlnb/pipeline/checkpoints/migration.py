"""Brings the state of a checkpoint in an earlier format up to the present one."""

from typing import Any

from dlnb.pipeline.run_state.history import History


def from_version_1(state: dict[str, Any]) -> dict[str, Any]:
    """Version 1 has its whole history in the state, and nothing of layers' attributes, callbacks or data."""
    old = state["history"]
    history = History(old["losses"].tolist(), old["lrs"].tolist(), old["epochs"].tolist(), old["validations"])
    return state | {
        "history": history.piece(0, history.step),
        "position": position_of(state["position"]),
        "layers": {"attributes": {}, "left_out": {}, "frozen": state["frozen"], "changed_weights": []},
        "callbacks": {"states": {}, "draws": None},
        "earlier_epochs": 0,
    }


def position_of(position: dict[str, Any]) -> dict[str, Any]:
    """Upgrades a position in the data, from a checkpoint or a rescue file of any version."""
    for part in (position, position.get("earlier")):
        if part:
            part["start"].setdefault("data", {})
    return {"data": {}, "ahead": False, "changed": {}} | position
