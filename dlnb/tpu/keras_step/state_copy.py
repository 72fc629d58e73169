"""A second state for one model's objects.

Keras can clone only what it can serialise, which leaves out many subclassed models and lambdas. So we keep other
contents for the same objects' attributes, and put them in place while we work. The original always gets its own back.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import keras

from dlnb.core.interrupts import deferred
from dlnb.tpu.keras_step.keras_internals import STEP, TF_LISTS

Contents = list[tuple[Any, Any]]
_ENTERED = (keras.Operation, keras.Variable, keras.Optimizer, keras.Metric, keras.Loss, keras.random.SeedGenerator)
_PLAIN = {str, int, float, bool, type(None)}
_FUNCTIONS = ("train_function", "test_function", "predict_function")


class Twin:
    def __init__(self, model: Any) -> None:
        self.model, self.is_in_place = model, False
        self._contents = _read(model)
        with self.in_place():
            vars(model).update(dict.fromkeys(_FUNCTIONS))  # They hold the original's variables.

    @contextmanager
    def in_place(self) -> Iterator[None]:
        if self.is_in_place:
            yield
            return
        theirs = [(box, _kind(box).copy(box)) for box, _ in self._contents]
        try:
            with deferred():
                _write(self._contents)
                self.is_in_place = True
            yield
        finally:
            with deferred():
                self._contents = _read(self.model)
                _write(theirs)
                self.is_in_place = False


def parts(model: Any, kind: Any) -> list[Any]:
    """The model's objects of that class, such as all of its optimizers."""
    return [each for each in _reach(model) if isinstance(each, kind)]


def _reach(model: Any) -> Iterator[Any]:
    seen, waiting = {}, [model]
    while waiting:
        each = waiting.pop()
        if type(each) in _PLAIN or id(each) in seen:
            continue
        seen[id(each)] = each
        if isinstance(each, (*_ENTERED, STEP.tracker)):
            waiting.append(vars(each))
        elif type(each).__module__.startswith("tensorflow.") and isinstance(each, list | dict):
            TF_LISTS.require()
            waiting.append(getattr(each, "_storage" if isinstance(each, list) else "__wrapped__"))  # Tracked.
            continue
        elif isinstance(each, dict):
            waiting += each.values()
        elif isinstance(each, list | tuple | set):
            waiting += each
        else:
            continue
        yield each


def _kind(box: Any) -> Any:
    """The base's methods pass by Keras's tracking. An OrderedDict has an order of its own, which they would break."""
    kind = next((kind for kind in (dict, list, set) if issubclass(type(box), kind)), None)
    return None if hasattr(type(box), "move_to_end") else kind


def _read(model: Any) -> Contents:
    return [(box, kind.copy(box)) for box in _reach(model) if (kind := _kind(box))]


def _write(contents: Contents) -> None:
    for box, content in contents:
        kind = type(content)
        kind.clear(box)
        (list.extend if kind is list else kind.update)(box, content)
