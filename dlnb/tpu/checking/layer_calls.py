"""Records the layers' calls during a trace, to tell which layer made an operation or raised an error."""

import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
from keras import ops, tree

from dlnb.core.patches import Patches
from dlnb.tpu.backends.select import current_backend
from dlnb.tpu.keras_step import accept_model


class Call(NamedTuple):
    layer: Any
    args: Any  # With a KerasTensor for each tensor.
    keywords: Any
    outputs: list[Any]
    name: str  # For a piece of one of Keras's own layers, such as an LSTM's cell, the name of that whole layer.

    @property
    def bytes(self) -> int:
        sizes = {"bfloat16": 2, "float16": 2, "bool": 1}
        return sum(math.prod(n or 1 for n in each.shape) * sizes.get(each.dtype, 4) for each in self.outputs)


class LayerCalls:
    def __init__(self) -> None:
        self.calls: list[Call] = []  # Inner layers come before the layers that hold them.
        self.raised: Any = None  # The innermost layer that raised, or words such as "the loss".
        self._parts: list[Any] = []

    def install(self, patches: Patches, model: Any) -> None:
        plain, names = keras.Layer.__call__, list[str]()

        def call(layer: Any, *args: Any, **keywords: Any) -> Any:
            outer = names[-1] if names and accept_model.is_keras(layer) else ""
            is_whole = accept_model.is_keras(layer) and not isinstance(layer, keras.Model)
            names.append(outer or (layer.name if is_whole else ""))
            try:
                outputs = self._within(layer, lambda: plain(layer, *args, **keywords))
            finally:
                names.pop()
            found = [each for each in tree.flatten(_specs(outputs)) if isinstance(each, keras.KerasTensor)]
            self.calls.append(Call(layer, _specs(args), _specs(keywords), found, outer or layer.name))
            return outputs

        def named(name: str, method: Any) -> Any:
            return lambda *args, **keywords: self._within(name, lambda: method(*args, **keywords))

        patches.put(keras.Layer, "__call__", call)
        if model._compile_loss is not None:
            patches.put(model._compile_loss, "call", named("the loss", model._compile_loss.call))
        if model._compile_metrics is not None:
            patches.put(model._compile_metrics, "update_state", named("a metric", model._compile_metrics.update_state))

    def owner_of(self, text: str) -> Any:
        """The layer, loss or metric whose name scope is innermost in the first path of scopes in `text`, or None."""
        path = re.search(r"\S*dlnb\d+_\S*", text)
        number = int(re.findall(r"dlnb(\d+)_", path[0])[-1]) if path else len(self._parts)
        return self._parts[number] if number < len(self._parts) else None

    def _within(self, part: Any, work: Callable[[], Any]) -> Any:
        self._parts.append(part)
        try:
            with current_backend().scope(f"dlnb{len(self._parts) - 1}_"):
                return work()
        except Exception:
            self.raised = self.raised or part
            raise


def _specs(structure: Any) -> Any:
    def spec(each: Any) -> Any:
        if not ops.is_tensor(each) or each.shape is None or getattr(each.shape, "rank", 0) is None:
            return each
        return keras.KerasTensor(tuple(each.shape), keras.backend.standardize_dtype(each.dtype))

    return tree.map_structure(spec, structure)
