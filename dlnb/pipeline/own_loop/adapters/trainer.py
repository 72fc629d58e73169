"""Keeps Hugging Face's Trainer, and the trainers built on it, from wrapping the model in DataParallel.

The rows that other GPUs would have had become more micro-batches. So an update has the same rows, and a run the same
number of steps. If a release renames what this needs, the call of the DataParallel is refused.
"""

import math
import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from dlnb.core.patches import Patches
from dlnb.pipeline.own_loop.patches.calls import Calls
from dlnb.pipeline.own_loop.progress import Progress

_GPUS, _BATCH_SIZE = "_n_gpu", "_train_batch_size"  # Private attributes of the arguments and of the trainer.
_PLAIN_SAMPLING: dict[str, tuple[object, ...]] = {
    "dataloader_drop_last": (False,),
    "group_by_length": (False,),
    "train_sampling_strategy": ("random", "sequential"),
    "batch_sampler": ("batch_sampler",),
}


def install(library: str, calls: Calls, progress: Progress, patches: Patches) -> None:
    kind = sys.modules[library].Trainer
    make, train = kind.__init__, kind.train

    def made(trainer: Any, *args: Any, **kwargs: Any) -> None:  # TRL refuses several GPUs as soon as this returns.
        make(trainer, *args, **kwargs)
        _use_one_gpu(trainer, patches)

    def trained(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        _use_one_gpu(trainer, patches)
        calls.arrangement.expect_accumulation(trainer.args.gradient_accumulation_steps)
        progress.epoch = lambda: math.floor(trainer.state.epoch or 0) + 1
        return train(trainer, *args, **kwargs)

    def evaluating(method: Callable[..., Any]) -> Callable[..., Any]:
        def evaluated(trainer: Any, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            _use_one_gpu(trainer, patches)
            return method(trainer, *args, **kwargs)

        return evaluated

    patches.callback(setattr, progress, "epoch", int)
    patches.wrap(kind, "__init__", made)
    patches.wrap(kind, "train", trained)
    for name in ("evaluate", "predict"):
        patches.wrap(kind, name, evaluating(getattr(kind, name)))


def _use_one_gpu(trainer: Any, patches: Patches) -> None:
    args = trainer.args
    if (gpus := args.n_gpu) < 2 or _GPUS not in vars(args) or _BATCH_SIZE not in vars(trainer):
        return
    patches.put(args, _GPUS, 1)
    if isinstance(trainer.model_wrapped, nn.DataParallel):
        patches.put(trainer, "model_wrapped", trainer.model)
    # Batches stay whole if their rows depend on their size, or if accelerate divides the loss by its own number.
    is_grouped = any(getattr(args, name, plain[0]) not in plain for name, plain in _PLAIN_SAMPLING.items())
    if is_grouped or trainer.accelerator.gradient_accumulation_steps != 1:
        patches.put(args, "per_device_train_batch_size", gpus * args.per_device_train_batch_size)
    else:
        patches.put(args, "gradient_accumulation_steps", gpus * args.gradient_accumulation_steps)
        patches.put(trainer, _BATCH_SIZE, args.per_device_train_batch_size)
