"""Defines the magics `%gpipe` and `%%gpipe`."""

import re
from collections.abc import Container
from functools import partial
from typing import Any

from dlnb.core.errors import BadValue
from dlnb.pipeline.plans import plan, schedule
from dlnb.pipeline.training.run import latest
from dlnb.ui.magics import statement
from dlnb.ui.magics.magic import PROGRESS, Magic
from dlnb.ui.magics.magic_line import Flag, is_variable, parse

_ABOUT = """
Train a PyTorch model as a pipeline, with the gradients of the plain loop.

    run = %gpipe MODEL DATA [flags]
    run = %gpipe model loader --loss cross_entropy --optimizer opt --epochs 3 --val val_loader
    run = %gpipe model loader --loss cross_entropy --on cluster --save checkpoint

MODEL is any nn.Module, as it is. DATA yields batches or, with --batch-size, is a Dataset or a
tuple of arrays. A batch is (*inputs, target), or a mapping of the model's keywords, with
its labels. Values are Python expressions. Choices, names, paths, sizes and durations
are written as they are, with {expression} to compute one.

The result is in your own model and optimizer. The run has name, losses, history, status, plan,
optimizer, plot(), wait() and stop(). An interrupt ends the run after the current step. Even
if the run is interrupted or fails, it is assigned to your variable, and dlnb.last_run()
returns it. From plain Python, call dlnb.fit.

To keep your own loop or trainer, put %%gpipe above its cell. %%gpipe? has the details.
"""
_ABOUT_CELL = """
Give a model stages, recomputation and offloading, under the loop or trainer that you have.

    %%gpipe MODEL [flags]

    %%gpipe model --memory 6GB
    trainer = SFTTrainer(model, args=args, train_dataset=data)
    trainer.train()

The cell needs no change. It may hold your own loop, a trainer of Hugging Face, TRL or
Lightning, or plain inference. Your code keeps the optimizer, the logging and the checkpoints.
Other models that the cell calls, such as a teacher, count against the same budget.
From plain Python, use dlnb.pipelined.
"""
_AUTO = ("auto",)
_SCHEDULERS = ("cosine", "linear", "constant")
_SWITCHES = ("true", "false", "on", "off", "yes", "no")
_ENGINES = ("threads", "distributed")
_RECOMPUTE = (*_AUTO, *plan.RECOMPUTE)
_LOSSES = ("cross_entropy", "nll", "mse", "l1", "smooth_l1", "huber", "bce", "bce_with_logits", "kl_div")
_FLAGS = (
    Flag("loss", "named", "LOSS", "cross_entropy, mse, bce_with_logits, ..., or a function(output, target).", _LOSSES),
    Flag("loss_count", "value", "FUNCTION", "How many items your own mean loss averages in a chunk."),
    Flag("optimizer", "named", "OPTIMIZER", "An optimizer, or a name. Default: adamw.", ("adamw", "adam", "sgd")),
    Flag("lr", "value", "RATE", "The learning rate for an optimizer given by name."),
    Flag("lr_scheduler", "value", "SCHEDULER", "cosine, linear, a scheduler, or a function(optimizer).", _SCHEDULERS),
    Flag("warmup", "value", "STEPS", "The steps over which the rate rises from 0, or their share, such as 0.05."),
    Flag(
        "lr_every", "literal", "WHEN", "Step the scheduler each step (default), epoch or val.", ("step", "epoch", "val")
    ),
    Flag("clip", "value", "NORM", "The largest global gradient norm."),
    Flag("precision", "literal", "TYPE", "bf16 or fp16, for autocast.", ("bf16", "fp16", "fp32")),
    Flag("epochs", "value", "N", "Passes over the data. Default: 1."),
    Flag("steps", "value", "N", "The run's total number of updates."),
    Flag("seed", "value", "N", "Fixes the shuffling and the layers' random numbers."),
    Flag("batch_size", "value", "N", "Rows in a batch, for a Dataset or arrays. They are shuffled."),
    Flag("collate", "value", "FUNCTION", "Makes a batch from rows of a Dataset, as by padding them."),
    Flag("prepare", "value", "FUNCTION", "Turns each batch into (*inputs, target) or a mapping."),
    Flag("augment", "value", "FUNCTION", "Like --prepare and after it, for training batches only."),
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
    Flag("name", "literal", "NAME", "The run's name in its view, in the side panel and in dlnb.compare()."),
    PROGRESS,
)


