"""What `fit` and `plan` both do before they part: take the model, read a batch, and choose a plan."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack

from dlnb.core.errors import BadType, BadValue
from dlnb.pipeline.common import error_notes
from dlnb.pipeline.common.devices import Placement
from dlnb.pipeline.data import sources
from dlnb.pipeline.data.batch import Batch
from dlnb.pipeline.data.feed import Feed
from dlnb.pipeline.engines.dry_run import calibrated
from dlnb.pipeline.loss import builtin_losses
from dlnb.pipeline.loss.objective import Objective
from dlnb.pipeline.model import quantized, train_eval_mode
from dlnb.pipeline.optim.train_state import Learner
from dlnb.pipeline.planning.planner import Choice, Planner
from dlnb.pipeline.plans.options import Layout
from dlnb.pipeline.rng import generators
from dlnb.pipeline.run_state.carry_over import Lineage
from dlnb.pipeline.session.arguments import Request

HOMELESS = "The model is on the CPU now: its own device has no room for it."


def training_feed(request: Request, lineage: Lineage, stream: generators.Stream | None) -> Feed:
    data, epochs = request.data, request.calendar.epochs
    source = sources.batches("data", data.train, data.batch_size, lineage.shuffle)
    feed = Feed(source, data.prepare, request.learner.dtype, stream, lineage.epochs, saved=request.folder is not None)
    if feed.one_shot and (epochs or 1) > 1:
        raise BadValue(
            f"`data` is a one-shot iterator, and `epochs` is {epochs}. "
            "Pass something that can be read again, such as a list or a DataLoader."
        )
    return feed


def validation_feeds(request: Request, seed: int) -> Callable[[], Feed] | None:
    """A mistake in the validation data would otherwise show only after the first epoch."""
    data, calendar = request.data, request.calendar
    if data.val is None:
        return None
    source = sources.batches("val", data.val, data.batch_size, None)

    def val() -> Feed:
        # Its own draws, so that validating more or less often doesn't change the training.
        return Feed(source, data.prepare, request.learner.dtype, generators.Stream(generators.seeded(seed)))

    if isinstance(source, Iterator):
        if calendar.epochs != 1 or not calendar.val_every.epoch:
            raise BadValue("`val` is a one-shot iterator, and it is read several times. Pass a list or a DataLoader.")
        return val
    feed = val()
    before = feed.random_state()
    try:
        with error_notes.located("while loading the validation data, before step 1"):
            _check_batch("val", feed.peek(), request.learner)
    finally:
        feed.close()
        feed.set_random_state(before)
    return val


def start_training(learner: Learner, cleanup: ExitStack) -> list[str]:
    """Leaves the model and the loss in train mode, until `cleanup`. Returns warnings."""
    warnings = []
    for module in learner.modules:
        quantized.keep_trainable(module, cleanup)
        cleanup.enter_context(train_eval_mode.modes_kept(module))
        warnings += train_eval_mode.start_training(module)
    return warnings


def choose(
    request: Request, layout: Layout, batch: Batch | None, cleanup: ExitStack, homeless: Callable[[], None]
) -> tuple[Choice, Batch, Placement]:
    """Leaves the model on the plan's devices, until `cleanup`."""
    learner = request.learner
    batch = _check_batch("data", batch, learner)
    placement = Placement(learner.modules, learner.optimizer)
    cleanup.callback(lambda: None if placement.restore() else homeless())
    objective = Objective(learner.loss, request.loss_count)
    choice = Planner(learner, batch, objective, layout, placement).choose()
    return calibrated(choice, learner, batch, layout.precision, placement), batch, placement


def _check_batch(name: str, batch: Batch | None, learner: Learner) -> Batch:
    if batch is None:
        raise BadValue(f"`{name}` is empty: it gave no batch. If it is an iterator, it may be used up.")
    if learner.loss is builtin_losses.own and not batch.keywords:
        raise BadValue(
            'Say which loss to train with, such as `loss="cross_entropy"` or `loss="mse"`. '
            f"For a model that returns its own, the batches of `{name}` must be mappings of its keywords."
        )
    if batch.keywords and learner.loss is not builtin_losses.own:
        raise BadType(
            f"With `loss`, a batch must be (*inputs, target); got a mapping with the keys {', '.join(batch.keywords)}. "
            "Give `prepare`, a function from your batch to that; or leave `loss` out if the model returns its own."
        )
    return batch
