"""Keeps Lightning's Trainer in this process, and learns from it that no update follows a backward pass.

The rows that other processes would have had become more micro-batches, so an update has as many rows as before.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from dlnb.core.errors import BadValue
from dlnb.core.files import replacing
from dlnb.core.patches import Patches
from dlnb.pipeline.own_loop.patches.calls import Calls
from dlnb.pipeline.own_loop.progress import Progress

_CONNECTOR, _ACCUMULATES = "_accelerator_connector", "_should_accumulate"  # Private names of Lightning.
_IN_BATCHES = ("accumulate_grad_batches", "limit_train_batches", "val_check_interval")
_SEVERAL = "Lightning would train in several processes, and dlnb uses all GPUs in this one. Give its Trainer devices=1."


def install(library: str, calls: Calls, progress: Progress, patches: Patches) -> None:
    lightning = sys.modules[library]
    strategy, files = lightning.strategies.Strategy, lightning.plugins.io.TorchCheckpointIO
    backward, save = strategy.backward, files.save_checkpoint

    def backward_of_micro_batch(own: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        module = own.lightning_module
        accumulates = module.automatic_optimization and getattr(module.trainer.fit_loop, _ACCUMULATES, bool)()
        with calls.overlap.micro_batch(is_last=not accumulates):
            return backward(own, *args, **kwargs)

    def saved(own: Any, checkpoint: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        """Lightning would first build the whole file in RAM."""
        if not calls.arrangement.devices or "://" in str(path) or any((*args, *kwargs.values())):
            save(own, checkpoint, path, *args, **kwargs)
            return
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        with replacing(Path(path)) as draft, draft.open("wb") as file:
            torch.save(checkpoint, file)

    def in_this_process(method: Callable[..., Any], trains: bool) -> Callable[..., Any]:
        def run(trainer: Any, model: Any = None, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if trainer.world_size > 1 or trainer.num_devices > 1:
                if trains and not getattr(model, "automatic_optimization", True):
                    raise BadValue(_SEVERAL)
                _use_one_device(lightning, trainer, patches)
            calls.arrangement.expect_accumulation(trainer.accumulate_grad_batches)
            progress.epoch = lambda: trainer.current_epoch + 1
            return method(trainer, model, *args, **kwargs)

        return run

    patches.callback(setattr, progress, "epoch", int)
    patches.wrap(strategy, "backward", backward_of_micro_batch)
    patches.wrap(files, "save_checkpoint", saved)
    for name in ("fit", "validate", "test", "predict"):
        patches.wrap(lightning.Trainer, name, in_this_process(getattr(lightning.Trainer, name), name == "fit"))


def _use_one_device(lightning: Any, trainer: Any, patches: Patches) -> None:
    old, count = trainer.strategy, trainer.num_devices
    if trainer.num_nodes > 1 or "strategy" not in vars(getattr(trainer, _CONNECTOR, object)):
        raise BadValue(_SEVERAL)
    new = lightning.strategies.SingleDeviceStrategy(
        old.parallel_devices[0], old.accelerator, old.checkpoint_io, old.precision_plugin
    )

    def hand_back() -> None:  # So that the trainer can still save a checkpoint in a later cell.
        if new.lightning_module is not None:
            old.connect(new.lightning_module)
            old.optimizers, old.lr_scheduler_configs = new.optimizers, new.lr_scheduler_configs

    patches.callback(hand_back)
    patches.put(getattr(trainer, _CONNECTOR), "strategy", new)
    for name in _IN_BATCHES:
        if type(batches := vars(trainer).get(name)) is int:
            patches.put(trainer, name, count * batches)
