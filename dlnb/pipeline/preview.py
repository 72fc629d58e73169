"""`dlnb.plan`: the choice that `fit` would make, with nothing changed."""

import dataclasses
import warnings
from contextlib import ExitStack

import torch

from dlnb.core.errors import Notice
from dlnb.pipeline import checking, failures, generators, lineage, setup
from dlnb.pipeline.engine import Numerics
from dlnb.pipeline.plan import Plan
from dlnb.pipeline.request import Request
from dlnb.pipeline.reservation import reserve


def preview(request: Request) -> Plan:
    learner = request.learner
    with ExitStack() as cleanup, torch.inference_mode(False):
        reserve(learner, cleanup)
        cleanup.enter_context(generators.using(generators.capture()))
        site = request.venue.open(request.layout, lambda event: None, cleanup)
        earlier = lineage.inherit(learner.optimizer, request.seed)
        feed = setup.training_feed(request, earlier, earlier.stream)
        cleanup.callback(feed.set_random_state, feed.random_state())
        cleanup.callback(feed.give_back)
        layout = dataclasses.replace(request.layout, earlier_chunks=earlier.chunks)
        setup.start_training(learner, cleanup)
        try:
            with failures.located("while loading the first batch"):
                first = feed.peek()
            choice, batch, placement = setup.choose(request, site.measured(layout), first, cleanup, _homeless)
        except Exception as error:
            failures.advise(error)
            raise
        numerics = Numerics(earlier.seed, 0, layout.precision, None, None)
        engine = site.engine(learner, choice, numerics, placement, request.judging.metrics)  # It may refuse the model.
        cleanup.callback(engine.close, keep_gradients=True)
        if not request.check:
            return choice.plan
        report = checking.check(engine, learner, choice, batch, layout.precision)
        return dataclasses.replace(choice.plan, notes=(*choice.plan.notes, report))


def _homeless() -> None:
    warnings.warn(setup.HOMELESS, Notice, stacklevel=1)
