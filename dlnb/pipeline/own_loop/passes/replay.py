"""Records the state in which a block runs, and gives its recomputation the same."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from dlnb.pipeline.common.devices import CPU
from dlnb.pipeline.model import outside_state
from dlnb.pipeline.model.attributes import Snapshot
from dlnb.pipeline.model.buffers import Buffers
from dlnb.pipeline.rng import generators, per_thread
from dlnb.pipeline.runtime.layout import with_own_code


class Replay:
    """The first run draws from the user's own generators, so its dropout is that of the plain loop."""

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        self._parts, self._device = list(module.modules()), device
        self._with_code = list(dict.fromkeys(with_own_code(module)))
        self._attributes, self._buffers = Snapshot(self._with_code), Buffers(self._parts)
        self._flags = [(part, part.training) for part in self._parts]
        self._trained = [(weight, weight.requires_grad) for weight in module.parameters()]
        self._random = generators.capture()
        self._on_device = None if device == CPU else per_thread.default_generator(device).clone_state()
        kinds = {"cpu", device.type}
        self._precisions = {kind: torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in kinds}

    @contextmanager
    def again(self) -> Iterator[None]:
        """Whatever the second run changes is undone, such as a hook's appending to a list."""
        with ExitStack() as stack:
            for part, was_training in self._flags:
                if part.training != was_training:
                    stack.callback(vars(part).update, training=part.training)
                    vars(part)["training"] = was_training
            stack.callback(Snapshot(self._with_code, outside=outside_state.slots(self._with_code)).restore)
            self._attributes.restore()
            stack.enter_context(self._buffers.replayed())
            for weight, was_trained in self._trained:
                if weight.requires_grad != was_trained:
                    stack.callback(weight.requires_grad_, weight.requires_grad)
                    weight.requires_grad_(was_trained)
            for kind, precision in self._precisions.items():
                stack.enter_context(torch.autocast(kind, precision or None, bool(precision), cache_enabled=False))
            stack.enter_context(generators.using(self._random))
            if self._on_device is not None:
                _rewind(per_thread.default_generator(self._device), self._on_device, stack)
            yield


def _rewind(generator: torch.Generator, earlier: torch.Generator, stack: ExitStack) -> None:
    if generator.device.type == "cuda":  # `set_state` would make cuDNN seed its RNNs' dropout anew.
        stack.callback(generator.graphsafe_set_state, generator.graphsafe_get_state())
        generator.graphsafe_set_state(earlier.clone_state())
    else:
        stack.callback(generator.set_state, generator.get_state())
        generator.set_state(earlier.get_state())
