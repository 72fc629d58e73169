"""Whether a call may go on from the checkpoint in its folder, and what it takes from it."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from dlnb.core.errors import AlreadyExists, BadValue
from dlnb.core.events import Noted
from dlnb.pipeline.checkpoints.save_load import CheckpointFolder
from dlnb.pipeline.model.train_eval_mode import modes_of, set_modes
from dlnb.pipeline.optim import lr_scheduling
from dlnb.pipeline.optim.train_state import TrainState
from dlnb.pipeline.run_state.callbacks import Callbacks
from dlnb.pipeline.run_state.layer_state import LayerState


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
        raise AlreadyExists(
            f"{folder.path} already holds a checkpoint. Go on from it with `resume=True`, "
            "or choose another folder for `save`."
        )
    saved = folder.read()
    train_state.check(saved)
    if seed not in (None, saved["seed"]):
        raise BadValue(f"The checkpoint's seed is {saved['seed']}, and `seed` is {seed}. Leave `seed` out to resume.")
    return saved


def set_up_as_saved(
    train_state: TrainState, layers: LayerState, saved: dict[str, Any], on_refusal: ExitStack
) -> list[str]:
    """Before planning, which depends on the layers' attributes and on which weights are trained. Returns warnings."""
    groups = [(group, group["params"]) for group in train_state.optimizer.param_groups]

    def ungroup() -> None:
        train_state.optimizer.param_groups[:] = [group for group, _ in groups]
        for group, weights in groups:
            group["params"] = weights

    on_refusal.callback(ungroup)
    on_refusal.callback(layers.load, layers.before_loading(saved["layers"]))
    train_state.regroup(saved)
    return layers.load(saved["layers"])


def take_result(saved: dict[str, Any], train_state: TrainState, scheduler: Any, callbacks: Sequence[Any]) -> None:
    """Leaves the user's objects as the run that saved this state would have, had it run in this process."""
    train_state.load(saved)
    modes = modes_of(train_state.model)
    LayerState(train_state).load(saved["layers"])
    set_modes(modes)
    Callbacks(callbacks, saved["seed"], train_state).load(saved["callbacks"])
    if not lr_scheduling.is_scheduler_maker(scheduler):
        lr_scheduling.load_state(scheduler, saved)
    if saved["result"] == "best":
        train_state.put_back(saved["best_weights"])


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
    """Refuse another scheduler, and say what else this call changes or can't change."""
    theirs, ours = saved["lr_scheduler_class"], identity["lr_scheduler_class"]
    if theirs != ours:
        raise BadValue(
            f"The checkpoint has {theirs or 'no scheduler'}, and this run has {ours or 'none'}. "
            "Resume with the same `lr_scheduler`."
        )
    if saved["best"] and saved["best"]["goal"] != identity["goal"]:
        goal = saved["best"]["goal"]
        raise BadValue(
            f'The checkpoint keeps the best weights by {goal}. Resume with `best="{goal}"`, or they are lost.'
        )
    notes = []
    current = settings(saved["optimizer"]["param_groups"], saved["lr_scheduler"])
    ignored = [
        f"{name} is {current[name]}, not {value}"
        for name, value in identity["settings"].items()
        if name in current and value not in (saved["settings"].get(name), current[name])
    ]
    if ignored:
        notes.append(f"The checkpoint's settings hold, and not those given now: {'; '.join(ignored[:4])}.")
    if saved["chunks"] != identity["chunks"]:
        notes.append(
            f"The checkpoint was trained with {saved['chunks']} chunks and this run has {identity['chunks']}, "
            "so dropout masks and BatchNorm differ from an unbroken run's."
        )
    return [Noted(text, warning=True) for text in notes]
