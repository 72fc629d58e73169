"""Defines the model that `convert` returns, with Keras's `fit`, `evaluate` and `predict`."""

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import keras
from keras import ops

from dlnb.core import events, files
from dlnb.core.checks import whole_or_none
from dlnb.core.errors import BadValue, Busy, WriteFailed
from dlnb.core.units import plural
from dlnb.tpu import view
from dlnb.tpu.backends.select import current_backend
from dlnb.tpu.compiler import local_tpu
from dlnb.tpu.keras_step import batches, state_copy
from dlnb.tpu.keras_step.batches import BatchSource
from dlnb.tpu.keras_step.keras_internals import TRAINING
from dlnb.tpu.keras_step.step import Step
from dlnb.tpu.training.loops import Loops
from dlnb.tpu.training.runner import Runner


class Converted:
    """A Keras model with weights and optimizer state of its own, replicated over `replicas` devices of `platform`."""

    def __init__(self, model: Any, replicas: int | None, mixed: bool) -> None:
        TRAINING.require()
        self._devices = current_backend().devices(replicas, local_tpu.find())
        self._model, self._state, self._mixed = model, state_copy.StateCopy(model), mixed
        self._notes = view.Notes()
        with self._state.in_place():
            step = Step(model, mixed)
            if not model.optimizer.built:
                model.optimizer.build(model.trainable_variables)
            self._devices.place(state_copy.find_all(model, keras.Variable))
        self._runner: Runner | None = Runner(step, self._devices, self._notes.add)

    @property
    def replicas(self) -> int:
        return self._devices.count

    @property
    def platform(self) -> str:
        """The kind of device: "tpu", "gpu" or "cpu"."""
        return self._devices.platform

    def fit(
        self,
        x: Any,
        y: Any = None,
        batch_size: int | None = None,
        epochs: int = 1,
        verbose: Any = "auto",
        callbacks: Any = None,
        validation_split: float = 0.0,
        validation_data: Any = None,
        shuffle: bool = True,
        class_weight: Mapping[int, float] | None = None,
        sample_weight: Any = None,
        initial_epoch: int = 0,
        steps_per_epoch: int | None = None,
        validation_steps: int | None = None,
        validation_batch_size: int | None = None,
        validation_freq: int | Sequence[int] = 1,
    ) -> Any:
        """Train, as Keras's `fit` does, with the live view. `verbose=0` shows nothing, and "plain" uses no widgets."""
        batch_size = whole_or_none("batch_size", batch_size)
        steps_per_epoch = whole_or_none("steps_per_epoch", steps_per_epoch)
        validation_batch_size = whole_or_none("validation_batch_size", validation_batch_size)
        data = (x, y, sample_weight)
        if validation_split and validation_data is None:
            data, validation_data = batches.split_validation(data, validation_split)
        training = BatchSource(data, batch_size, steps_per_epoch, shuffle=shuffle, class_weight=class_weight)
        validation = None
        if validation_data is not None:
            held = keras.utils.unpack_x_y_sample_weight(validation_data)
            validation = BatchSource(held, validation_batch_size or batch_size, validation_steps)
        total = training.count and training.count * max(0, epochs - initial_epoch)
        started = events.Started("tpu", self._setup(), (), total, epochs)
        with self._working() as runner, view.training(started, verbose, self._notes) as emit:
            loops = Loops(self._model, runner, callbacks, epochs=epochs, steps=training.count)
            return loops.fit(training, validation, range(initial_epoch, epochs), validation_freq, emit)

    def evaluate(
        self,
        x: Any,
        y: Any = None,
        batch_size: int | None = None,
        verbose: Any = "auto",
        sample_weight: Any = None,
        steps: int | None = None,
        callbacks: Any = None,
        return_dict: bool = False,
    ) -> Any:
        """Compute the loss and the metrics, as Keras's `evaluate` does. It prints nothing."""
        batch_size, steps = whole_or_none("batch_size", batch_size), whole_or_none("steps", steps)
        data = BatchSource((x, y, sample_weight), batch_size, steps)
        with self._working() as runner:
            logs = Loops(self._model, runner, callbacks, steps=data.count).evaluate(data)
            return logs if return_dict else self._model._flatten_metrics_in_order(logs)

    def predict(
        self,
        x: Any,
        batch_size: int | None = None,
        verbose: Any = "auto",
        steps: int | None = None,
        callbacks: Any = None,
    ) -> Any:
        """Compute the outputs, as Keras's `predict` does. It prints nothing."""
        batch_size, steps = whole_or_none("batch_size", batch_size), whole_or_none("steps", steps)
        data = BatchSource((x, None, None), batch_size, steps)
        with self._working() as runner:
            return Loops(self._model, runner, callbacks, steps=data.count).predict(data)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the trained model, with its optimizer, as a .keras file that needs no dlnb."""
        target = Path(path).expanduser().absolute()
        if target.suffix not in (".keras", ".h5"):
            raise BadValue(f"The file's name must end in .keras, or in .h5 for the old format; got {target.name}.")
        draft = target.with_name(f"{target.stem}.partial-{time.time_ns()}{target.suffix}")
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            with self._state.in_place():
                self._model.save(draft)
            files.flush(draft)
            draft.replace(target)
        except OSError as error:
            raise WriteFailed(f"{target} could not be written: {error.strerror}. Choose another path.") from None
        finally:
            if draft.exists():
                draft.unlink()

    def sync_to_cpu(self) -> Any:
        """Copy the weights and the optimizer's state into the original model, and return that."""
        model = self._model
        if self._state.is_in_place:
            raise Busy("sync_to_cpu can't be called from a callback. Use save there, or self.model.get_weights().")
        with self._state.in_place():
            weights = [(each, ops.convert_to_numpy(each)) for each in model.variables]
            states = [
                (each, list(each._trainable_variables), list(map(ops.convert_to_numpy, each.variables)))
                for each in state_copy.find_all(model, keras.Optimizer)
                if each.built
            ]
        for optimizer, trained, values in states:
            if not optimizer.built:
                optimizer.build(trained)
            weights += zip(optimizer.variables, values, strict=True)
        for variable, value in weights:
            variable.assign(value)
        return model

    def shutdown(self) -> None:
        """Free the devices. The trained state moves to the host, where save and sync_to_cpu still find it."""
        if self._runner:
            with self._working():
                self._devices.release(state_copy.find_all(self._model, keras.Variable))
            self._runner = None

    def __repr__(self) -> str:
        return f"<Converted {self._model.name}: {self._setup() if self._runner else 'shut down'}>"

    def _setup(self) -> str:
        words = plural(self.replicas, f"{self.platform.upper()} replica") + ", mixed bfloat16" * self._mixed
        return words if self.platform == "tpu" else f"{words}. No TPU is in use."

    @contextmanager
    def _working(self) -> Iterator[Runner]:
        if self._runner is None:
            raise Busy("This model was shut down. To go on, pass the result of its sync_to_cpu() to dlnb.tpu.convert.")
        with self._state.in_place():
            yield self._runner
