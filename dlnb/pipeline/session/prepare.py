"""The steps that `fit` and `plan` share: open the data, put the model in train mode, and choose a plan."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from dlnb.core.errors import BadType, BadValue
from dlnb.core.events import Noted
from dlnb.pipeline.common import error_notes
from dlnb.pipeline.common.devices import Placement
from dlnb.pipeline.data import sources
from dlnb.pipeline.data.batch import TARGETS, Batch
from dlnb.pipeline.data.batch_maker import BatchMaker, for_the_loss
from dlnb.pipeline.data.feed import Feed
from dlnb.pipeline.loss import builtin_losses
from dlnb.pipeline.loss.objective import Objective
from dlnb.pipeline.memory.budget import Budget
from dlnb.pipeline.model import compiled, quantized, train_eval_mode
from dlnb.pipeline.offload.streaming import Streaming
from dlnb.pipeline.offload.tiers import Tiers
from dlnb.pipeline.optim.train_state import TrainState
from dlnb.pipeline.planning import device_maps
from dlnb.pipeline.planning.planner import ChosenPlan, Planner
from dlnb.pipeline.plans.options import PlanOptions
from dlnb.pipeline.rng import generators, per_thread
from dlnb.pipeline.run_state.carry_over import CarryOver
from dlnb.pipeline.session.arguments import Request


def training_feed(request: Request, carried: CarryOver, stream: generators.PrivateState | None) -> Feed:
    epochs, saves = request.intervals.epochs, request.folder is not None
    source = sources.batches("data", request.data, request.batch_size, carried.shuffle, request.collate)
    feed = Feed(source, _batch_maker(request, request.prepare, request.augment), stream, carried.epochs, saved=saves)
    if feed.one_shot and (epochs or 1) > 1:
        raise BadValue(
            f"`data` is a one-shot iterator, and `epochs` is {epochs}. "
            "Pass something that can be read again, such as a list or a DataLoader."
        )
    return feed


def validation_feeds(request: Request, seed: int) -> tuple[Callable[[], Feed] | None, Batch | None]:
    """A function that opens the validation data, and its first batch, which is read now so that a mistake shows."""
    if request.val_data is None:
        return None, None
    source = sources.batches("val", request.val_data, request.batch_size, None, request.collate)

    def val() -> Feed:
        # Validation has its own RNG, so that validating more or less often doesn't change the training.
        stream = generators.PrivateState(generators.seeded(seed))
        return Feed(source, _batch_maker(request, request.prepare), stream)

    if isinstance(source, Iterator):
        if request.intervals.epochs != 1 or not request.intervals.val_every.epoch:
            raise BadValue("`val` is a one-shot iterator, and it is read several times. Pass a list or a DataLoader.")
        return val, None
    feed = val()
    before = feed.random_state()
    try:
        with error_notes.located("while loading the validation data, before step 1"):
            return val, _check_batch("val", feed.peek(), request.train_state)
    finally:
        feed.close()
        feed.set_random_state(before)


def start_training(train_state: TrainState, cleanup: ExitStack) -> list[str]:
    """Puts the model and the loss in train mode until `cleanup` closes. Returns warnings."""
    warnings = []
    for module in train_state.modules:
        quantized.keep_trainable(module, cleanup)
        cleanup.enter_context(train_eval_mode.modes_kept(module))
        warnings += train_eval_mode.start_training(module)
    return warnings


def choose(
    request: Request,
    plan_options: PlanOptions,
    batch: Batch | None,
    cleanup: ExitStack,
    warn: Callable[[str], None],
    measure: bool,
) -> tuple[ChosenPlan, Batch]:
    """Chooses a plan, with a forecast if it must `measure`. The model stays on its devices until `cleanup` closes."""
    train_state, here = request.train_state, not plan_options.topology
    batch = _check_batch("data", batch, train_state)
    placement = Placement(train_state.modules, train_state.optimizer)
    cleanup.callback(lambda: warn(warning) if (warning := placement.restore()) else None)
    budget = Budget(plan_options.memory if here else None, device_maps.given_devices(plan_options), train_state.held)
    budget.limit_gpus(cleanup)
    is_compiled = here and compiled.run_eagerly(train_state.model, cleanup)
    objective, keeps_best = Objective(train_state.loss, request.loss_count), bool(request.val_options.goal)
    streaming = Streaming(Tiers(train_state, placement, budget, plan_options, cleanup), cleanup)
    planner = Planner(train_state, objective, plan_options, placement, budget, streaming, keeps_best)
    with per_thread.apart(), budget.counting(watch=here):
        choice = planner.choose(batch, measure)
    if is_compiled:
        notes = (*choice.plan.notes, Noted("The model runs without torch.compile while it trains here."))
        choice = replace(choice, plan=replace(choice.plan, notes=notes))
    return choice, batch


def _batch_maker(request: Request, *functions: Callable[[Any], Any] | None) -> BatchMaker:
    train_state = request.train_state
    withholds = None if train_state.loss is builtin_losses.models_own_loss else for_the_loss(train_state.model)
    return BatchMaker(tuple(filter(None, functions)), train_state.dtype, withholds)


def _check_batch(name: str, batch: Batch | None, train_state: TrainState) -> Batch:
    if batch is None:
        raise BadValue(f"`{name}` is empty: it gave no batch. If it is an iterator, it may be used up.")
    if train_state.loss is builtin_losses.models_own_loss and not batch.keywords:
        raise BadValue(
            'Say which loss to train with, such as `loss="cross_entropy"` or `loss="mse"`. '
            f"For a model that returns its own, the batches of `{name}` must be mappings of its keywords."
        )
    lacks_target = builtin_losses.is_builtin(train_state.loss) and batch.keywords.keys().isdisjoint(TARGETS)
    if batch.keywords and (lacks_target or not batch.arguments["keywords"]):
        lacking = "the key labels or target, for `loss`" if lacks_target else "a key that the model's forward takes"
        raise BadType(
            f"A batch that is a mapping needs {lacking}; got the keys {', '.join(batch.keywords)}. "
            "Give `prepare`, a function from your batch to (*inputs, target)."
        )
    return batch
