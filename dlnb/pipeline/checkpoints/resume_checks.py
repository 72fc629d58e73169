"""Checks that a call may resume from the checkpoint in its folder."""

from typing import Any

from dlnb.core.errors import AlreadyExists, BadValue
from dlnb.core.events import Noted
from dlnb.pipeline.checkpoints.save_load import CheckpointFolder
from dlnb.pipeline.optim.train_state import TrainState


def read(
    folder: CheckpointFolder | None, resume: bool, train_state: TrainState, seed: int | None
) -> dict[str, Any] | None:
    """The state to resume from, or None to start afresh."""
    if folder is None:
        if resume:
            raise BadValue("`resume` needs `save`, the folder with the checkpoint.")
        return None
    if not folder.has_checkpoint():
        return None
    if not resume:
        raise already_exists(folder.path)
    saved = folder.read()
    train_state.check(saved)
    if seed not in (None, saved["seed"]):
        raise BadValue(f"The checkpoint's seed is {saved['seed']}, and `seed` is {seed}. Leave `seed` out to resume.")
    return saved


def already_exists(place: object) -> AlreadyExists:
    fix = "Continue from it with `resume=True`, or choose another folder for `save`."
    return AlreadyExists(f"{place} already holds a checkpoint. {fix}")


def settings(groups: list[dict[str, Any]], scheduler: dict[str, Any] | None) -> dict[str, Any]:
    """The plain values of an optimizer's groups and of a scheduler's state, by names that users know."""
    places = [(f" of group {number}" if len(groups) > 1 else "", group) for number, group in enumerate(groups, 1)]
    return {
        name + place: value
        for place, values in [*places, (" of the scheduler", scheduler or {})]
        for name, value in values.items()
        if type(value) in (int, float, bool, tuple) and not name.startswith(("_", "last_", "initial_"))
    }


def compare(saved: dict[str, Any], identity: dict[str, Any]) -> list[Noted]:
    """Refuses another scheduler or another `best`. Warns of other settings that differ from the checkpoint's."""
    theirs, ours = saved["lr_scheduler_class"], identity["lr_scheduler_class"]
    if theirs != ours:
        raise BadValue(
            f"The checkpoint has {theirs or 'no scheduler'}, and this run has {ours or 'none'}. "
            "Resume with the same `lr_scheduler`."
        )
    if saved["best"] and (goal := saved["best"]["goal"]) != identity["goal"]:
        fix = f'Resume with `best="{goal}"`, so that they are not lost.'
        raise BadValue(f"The checkpoint keeps the best weights by {goal}. {fix}")
    notes = []
    current = settings(saved["optimizer"]["param_groups"], saved["lr_scheduler"])
    ignored = [
        f"{name} is {current[name]}, not {value}"
        for name, value in identity["settings"].items()
        if name in current and value not in (saved["settings"].get(name), current[name])
    ]
    if ignored:
        notes.append(f"The run uses the checkpoint's settings, not the ones you gave: {'; '.join(ignored[:4])}.")
    if saved["chunks"] != identity["chunks"]:
        notes.append(
            f"The checkpoint was trained with {saved['chunks']} chunks and this run has {identity['chunks']}, "
            "so dropout masks and BatchNorm differ from an uninterrupted run's."
        )
    return [Noted(text, warning=True) for text in notes]
