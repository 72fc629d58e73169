"""Caches the results of trials, for as long as the model, its loss and the batch's shapes stay the same."""

import contextlib
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from dlnb.pipeline.common.trees import tensors
from dlnb.pipeline.data.batch import Batch
from dlnb.pipeline.loss import builtin_losses
from dlnb.pipeline.loss.objective import Objective
from dlnb.pipeline.model import attributes
from dlnb.pipeline.optim.optimizer_cost import OptimizerCost
from dlnb.pipeline.planning.chunk_gradients import GraphShapes
from dlnb.pipeline.planning.costs import Profile
from dlnb.pipeline.planning.layer_behaviour import LayerBehaviour
from dlnb.pipeline.plans.options import PlanOptions
from dlnb.pipeline.runtime.layout import Needs

_MOST_ENTRIES = 8


@dataclass
class TrialResults:
    behaviour: LayerBehaviour
    objective: Objective
    needs: Needs = field(default_factory=Needs)
    profile: Profile = field(default_factory=Profile)
    searched: set[PlanOptions] = field(default_factory=set)
    shapes: GraphShapes = field(default_factory=GraphShapes)
    updates: dict[object, OptimizerCost] = field(default_factory=dict)


@dataclass
class PlanningCache:
    """The cache of one model. A reference to the model, or to a loss that holds it, would keep the model alive."""

    traces: dict[object, Any] = field(default_factory=dict)
    findings: dict[object, TrialResults] = field(default_factory=dict)

    def keep(self, table: dict[object, Any], key: object, value: Any) -> None:
        table[key] = value
        if len(table) > _MOST_ENTRIES:
            del table[next(iter(table))]


_CACHES: weakref.WeakKeyDictionary[nn.Module, PlanningCache] = weakref.WeakKeyDictionary()


def of(model: nn.Module) -> PlanningCache:
    return _CACHES.setdefault(model, PlanningCache())


def model_key(model: nn.Module) -> object:
    modules = tuple((name, id(module), type(module)) for name, module in model.named_modules(remove_duplicate=False))
    weights = tuple((id(w), w.shape, w.dtype, w.requires_grad) for w in (*model.parameters(), *model.buffers()))
    return modules, weights, tuple(attributes.fingerprint(model).values())


def call_key(batch: Batch, objective: Objective) -> object:
    shapes = tuple((tensor.shape, tensor.dtype) for tensor in tensors(batch.raw))
    items = batch.keywords.items() or enumerate(batch.raw)
    others = tuple((name, repr(item) if isinstance(item, int | float | None) else type(item)) for name, item in items)
    loss = _identity(objective.loss), _identity(objective.loss_count)
    return others, shapes, loss, torch.get_num_threads()


def _identity(function: Any) -> object:
    if function is None:
        return None
    if builtin_losses.is_builtin(function):
        return type(function), *attributes.fingerprint(function).values(), str([b.tolist() for b in function.buffers()])
    with contextlib.suppress(TypeError):
        reference = weakref.ref(function)
        hash(reference)
        return reference
    return object()
