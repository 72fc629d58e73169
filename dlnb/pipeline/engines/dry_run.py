"""Corrects the chosen plan's predicted time by a dry run, which updates nothing.

A layer that is timed alone has the caches and the allocator to itself, and can seem twice as quick.
"""

import dataclasses
import time
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from dlnb.pipeline.common.devices import Placement
from dlnb.pipeline.common.trees import tensors
from dlnb.pipeline.data.batch import Batch
from dlnb.pipeline.engines.base import Numerics
from dlnb.pipeline.engines.threaded import ThreadsEngine
from dlnb.pipeline.model.sandbox import sandboxed
from dlnb.pipeline.optim.train_state import TrainState
from dlnb.pipeline.planning.planner import ChosenPlan
from dlnb.pipeline.rng import generators

_TOO_SHORT = 0.005  # A step of fewer seconds is not worth a dry run.
_WARM_ENOUGH = 2.0  # A pass of this many seconds needs no second pass, since warming up is a small part of it.


def with_measured_time(
    choice: ChosenPlan, train_state: TrainState, batch: Batch, precision: torch.dtype | None, placement: Placement
) -> ChosenPlan:
    plan, forecast, behaviour = choice.plan, choice.plan.forecast, choice.behaviour
    if not forecast or plan.ranks or forecast.seconds < _TOO_SHORT or behaviour.unrepeatable or behaviour.counting:
        return choice
    if plan not in choice.dry_runs:
        with suppress(Exception):  # The first step will raise the error again.
            choice.dry_runs[plan] = _dry_run(choice, train_state, batch, precision, placement)
    simulated = max(span.end for span in forecast.spans)
    measured = choice.dry_runs.get(plan, simulated)
    factor = measured / simulated
    spans = tuple(span._replace(start=span.start * factor, end=span.end * factor) for span in forecast.spans)
    forecast = dataclasses.replace(forecast, seconds=forecast.seconds - simulated + measured, spans=spans)
    return dataclasses.replace(choice, plan=dataclasses.replace(plan, forecast=forecast))


def _dry_run(
    choice: ChosenPlan, train_state: TrainState, batch: Batch, precision: torch.dtype | None, placement: Placement
) -> float:
    if choice.objective.is_custom:  # The user's own loss is not timed before the first step.
        choice = dataclasses.replace(choice, objective=dataclasses.replace(choice.objective, loss=_stand_in))
    engine, times = ThreadsEngine(train_state, choice, Numerics(0, 0, precision, None, None), placement), list[float]()
    with generators.using(generators.capture()), sandboxed(*train_state.modules):
        try:
            while len(times) < 2 and sum(times) < _WARM_ENOUGH:
                start = time.perf_counter()
                engine.dry_run(batch, 1.0, constant_rng=False)
                times.append(time.perf_counter() - start)
        finally:
            engine.close()
    return times[-1]


def _stand_in(output: Any, _target: Any) -> Tensor:
    return torch.stack([tensor.float().mean() for tensor in tensors(output) if tensor.requires_grad]).sum()
