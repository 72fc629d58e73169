"""What `fit` and `plan` both do before they part: take the model, read a batch, and choose a plan."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack

from dlnb.core.errors import BadType, BadValue
from dlnb.pipeline import failures, generators, losses, modes, quantized, sources
from dlnb.pipeline.batch import Batch
from dlnb.pipeline.calibration import calibrated
from dlnb.pipeline.devices import Placement
from dlnb.pipeline.feed import Feed
from dlnb.pipeline.learner import Learner
from dlnb.pipeline.lineage import Lineage
from dlnb.pipeline.objective import Objective
from dlnb.pipeline.options import Layout
from dlnb.pipeline.planner import Choice, Planner
from dlnb.pipeline.request import Request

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
        with failures.located("while loading the validation data, before step 1"):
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
        cleanup.enter_context(modes.modes_kept(module))
        warnings += modes.start_training(module)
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
    if learner.loss is losses.own and not batch.keywords:
        raise BadValue(
            'Say which loss to train with, such as `loss="cross_entropy"` or `loss="mse"`. '
            f"For a model that returns its own, the batches of `{name}` must be mappings of its keywords."
        )
    if batch.keywords and learner.loss is not losses.own:
        raise BadType(
            f"With `loss`, a batch must be (*inputs, target); got a mapping with the keys {', '.join(batch.keywords)}. "
            "Give `prepare`, a function from your batch to that; or leave `loss` out if the model returns its own."
        )
    return batch
