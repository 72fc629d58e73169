"""Gives a model a second state, which can be swapped in and out without changing the original.

Keras can clone only what it can serialise, which leaves out many subclassed models and lambdas. So this module copies
every dict, list and set that the model's objects hold, and swaps the copies' contents in while dlnb works.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import keras

from dlnb.core.interrupts import deferred
from dlnb.tpu.keras_step.keras_internals import STEP, TF_LISTS

Contents = list[tuple[Any, Any]]
_STATEFUL = (keras.Operation, keras.Variable, keras.Optimizer, keras.Metric, keras.Loss, keras.random.SeedGenerator)
_PLAIN = {str, int, float, bool, type(None)}
_FUNCTIONS = ("train_function", "test_function", "predict_function")


class StateCopy:
    def __init__(self, model: Any) -> None:
        self.model, self.is_in_place = model, False
        self._contents = _read(model)
        with self.in_place():
            vars(model).update(dict.fromkeys(_FUNCTIONS))  # These functions hold the original's variables.

    @contextmanager
    def in_place(self) -> Iterator[None]:
        if self.is_in_place:
            yield
            return
        original = [(container, _builtin_type(container).copy(container)) for container, _ in self._contents]
        try:
            with deferred():
                _write(self._contents)
                self.is_in_place = True
            yield
        finally:
            with deferred():
                self._contents = _read(self.model)
                _write(original)
                self.is_in_place = False


def find_all(model: Any, kind: Any) -> list[Any]:
    """All the model's objects of one class, such as its optimizers."""
    return [each for each in _reachable(model) if isinstance(each, kind)]


def _reachable(model: Any) -> Iterator[Any]:
    seen, waiting = {}, [model]
    while waiting:
        each = waiting.pop()
        if type(each) in _PLAIN or id(each) in seen:
            continue
        seen[id(each)] = each
        if isinstance(each, (*_STATEFUL, STEP.tracker)):
            waiting.append(vars(each))
        elif type(each).__module__.startswith("tensorflow.") and isinstance(each, list | dict):
            TF_LISTS.require()
            waiting.append(getattr(each, "_storage" if isinstance(each, list) else "__wrapped__"))  # Unwrap it.
            continue
        elif isinstance(each, dict):
            waiting += each.values()
        elif isinstance(each, list | tuple | set):
            waiting += each
        else:
            continue
        yield each


def _builtin_type(container: Any) -> Any:
    """The built-in base, whose methods bypass Keras's tracking. None for an OrderedDict, which they would break."""
    kind = next((kind for kind in (dict, list, set) if issubclass(type(container), kind)), None)
    return None if hasattr(type(container), "move_to_end") else kind


def _read(model: Any) -> Contents:
    return [(container, kind.copy(container)) for container in _reachable(model) if (kind := _builtin_type(container))]


def _write(contents: Contents) -> None:
    for container, content in contents:
        kind = type(content)
        kind.clear(container)
        (list.extend if kind is list else kind.update)(container, content)
