"""Prepares a model's step for tracing. `check` and `convert` share it, so what is checked is what trains."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np
from keras import tree

from dlnb.core.patches import Patches
from dlnb.tpu.keras_step import accept_model, host_layers, losses, metrics, precision
from dlnb.tpu.keras_step.padding import Limits


class Step:
    """Use it only while the model's `StateCopy` is in place. A batch is (x,), (x, y) or (x, y, sample_weight)."""

    def __init__(self, model: Any, mixed: bool) -> None:
        self.model, self._mixed = model, mixed
        self.host = host_layers.GraphSplit(model) if host_layers.graph(model) else host_layers.SubclassSplit(model)
        self.is_stateful = any(getattr(layer, "stateful", False) for layer in accept_model.layers(model))
        vars(model)["built"] = True  # Keras never marks a model as built if it has a train_step but no call.

    def prepare(self, batch: tuple[Any, ...]) -> tuple[Any, ...]:
        return (self.host.prepare(batch[0]), *batch[1:])

    def build(self, batch: tuple[Any, ...]) -> None:
        """Lets the loss, the metrics and the optimizer create their variables, for which they need a batch."""
        with self.patched():
            self.model._symbolic_build(data_batch=batch)

    @contextmanager
    def patched(self) -> Iterator[Patches]:
        with Patches() as patches:
            self.host.install(patches)
            if self._mixed:
                precision.install(patches, self.model)
            yield patches

    @contextmanager
    def traced(self, kind: str) -> Iterator[Limits]:
        """`kind` is train, test or predict."""
        limits = Limits()
        if kind != "predict" and accept_model.overrides(self.model, f"{kind}_step"):
            limits.no_padding = limits.assumed_mean = f"the model's own {kind}_step"
        with self.patched() as patches:
            if kind != "predict":
                losses.install(patches, self.model)
                metrics.install(patches, self.model)
            yield limits

    def has_own_code(self) -> bool:
        """Whether the model has code that is not Keras's own, and so may mix the rows of a batch."""
        model = self.model
        scorers = [each.loss for each in getattr(model._compile_loss, "_flat_losses", None) or ()]
        scorers += model._compile_metrics.metrics if model._compile_metrics else []
        graphs = filter(None, map(host_layers.graph, accept_model.layers(model)))
        steps = [node.operation for graph in graphs for node in host_layers.nodes(graph)]
        return not all(map(losses.is_rowwise, scorers)) or not all(
            accept_model.is_keras(each) and isinstance(each, keras.Layer) and not isinstance(each, keras.layers.Lambda)
            for each in [*accept_model.layers(model), *steps]
        )


def packed(batch: tuple[Any, ...]) -> Any:
    """The batch in the form in which Keras passes it to a step."""
    return batch if len(batch) > 1 else keras.utils.pack_x_y_sample_weight(batch[0])


def leaves(batch: Any) -> list[Any]:
    return [each for each in tree.flatten(batch) if each is not None]


def map_leaves(function: Any, *batches: Any) -> Any:
    return tree.map_structure(lambda *each: None if each[0] is None else function(*each), *batches)


def row_count(batch: Any) -> int:
    return len(leaves(batch)[0])


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def padded(batch: Any, size: int, source: Any = None) -> tuple[Any, Any]:
    """Returns the batch padded to `size` rows, and a mask of the real rows.

    The padding repeats real rows, from `source` if that is given. Made-up rows could give NaN, which a weight of 0
    doesn't remove.
    """
    rows = row_count(batch)
    real = (np.arange(size) < rows).astype("float32")
    if rows == size:
        return batch, real
    source = batch if source is None else source
    again = np.arange(size - rows) % row_count(source)
    return map_leaves(lambda own, other: np.concatenate([own, other[again]]), batch, source), real
