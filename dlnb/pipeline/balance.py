"""Finds a `balance` for `GPipe`, with the interface of torchgpipe."""

import copy
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from dlnb.core.errors import BadType, BadValue
from dlnb.pipeline.common import autograd_graphs, devices
from dlnb.pipeline.common.torch_internals import SAVED_TENSORS
from dlnb.pipeline.common.trees import detach, map_tensors, tensors
from dlnb.pipeline.plans.partition import partition
from dlnb.pipeline.rng import generators
from dlnb.pipeline.split.blocks import Values, children, protected

__all__ = ["balance_by_size", "balance_by_time"]
__dir__ = __all__.copy


def balance_by_time(
    partitions: int, module: nn.Sequential, sample: Any, *, timeout: float = 1.0, device: Any = None
) -> list[int]:
    """The number of layers in each of `partitions` stages that take about equal time.

    Copies of the layers run on `sample`, one at a time on `device`, again and again for `timeout` seconds.
    """
    _check(partitions, module)
    passes, began = list[list[float]](), time.perf_counter()
    while not passes or time.perf_counter() - began < timeout:
        passes.append([seconds for seconds, _ in _measure(module, sample, device)])
    return list(partition(np.median(passes, axis=0), partitions))


def balance_by_size(
    partitions: int, module: nn.Sequential, input: Any, *, chunks: int = 1, param_scale: float = 2.0, device: Any = None
) -> list[int]:
    """The number of layers in each of `partitions` stages that take about equal memory.

    A layer takes its activations for one of the `chunks` of `input`, and its weights `param_scale` times:
    2 with plain SGD, 4 with Adam.
    """
    _check(partitions, module)
    SAVED_TENSORS.require()
    rows = len(tensors(input)[0])
    sample = map_tensors(lambda tensor: tensor[:2], input)
    share = rows / chunks / min(rows, 2)
    costs = zip(_measure(module, sample, device), module, strict=True)
    sizes = [share * held + param_scale * autograd_graphs.size(layer.parameters()) for (_, held), layer in costs]
    return list(partition(sizes, partitions))


def _check(partitions: int, module: nn.Sequential) -> None:
    if not isinstance(module, nn.Sequential):
        raise BadType(f"`module` must be an nn.Sequential; got a {type(module).__name__}. dlnb.plan takes any model.")
    if not 1 <= partitions <= len(module):
        raise BadValue(f"`partitions` is {partitions}. It must be from 1 to the number of layers, {len(module)}.")


def _measure(module: nn.Sequential, sample: Any, device: Any) -> Iterator[tuple[float, int]]:
    """Each layer's seconds for a forward and a backward pass, and the bytes of activations that it adds."""
    (place,) = devices.available()[:1] if device is None else devices.resolve([device])
    values: Values = {"inputs": (sample,), "keywords": {}}
    with generators.using(generators.capture()), torch.enable_grad():
        for block in children(module).items:
            layer = copy.deepcopy(block.module).to(place).train()
            inputs = protected(map_tensors(lambda tensor: detach(tensor.to(place)), values))
            start = _now(place)
            values = block.call(layer, inputs)
            seconds, outputs = _now(place) - start, tensors(values)
            existing = [*tensors(inputs), *layer.parameters()]
            added = autograd_graphs.size([*outputs, *autograd_graphs.saved(outputs)], without=existing)
            roots = [tensor for tensor in outputs if tensor.requires_grad]
            gradients, start = list(map(torch.ones_like, roots)), _now(place)
            torch.autograd.backward(roots, gradients)
            yield seconds + _now(place) - start, added


def _now(device: torch.device) -> float:
    devices.synchronize([device])
    return time.perf_counter()