_ACCUMULATE = (
    "Give the whole batch as one, and --chunks N to go through it in N parts. By default, dlnb picks N to fit."
)
_HABITS = {
    r"--(accum|grad(ient)?-acc).*": _ACCUMULATE,
    r"--learning-rate": "Write --lr.",
    r"--(max-grad-norm|gradient-clip-val)": "Write --clip.",
    r"--(num-(train-)?|max-)epochs": "Write --epochs.",
    r"--max-steps": "Write --steps.",
    r"--output-dir": "Write --save.",
    r"--(bf16|fp16|amp)": "Write --precision bf16 or --precision fp16.",
    r"--(weight-decay|momentum)": "Make the optimizer yourself, and give it as --optimizer.",
}


def _catch_habits(words: list[str], variables: Container[str]) -> None:
    """What users of other tools type."""
    for word, following in zip(words, [*words[1:], "--"], strict=True):
        flag, _, value = word.replace("_", "-").partition("=")
        for fix in (fix for pattern, fix in _HABITS.items() if re.fullmatch(pattern, flag)):
            raise BadValue(f"There is no flag {flag}. {fix}")
        value = (word.partition("=")[2] or following) if flag in ("--resume", "--resume-from-checkpoint") else "--"
        is_unknown = value.isidentifier() and value not in variables and value.lower() not in _SWITCHES
        if re.fullmatch(r"[^(){}]*/.*|['\"].*", value) or (is_unknown and words.index(word) > 1):
            raise BadValue(f"--resume takes no folder. Write --save {value} --resume.")
    if len(words) > 2 and all(word in variables for word in words[:3]):
        raise BadValue(
            f"DATA is one word. For arrays, write %gpipe {words[0]} ({words[1]}, {words[2]}) --batch-size 32."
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


def _run_cell(shell: Any, line: str, cell: str | None, _scope: object) -> Any:
    from dlnb.pipeline import api
    from dlnb.ui.magics.cell_code import CellCode

    __tracebackhide__ = True
    with GPIPE_CELL.errors(GPIPE_CELL.how_to_use):
        (model,), keywords = parse(line, GPIPE_CELL.positionals, GPIPE_CELL.flags, shell.user_ns)
        if not is_variable(out := keywords.pop("out", "_")):
            raise BadValue(f"`out` takes a variable's name; got {out!r}.")
    code = CellCode(shell, f"\n{cell}")  # So that lines have the numbers that the editor shows.
    with GPIPE_CELL.errors():
        if code.awaits:
            raise BadValue("%%gpipe can't await. Write `with dlnb.pipelined(model):` around the code instead.")
        with api.pipelined(model, **keywords) as run:
            if out != "_":
                shell.user_ns[out] = run
            return code.run()


_SHARED = ("memory", "host_memory", "offload", "devices", "stages", "balance", "name")
_CELL_FLAGS = (
    *(flag for keyword in _SHARED for flag in _FLAGS if flag.keyword == keyword),
    Flag("chunks", "value", "N", "Run each layer on this many parts of a batch in turn.", _AUTO),
    Flag(
        "recompute", "literal", "WHEN", "always or never. Default: as the budget requires.", (*_AUTO, "always", "never")
    ),
    Flag("check", "switch", "", "Compare the first call's gradients with plain PyTorch's."),
    Flag("out", "literal", "NAME", "The variable that gets the run, even if the cell fails."),
    PROGRESS,
)
_OWN_LOOP = " For a trainer or a loop of your own, put %%gpipe MODEL above its cell."
GPIPE = Magic("gpipe", _ABOUT, "%gpipe model loader", ("MODEL", "DATA"), _FLAGS, hint=_OWN_LOOP, precheck=_catch_habits)
GPIPE_CELL = Magic("gpipe", _ABOUT_CELL, "%%gpipe model", ("MODEL",), _CELL_FLAGS, signs="%%")


def register(shell: Any) -> None:
    GPIPE.register(shell, _fit)
    GPIPE_CELL.register_for_cells(shell, partial(_run_cell, shell))
