"""Runs the loops of `fit`, `evaluate` and `predict`, with their epochs, validation and Keras callbacks."""

import time
from typing import Any

import keras
import numpy as np
from keras import ops

from dlnb.core import broadcast, events
from dlnb.core.errors import BadValue
from dlnb.tpu.keras_step.batches import BatchSource
from dlnb.tpu.keras_step.keras_internals import TRAINING
from dlnb.tpu.keras_step.step import map_leaves
from dlnb.tpu.training.runner import Runner

_EVERY = 0.05  # Seconds between two readings of the loss. Each reading waits for the device.


class Loops:
    def __init__(self, model: Any, runner: Runner, callbacks: Any, **params: Any) -> None:
        self._model, self._runner = model, runner
        self._callbacks = keras.callbacks.CallbackList(callbacks, "epochs" in params, model=model, verbose=0, **params)

    def fit(self, feed: BatchSource, held: BatchSource | None, epochs: range, every: Any, emit: events.Emit) -> Any:
        """Validates on `held`. `every` is Keras's `validation_freq`: a number of epochs, or a list of them."""
        model, callbacks, curve = self._model, self._callbacks, _Curve(self._model, emit)
        model.stop_training, logs = False, {}
        callbacks.on_train_begin()
        for epoch in range(model._initial_epoch or epochs.start, epochs.stop):
            model.reset_metrics()
            callbacks.on_epoch_begin(epoch)
            left = feed.count and feed.count * (epochs.stop - epoch)
            for steps, rows, logs in self._calls("train", feed, left):
                curve.add(epoch, steps, rows, logs)
                if model.stop_training:
                    break
            curve.end_epoch(epoch, logs)
            logs = TRAINING.plain_logs(model._get_metrics_result_or_logs(logs))
            if held and ((epoch + 1) % every == 0 if isinstance(every, int) else epoch + 1 in every):
                found = {f"val_{name}": value for name, value in self.evaluate(held).items()}
                emit(events.Validated(curve.step, {name: x for name, x in found.items() if isinstance(x, float)}))
                logs |= found
            callbacks.on_epoch_end(epoch, logs)
            if model.stop_training:
                break
        if epochs.stop > 0:
            model.optimizer.finalize_variable_values(model.trainable_weights)
        callbacks.on_train_end(logs)
        return model.history

    def evaluate(self, feed: BatchSource) -> dict[str, Any]:
        model, logs = self._model, {}
        model.stop_evaluating = False
        feed.rewind()
        self._callbacks.on_test_begin()
        model.reset_metrics()
        for _, _, logs in self._calls("test", feed, feed.count):  # noqa: B007
            if model.stop_evaluating:
                break
        result: dict[str, Any] = TRAINING.plain_logs(model._get_metrics_result_or_logs(logs))
        self._callbacks.on_test_end(result)
        return result

    def predict(self, feed: BatchSource) -> Any:
        self._model.stop_predicting, parts = False, []
        self._callbacks.on_predict_begin()
        for _, _, logs in self._calls("predict", feed, None):
            parts.append(logs["outputs"])
            if self._model.stop_predicting:
                break
        self._callbacks.on_predict_end()
        return map_leaves(lambda *each: np.concatenate(each) if each[0].ndim else np.stack(each), *parts)

    def _calls(self, kind: str, feed: BatchSource, left: int | None) -> Any:
        names, callbacks = [f"on_{kind}_batch_begin", f"on_{kind}_batch_end"], self._callbacks.callbacks
        hooks = names + ["on_batch_begin", "on_batch_end"] * (kind == "train")
        is_hooked = not all(TRAINING.is_default(getattr(each, name)) for each in callbacks for name in hooks)
        instead = _publish if kind == "train" else lambda *_: None
        begin, end = (getattr(self._callbacks, name) if is_hooked else instead for name in names)
        done = 0
        for steps, rows, logs in self._runner.calls(kind, feed, is_hooked or kind == "predict", left, begin):
            done += steps
            if kind == "predict":
                logs = {"outputs": logs}
            end(done - 1, logs)
            yield steps, rows, logs
        if not done:
            raise BadValue("The data gave no batch. A generator is used up after one epoch: use a tf.data.Dataset.")


def _publish(number: int, logs: Any = None) -> None:
    broadcast.publish(broadcast.KerasBatch(number, logs))


class _Curve:
    """Sends the view the mean loss since the last reading, worked out from Keras's running mean over the epoch."""

    def __init__(self, model: Any, emit: events.Emit) -> None:
        self._model, self._emit, self._start = model, emit, time.perf_counter()
        self.step = self._rows = self._rows_reported = 0
        self._sum = self._due = 0.0

    def add(self, epoch: int, steps: int, rows: int, logs: Any) -> None:
        self.step, self._rows = self.step + steps, self._rows + rows
        if time.perf_counter() >= self._due or self.step < 50:
            self._report(epoch, logs)

    def end_epoch(self, epoch: int, logs: Any) -> None:
        if self._rows > self._rows_reported:
            self._report(epoch, logs)
        self._rows = self._rows_reported = 0
        self._sum = 0.0

    def _report(self, epoch: int, logs: Any) -> None:
        loss = logs.get("loss", next(iter(logs.values()), np.nan))
        total, rows = float(np.mean(ops.convert_to_numpy(loss))) * self._rows, self._rows - self._rows_reported
        rate, now = float(ops.convert_to_numpy(self._model.optimizer.learning_rate)), time.perf_counter()
        self._emit(events.Stepped(self.step, epoch + 1, (total - self._sum) / rows, rate, rows, now - self._start))
        self._sum, self._rows_reported, self._due = total, self._rows, now + _EVERY
