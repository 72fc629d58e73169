"""The public functions `dlnb.fit`, `dlnb.pipelined`, `dlnb.plan`, `dlnb.load`, `dlnb.compare` and `dlnb.last_run`."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import nn

from dlnb.core import checks
from dlnb.core.errors import BadType, BadValue, suggest
from dlnb.core.interrupts import deferred
from dlnb.pipeline.checkpoints import location, unsaved_training
from dlnb.pipeline.checkpoints.save_load import CheckpointFolder
from dlnb.pipeline.optim import train_state
from dlnb.pipeline.own_loop import session
from dlnb.pipeline.planning import device_maps
from dlnb.pipeline.plans.options import PlanOptions
from dlnb.pipeline.plans.plan import Plan
from dlnb.pipeline.session.arguments import Request
from dlnb.pipeline.session.fit_call import FitCall
from dlnb.pipeline.session.plan_call import preview
from dlnb.pipeline.training import comparison
from dlnb.pipeline.training.records import RECORDS, Record
from dlnb.pipeline.training.run import Run, latest
from dlnb.pipeline.view import View

Model = TypeVar("Model", bound=nn.Module)


def fit(
    model: nn.Module,
    data: Any,
    *,
    batch_size: int | None = None,
    collate: Callable[[list[Any]], Any] | None = None,
    prepare: Callable[[Any], Any] | None = None,
    augment: Callable[[Any], Any] | None = None,
    epochs: int | None = None,
    steps: int | None = None,
    seed: int | None = None,
    loss: str | Callable[[Any, Any], Any] | None = None,
    loss_count: Callable[[Any], Any] | None = None,
    optimizer: Any = "adamw",
    lr: float | None = None,
    lr_scheduler: Any = None,
    warmup: float | None = None,
    lr_every: str = "step",
    clip: float | None = None,
    precision: str | None = None,
    val: Any = None,
    val_every: int | str = "epoch",
    metrics: Mapping[str, Any] | None = None,
    best: str | None = None,
    patience: int | None = None,
    callbacks: Sequence[Callable[[Run, dict[str, float]], Any]] = (),
    stages: int | str = "auto",
    balance: Sequence[int] | Sequence[str] | None = None,
    chunks: int | str = "auto",
    schedule: str = "auto",
    recompute: str = "auto",
    devices: Any = None,
    memory: int | str | None = None,
    host_memory: int | str | None = None,
    offload: str | os.PathLike[str] | bool = "auto",
    check: bool = False,
    engine: str = "auto",
    on: Any = None,
    save: str | os.PathLike[str] | None = None,
    save_every: int | str = "epoch",
    resume: bool = False,
    background: bool = False,
    name: str | None = None,
    progress: bool | str = True,
) -> Run:
    """Train `model` as a pipeline, with the gradients of the plain loop.

    The result is in your own `model` and `optimizer`. `%gpipe` is this function as a magic.

    Args:
        model: Any module, as it is.
        data: An iterable of batches; or, with `batch_size`, a Dataset or a tuple of arrays, which
            is shuffled each epoch. A batch is (*inputs, target), or a mapping of the model's keywords.
        batch_size: Rows in a batch, for a Dataset or arrays.
        collate: A function(rows) that makes a batch from rows of a Dataset or a list, as by padding them.
        prepare: Turns each batch of `data` and `val` into one of those two forms.
        augment: Like `prepare` and after it, but for training batches only. Mixup belongs here.
        epochs: Passes over the data. One, if `steps` is not given either.
        steps: The run's total number of updates. With `epochs` too, the first limit ends the run.
        seed: Fixes the shuffling and the layers' random numbers.
        loss: A name, such as "cross_entropy" or "mse", or a function(output, target).
            Leave it out if the model returns its own.
        loss_count: A function(chunk) that returns how many items your own loss averages over in that chunk.
            Without it, a loss that is not torch's own is computed on the whole batch.
        optimizer: An optimizer, or the name of one in torch.optim.
        lr: The learning rate for an optimizer given by name.
        lr_scheduler: "cosine", "linear", a scheduler, or a function(optimizer) that makes one.
        warmup: The steps over which the rate rises from 0, or their share of the run, such as 0.05.
        lr_every: When the scheduler steps: "step", "epoch" or "val".
        clip: The largest global gradient norm.
        precision: "bf16" or "fp16" for autocast.
        val: Validation data, in any form that `data` takes, or a function(model) that returns a dict.
        val_every: A number of steps, "epoch", or a duration such as "10m".
        metrics: {name: function(output, target)}, each called on the whole validation set, or torchmetrics objects.
        best: "min:val_loss" or "max:name". The best weights are kept, and restored at the end.
        patience: End the run after this many validations without a new best.
        callbacks: Each is called as function(run, logs) after every step and validation. One with
            state_dict() and load_state_dict() is saved in the checkpoint.
        stages: How many stages to split the model into.
        balance: The number of layers in each stage, or the names of the modules that begin stages.
        chunks: How many micro-batches to split each batch into.
        schedule: "gpipe", "1f1b", "interleaved" or "zero-bubble".
        recompute: "always", "except_last" or "never": which chunks' activations are
            computed again for the backward pass, and not kept.
        devices: Where the stages run. By default every GPU, or the CPU if there is none.
        memory: The budget for each device, such as "8GB". By default, what is free.
        host_memory: The RAM for what is offloaded from a GPU. By default, most of what is free.
        offload: "auto" keeps weights, gradients, optimizer state and activations in RAM or on disk, if they
            don't fit otherwise. A folder does that too, and holds the files. False refuses instead.
        check: Compare one step with the plain loop first, and stop on a mismatch.
        engine: "threads", in this kernel, or "distributed", in processes. `on` implies "distributed".
        on: A cluster from dlnb.workers, or its name. The stages run on its workers.
        save: A folder for the checkpoint. For a detached job it may be s3://bucket/folder.
        save_every: A number of steps, "epoch", or a duration. A run also saves when it ends.
        resume: Continue from the checkpoint in `save`, if there is one.
        background: Return at once, and train in a thread. With `on`, train as a detached job, which needs `save`.
        name: The run's name in its view, in the side panel and in `dlnb.compare`.
        progress: True for the live view, "plain" for one without widgets, False for none.
    """
    arguments = dict(locals())
    request = Request.of(arguments)
    view = View(progress, request.background, saves=save is not None, name=name)
    if request.folder and request.folder.pending_job():
        from dlnb.pipeline.detached import download

        download.fetch_pending(request.folder)
    if request.detached:
        from dlnb.pipeline.detached.submit import launch

        return launch(request, arguments, view)
    return FitCall(request, view).start()


def pipelined(
    model: nn.Module,
    *,
    memory: int | str | None = None,
    host_memory: int | str | None = None,
    offload: str | os.PathLike[str] | bool = "auto",
    devices: Any = None,
    stages: int | str = "auto",
    balance: Sequence[int] | Sequence[str] | None = None,
    chunks: int | str = "auto",
    recompute: str = "auto",
    check: bool = False,
    name: str | None = None,
    progress: bool | str = True,
) -> AbstractContextManager[Run]:
    """Inside, `model` gets stages, recomputation and offloading, under your own loop or trainer.

        with dlnb.pipelined(model, memory="6GB") as run:
            trainer.train()

    Your code keeps the optimizer, the logging and the checkpoints. `%%gpipe` is this function as a magic.

    Args:
        model: Any module, as it is. Other models that are called inside, such as a teacher, are covered too.
        memory: The budget for each device, such as "8GB". By default, what is free.
        host_memory: The RAM for what is offloaded from a GPU. By default, most of what is free.
        offload: "auto" keeps what doesn't fit in RAM or on disk. A folder does that too, and holds the files.
            False refuses instead.
        devices: Where the stages run. By default every GPU, or the CPU if there is none.
        stages: How many stages to split the model into.
        balance: The number of layers in each stage, or the names of the modules that begin stages.
        chunks: Each layer runs on this many parts of a batch in turn, so that a large batch fits.
        recompute: "always" or "never". By default, as many layers are recomputed as the budget requires.
        check: Compare the gradients of the first call with those of plain PyTorch, and stop on a mismatch.
        name: The run's name in its view, in the side panel and in `dlnb.compare`.
        progress: True for the live view, "plain" for one without widgets, False for none.
    """
    arguments = dict(locals())
    given = SimpleNamespace(**arguments, schedule=None, precision=None, engine=None, on=None)
    if not isinstance(model, nn.Module):
        inside = [each for each in ("model", "unet", "transformer") if isinstance(getattr(model, each, 0), nn.Module)]
        hint = f" Give its .{inside[0]}." if inside else ""
        raise BadType(f"`model` must be a torch.nn.Module; got a {type(model).__name__}.{hint}")
    if recompute == "except_last":
        raise BadValue('Under your own loop, `recompute` is "auto", "always" or "never".')
    # The user's autocast may be around this call. An interrupt while ours ends could leave it switched off.
    with deferred(), torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        fixed = PlanOptions.of(given)
    device_maps.check_names(model, fixed.starts)
    view = View(progress, background=False, name=name)
    return session.running(model, fixed, checks.switch("check", check), view, comparison.settings_of(arguments))


def plan(model: nn.Module, data: Any, **same: Any) -> Plan:
    """The plan that `fit` would choose for the same arguments, with its predicted time and memory.

    Nothing is trained or changed. If `data` is a generator, one batch is read from it, and the next `fit` or `plan`
    on that generator gets that batch first. `%gpipe --plan` is this function as a magic.
    """
    signature = inspect.signature(fit)
    for name in same.keys() - signature.parameters.keys():
        raise BadType(f"There is no argument {name}.{suggest(name, signature.parameters)}")
    arguments = signature.bind(model, data, **same)
    arguments.apply_defaults()
    with View(arguments.arguments["progress"], False).planning():
        return preview(Request.of(arguments.arguments))


def load(path: str | os.PathLike[str] | Run, model: Model) -> Model:
    """Give `model` the weights of the checkpoint in the folder `path`, the best ones if they were kept.

    `path` is what the run had as `save`. A detached job's checkpoint is fetched from S3 or from its cluster.
    `path` may also be a Run with `best` that was interrupted or has failed. It holds its best weights in memory.
    """
    if not isinstance(model, nn.Module):
        raise BadType(f"`model` must be a torch.nn.Module; got a {type(model).__name__}. Write load(path, model).")
    if isinstance(path, Run):
        if path._load_best is None:
            raise BadValue(
                "This run holds no weights of its own. Only one with `best` does, if it was interrupted or failed "
                "after its best step. Give the folder that was passed as `save`."
            )
        path._load_best(model)
        return model
    where = Path(path).expanduser()
    folder = CheckpointFolder(where.parent if where.name == "checkpoint.json" else where)
    if (bucket := location.bucket(path)) or folder.pending_job():
        from dlnb.pipeline.detached import download

        weights = download.result(bucket or folder)
    else:
        weights = folder.result()
    train_state.check_same_model(weights, model)
    train_state.load_weights(model, weights)
    unsaved_training.mark_saved(model, bucket or folder.path)
    return model


def compare(*runs: Run | str) -> comparison.Comparison:
    """Overlay the curves of runs, and tabulate the settings that differ and each one's best result.

    Give runs or their names. By default, it compares all runs of this kernel that have taken a step.
    """
    found: list[Record] = []
    for run in runs:
        if isinstance(run, str):
            if not (named := [each for each in RECORDS if each.name == run]):
                hint = suggest(run, (each.name for each in RECORDS))
                raise BadValue(f"No run of this kernel is named {run}.{hint}")
            found += named
        elif isinstance(run, Run):
            found.append(run._record)
        else:
            hint = (
                "Write compare(*runs)." if isinstance(run, list | tuple) else "dlnb.profiler.compare takes recordings."
            )
            raise BadType(f"compare takes runs or their names; got a {type(run).__name__}. {hint}")
    if not (found := found or [each for each in RECORDS if each.history.step]):
        raise BadValue("No run of this kernel has taken a step yet, so there is nothing to compare.")
    return comparison.Comparison(found)


def last_run(place: Any = None) -> Run | None:
    """The run that began most recently, even if it was interrupted or failed. None before the first.

    With a `place`, it returns a detached job. For a cluster, that is the job that is running there, or else the last
    one. For an s3:// folder, it is the job that saved there.
    """
    if place is None:
        return latest()
    from dlnb.pipeline.detached.detached_run import find

    return find(place)
