"""Finds out why a step was not finite: whether one batch is bad, or the weights themselves have diverged."""

import math
from contextlib import suppress

from dlnb.pipeline.checkpoints.save_load import CheckpointFolder
from dlnb.pipeline.data.feed import Feed
from dlnb.pipeline.engines.base import Engine
from dlnb.pipeline.run_state.history import History

_BLOWN_UP = 1e4  # A loss of this many times the run's first loss counts as diverged.


def symptom(engine: Engine, feed: Feed, history: History, not_finite: list[str]) -> str:
    """Describes the sign that the weights have diverged, or returns "". `not_finite` names weights with NaN or inf."""
    if not_finite:
        return f"{not_finite[0]} holds NaN or inf"
    if history.step and (batch := feed.trained_batch()):
        with suppress(Exception):  # The step's own error is the one to report.
            loss = engine.loss_without_training(batch)
            if _is_blown_up(loss, history):
                return f"a batch that they have already trained on now gives a loss of {loss:.3g}"
    return ""


def advice_on_weights(
    symptom: str, folder: CheckpointFolder | None, history: History, saved_step: int, best_step: int
) -> str:
    """Never advises `resume`, which would restore the checkpoint's learning rate and diverge again."""
    cause, gently = f"The weights have diverged: {symptom}.", "a lower `lr` or `clip`"
    loaded = best_step or saved_step  # dlnb.load gives this step's weights. The next step's loss was computed on them.
    if folder and 0 < loaded < history.step and not _is_blown_up(history.losses[loaded], history):
        return (
            f"{cause} The checkpoint of step {saved_step:,} was kept. Call dlnb.load({folder.place!r}, model), and "
            f"train again with a new optimizer, {gently}, and another `save`."
        )
    again = f"{cause} Build the model and the optimizer again, and train with {gently}"
    return f"{again}, and with another `save`, since the checkpoint has diverged too." if saved_step else f"{again}."


def advice_on_batch(feed: Feed, step: int, saves: bool) -> str:
    """`step` is the last one that was finite."""
    advice = (
        f"Check batch {feed.done + 1:,} of epoch {feed.epoch + 1} for NaN, inf, or rows without a label. "
        "The weights and buffers are as they were before that step."
    )
    if not step:
        return f"{advice} If an earlier run of this model has diverged, build the model again."
    return f"{advice} Once the data is fixed, `resume` goes on after step {step:,}." if saves else advice


def _is_blown_up(loss: float, history: History) -> bool:
    return not math.isfinite(loss) or abs(loss) > _BLOWN_UP * max(1, abs(history.losses[0]))
