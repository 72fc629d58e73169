"""Defines the `%gpipe` magic."""

from typing import Any

from dlnb.pipeline.plans import plan, schedule
from dlnb.pipeline.training.run import latest
from dlnb.ui.magics import statement
from dlnb.ui.magics.magic import PROGRESS, Magic
from dlnb.ui.magics.magic_line import Flag

_ABOUT = """
Train a PyTorch model as a pipeline, with the gradients of the plain loop.

    run = %gpipe MODEL DATA [flags]
    run = %gpipe model loader --loss cross_entropy --optimizer opt --epochs 3 --val val_loader
    run = %gpipe model loader --loss cross_entropy --on cluster --save checkpoint

MODEL is any nn.Module, as it is. DATA yields batches or, with --batch-size, is a Dataset or a
tuple of arrays. A batch is (*inputs, target), or a mapping of keywords for a model that
returns its own loss. Values are Python expressions. Choices, names, paths, sizes and durations
are written as they are, with {expression} to compute one.

The result is in your own model and optimizer. The run has losses, history, status, plan,
optimizer, plot(), wait() and stop(). An interrupt ends the run after the current step. Even
if the run is interrupted or fails, it is assigned to your variable, and dlnb.last_run()
returns it. From plain Python, call dlnb.fit.
"""
_AUTO = ("auto",)
_ENGINES = ("threads", "distributed")
_RECOMPUTE = (*_AUTO, *plan.RECOMPUTE)
_LOSSES = ("cross_entropy", "nll", "mse", "l1", "smooth_l1", "huber", "bce", "bce_with_logits", "kl_div")
_FLAGS = (
    Flag("loss", "named", "LOSS", "cross_entropy, mse, bce_with_logits, ..., or a function(output, target).", _LOSSES),
    Flag("loss_count", "value", "FUNCTION", "How many items your own mean loss averages in a chunk."),
    Flag("optimizer", "named", "OPTIMIZER", "An optimizer, or a name. Default: adamw.", ("adamw", "adam", "sgd")),
    Flag("lr", "value", "RATE", "The learning rate for an optimizer given by name."),
    Flag("lr_scheduler", "value", "SCHEDULER", "A scheduler, or a function(optimizer) that makes one."),
    Flag(
        "lr_every", "literal", "WHEN", "Step the scheduler each step (default), epoch or val.", ("step", "epoch", "val")
    ),
    Flag("clip", "value", "NORM", "The largest global gradient norm."),
    Flag("precision", "literal", "TYPE", "bf16 or fp16, for autocast.", ("bf16", "fp16", "fp32")),
    Flag("epochs", "value", "N", "Passes over the data. Default: 1."),
    Flag("steps", "value", "N", "The run's total number of updates."),
    Flag("seed", "value", "N", "Fixes the shuffling and the layers' random numbers."),
    Flag("batch_size", "value", "N", "Rows in a batch, for a Dataset or arrays. They are shuffled."),
    Flag("prepare", "value", "FUNCTION", "Turns each batch into (*inputs, target) or a mapping."),
    Flag("val", "value", "DATA", "Validation data, or a function(model) that returns a dict."),
    Flag("val_every", "literal", "WHEN", "A number of steps, epoch (default), or a duration like 10m.", ("epoch",)),
    Flag("metrics", "value", "DICT", "{name: function(output, target)} or torchmetrics, on the whole validation set."),
    Flag("best", "literal", "GOAL", "min:val_loss or max:NAME. Keeps the best weights.", ("min:val_loss", "max:")),
    Flag("patience", "value", "N", "End after this many validations without a new best."),
    Flag("callbacks", "value", "LIST", "Each is a function(run, logs), called after every step and validation."),
    Flag("stages", "value", "N", "How many stages. Default: the planner's choice.", _AUTO),
    Flag("balance", "names", "N,N,...", "Layers in each stage, or the modules that begin stages.", _AUTO),
    Flag("chunks", "value", "N", "How many micro-batches to split each batch into.", _AUTO),
    Flag("schedule", "literal", "NAME", "gpipe, 1f1b, interleaved or zero-bubble.", (*_AUTO, *schedule.NAMES)),
    Flag("recompute", "literal", "WHEN", "always, except_last or never. Trades time for memory.", _RECOMPUTE),
    Flag("devices", "devices", "DEVICES", "Such as cuda:0,cuda:1. Default: every GPU, or else the CPU."),
    Flag("memory", "literal", "SIZE", "The budget for each device, such as 8GB. Default: what is free."),
    Flag("host_memory", "literal", "SIZE", "The RAM for what is offloaded from a GPU. Default: most of what is free."),
    Flag(
        "offload",
        "literal",
        "FOLDER",
        "Where to keep what doesn't fit in memory, or False to refuse instead.",
        ("auto", "False"),
    ),
    Flag("engine", "literal", "NAME", "threads, in this kernel, or distributed, in processes.", (*_AUTO, *_ENGINES)),
    Flag("on", "named", "CLUSTER", "Run the stages on a cluster's workers. With --background, as a detached job."),
    Flag("check", "switch", "", "Compare one step with the plain loop first."),
    Flag("plan", "switch", "", "Choose and show a plan, and train nothing."),
    Flag("save", "literal", "FOLDER", "Where to keep a checkpoint. A detached job also takes s3://bucket/folder."),
    Flag("save_every", "literal", "WHEN", "A number of steps, epoch (default), or a duration.", ("epoch",)),
    Flag("resume", "switch", "", "Continue from the checkpoint in --save, if there is one."),
    Flag("background", "switch", "", "Free the notebook while training."),
    PROGRESS,
)


def _fit(*args: Any, plan: bool = False, **keywords: Any) -> Any:
    from dlnb.pipeline import api  # Imports torch, which loading the extension must not.

    if plan:
        return api.plan(*args, **keywords)
    running, earlier = statement.current(), latest()
    try:
        return api.fit(*args, **keywords)
    except BaseException:
        # The error must propagate, to stop Run All. But the variable must not keep an earlier run.
        if running and (run := latest()) and run is not earlier and run.status != "running":
            running.assign(run)
        raise


GPIPE = Magic("gpipe", _ABOUT, "%gpipe model loader", ("MODEL", "DATA"), _FLAGS)


def register(shell: Any) -> None:
    GPIPE.register(shell, _fit)
