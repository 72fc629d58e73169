"""Refuses, as early as it can, a run whose state a checkpoint could not hold or could not give back."""

import dataclasses
from typing import Any

from dlnb.core.errors import BadType, Error, one_line
from dlnb.pipeline.common.digests import quick_digest
from dlnb.pipeline.common.serialization import Encoder, decode
from dlnb.pipeline.common.trees import tensors
from dlnb.pipeline.optim import lr_scheduling, optimizer_cost
from dlnb.pipeline.optim.train_state import TrainState, load_weights
from dlnb.pipeline.run_state.callbacks import Callbacks


def check(train_state: TrainState, scheduler: Any, callbacks: Callbacks) -> None:
    """Runs before the first step."""
    if scheduler is not None and not (hasattr(scheduler, "state_dict") and hasattr(scheduler, "load_state_dict")):
        raise BadType("`save` can't store `lr_scheduler`. Give it state_dict() and load_state_dict().")
    state = train_state.state() | lr_scheduling.state_of(scheduler) | {"callbacks": callbacks.state()["states"]}
    check_state(train_state, state)
    # An optimizer creates its state in its first step, so try that on a copy. The trainer checks again later.
    if not train_state.optimizer.state and not optimizer_cost.is_builtin(train_state.optimizer):
        Encoder().encode(optimizer_cost.state_after_step(train_state))


def check_state(train_state: TrainState, state: dict[str, Any]) -> None:
    """Encodes, decodes and loads `state`. Its tensors are the model's own, so nothing is changed or copied."""
    encoder = Encoder()
    saved = decode(encoder.encode({name: part for name, part in state.items() if name != "history"}), encoder.met)
    for what, module in zip(("model", "loss"), train_state.modules, strict=False):
        try:
            if saved[what]:
                load_weights(module, saved[what])
        except Exception as error:
            raise _unreadable(f"the {what}", error) from error
    if saved["optimizer"]["state"] and not optimizer_cost.is_builtin(train_state.optimizer):
        _check_optimizer(train_state, saved)


def _check_optimizer(train_state: TrainState, saved: dict[str, Any]) -> None:
    """Loads state into a copy of the optimizer. To save memory, it tries only the smallest weight of each kind."""
    entries, sample = saved["optimizer"]["state"], dict[Any, str]()
    for name in sorted(entries, key=lambda name: train_state.weights[name].numel()):
        sample.setdefault(tuple(tensor.dtype for tensor in tensors(entries[name])), name)
    kept = {name: entries[name] for name in sample.values()}
    weights: dict[str, Any] = train_state.weights
    try:
        copied = dataclasses.replace(train_state, optimizer=optimizer_cost.copy_optimizer(train_state, weights))
    except Exception:  # The optimizer can't be copied, and trying the real one could harm it.
        return
    try:
        copied.load_optimizer(saved | {"optimizer": saved["optimizer"] | {"state": kept}})
        loaded = copied.state()["optimizer"]["state"]
        for name, entry in kept.items():
            if _digests(entry) != _digests(loaded.get(name)):
                raise ValueError(f"the state of {name} comes back changed")
    except Exception as error:
        raise _unreadable(type(train_state.optimizer).__name__, error) from error


def _digests(entry: Any) -> set[str]:
    return {quick_digest({0: tensor.to_dense()}) for tensor in tensors(entry)}


def _unreadable(what: str, error: Exception) -> Error:
    cause = one_line(error) + "".join(str(error).splitlines()[1:2]).replace("\t", " ")[:200]
    return BadType(
        f"A checkpoint could not be loaded again, since {what} refuses its own state_dict() ({cause}). "
        "Fix its load_state_dict(), or train without `save`."
    )
