"""Writes copies of the loop's models, optimizers, inputs and loader to files for the child, if there is room."""

import dataclasses
import shutil
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from torch.utils.data import IterableDataset

from dlnb.core.errors import one_line
from dlnb.core.units import format_size
from dlnb.machine.memory import room_for_process
from dlnb.profiler.memory import snapshot
from dlnb.profiler.memory.objects import Found
from dlnb.profiler.memory.roots import Roots
from dlnb.profiler.torch_internals import COMPILED_MODULE
from dlnb.profiler.tuning.changes import is_compiled
from dlnb.profiler.tuning.loading import LOADER_SETTINGS
from dlnb.profiler.tuning.observed_loop import Loop

_PYTHON = 500e6  # Bytes that the child needs for Python and torch.
_BYTES_A_SECOND = 200e6  # For writing a copy and reading it again.


def copy_model(loop: Loop, folder: Path, seconds: float) -> str:
    """Returns why there is no copy, or an empty string."""

    def plain(each: Any) -> Any:
        return dataclasses.replace(each, module=each.module._modules.get(COMPILED_MODULE, each.module))

    models = [plain(each) for each in loop.models.values()]
    for model, given in zip(models, loop.models.values(), strict=True):
        model.training = model.training[model.module is not given.module :]
    steps = [list(map(plain, step)) for step in loop.examples()]
    compiled = [is_compiled(each.module) for each in loop.models.values()]
    parts = [each.module for each in models] + loop.optimizers
    return _write((models, loop.optimizers, steps, compiled), parts, folder / "model", seconds / 3, "the model")


def copy_loader(loop: Loop, folder: Path, seconds: float) -> str:
    assert loop.loading
    loader = loop.loading.loader
    names = ["dataset", "collate_fn", "worker_init_fn", *LOADER_SETTINGS]
    if isinstance(loader.dataset, IterableDataset):
        names += ["batch_size", "drop_last"]
    else:
        names += ["batch_size", "sampler"] if loader.batch_sampler is None else ["batch_sampler"]
    arguments = {name: getattr(loader, name) for name in names}
    if context := loader.multiprocessing_context:
        arguments["multiprocessing_context"] = context.get_start_method()
    return _write(arguments, list(arguments.values()), folder / "loader", seconds / 4, "the data set")


def _write(value: Any, parts: list[Any], path: Path, seconds: float, what: str) -> str:
    found = snapshot.take(Roots([[Found(each, "", is_inside=True) for each in parts]], False), snapshot.THOROUGH)
    size = sum(each.sizes.total() for each in found.holders.values()) + found.mapped
    # The child also needs gradients, and the folder for temporary files may be in RAM.
    if 3 * size + _PYTHON > room_for_process() or 2 * size > shutil.disk_usage(path.parent).free:
        return f"there is no room for a copy of {what}, which takes {format_size(size)}"
    if size > _BYTES_A_SECOND * seconds:
        return f"there is no time to copy {what}, which takes {format_size(size)}"
    try:
        torch.save(value, path, pickle_module=cloudpickle, pickle_protocol=4)
    except Exception as error:
        path.unlink(missing_ok=True)
        return f"{what} can't be copied ({one_line(error)[:200]})"
    return ""
