"""Carries out `dlnb.plan`: chooses the plan that `fit` would, and changes nothing."""

import dataclasses
import warnings
from contextlib import ExitStack

import torch

from dlnb.core.errors import Notice
from dlnb.pipeline.common import error_notes
from dlnb.pipeline.engines import gradient_check
from dlnb.pipeline.engines.base import Numerics
from dlnb.pipeline.plans.plan import Plan
from dlnb.pipeline.rng import generators, per_thread
from dlnb.pipeline.run_state import carry_over
from dlnb.pipeline.session import prepare
from dlnb.pipeline.session.arguments import Request
from dlnb.pipeline.training.model_lock import lock_weights


def preview(request: Request) -> Plan:
    train_state, metrics = request.train_state, request.val_options.metrics
    with ExitStack() as cleanup, torch.inference_mode(False):
        lock_weights(train_state.weights.values(), cleanup)
        cleanup.enter_context(generators.using(generators.capture()))
        cleanup.enter_context(per_thread.routing())
        backend = request.backend_options.open(request.plan_options, metrics, lambda event: None, cleanup)
        earlier = carry_over.inherit(train_state.optimizer, request.seed)
        feed = prepare.training_feed(request, earlier, earlier.stream)
        cleanup.callback(feed.set_random_state, feed.random_state())
        cleanup.callback(feed.give_back)
        plan_options = dataclasses.replace(request.plan_options, earlier_chunks=earlier.chunks)
        prepare.start_training(train_state, cleanup)
        try:
            with error_notes.located("while loading the first batch"):
                first = feed.peek()
            untouched = gradient_check.digests(train_state) if request.check else {}
            choice, batch = prepare.choose(request, backend.measured(plan_options), first, cleanup, _warn, measure=True)
        except Exception as error:
            error_notes.advise(error)
            raise
        numerics = Numerics(earlier.seed, 0, plan_options.precision, None, None)
        engine = backend.engine(train_state, choice, numerics)  # The engine may refuse the model.
        cleanup.callback(engine.close, keep_gradients=True)
        if not request.check:
            return choice.plan
        report = gradient_check.check(engine, train_state, choice, batch, untouched)
        return dataclasses.replace(choice.plan, notes=(*choice.plan.notes, report))


def _warn(text: str) -> None:
    warnings.warn(text, Notice, stacklevel=1)
