"""Writes a change as lines to paste, with the names that the user's variables have."""

import linecache
import sys
import textwrap
from collections import deque
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch.utils.data import IterableDataset, default_collate, default_convert

from dlnb.profiler.memory.objects import Walk, globals_of
from dlnb.profiler.source.frames import CellNumber, describe, variables
from dlnb.profiler.source.statements import up_to_the_loss
from dlnb.profiler.tuning.loading import LOADER_SETTINGS
from dlnb.profiler.tuning.observed_loop import Loop

_OPTIMIZERS = {"AdamW": "adamw_torch_fused"}
_STATE_LAYOUT = """for state in {}.state.values():
    for key in [key for key in state if torch.is_tensor(state[key]) and state[key].dim() == 4]:
        state[key] = state[key].to(memory_format=torch.channels_last)"""


class CodeLines:
    def __init__(self, loop: Loop, opener: FrameType | None, cell_number: CellNumber) -> None:
        """`opener` is the frame in which the lines would be pasted."""
        self._loop, self._cell_number, self._walk = loop, cell_number, Walk(24)
        self._names = (opener.f_globals | variables(opener)) if opener else vars(sys.modules["__main__"])
        deque(self._walk.through(globals_of(self._names), 50_000), 0)
        self._arguments = self._walk.path_of(loop.arguments) if loop.arguments else ""

    def of(self, settings: dict[str, Any]) -> str:
        lines = "\n".join(self._lines(settings))
        return f"import torch\n{lines}" if "torch." in lines and self._names.get("torch") is not torch else lines

    def _lines(self, settings: dict[str, Any]) -> Iterator[str]:
        if loader := {name: settings[name] for name in LOADER_SETTINGS if name in settings}:
            yield from self._loader(loader)
        if threads := settings.get("threads"):
            yield f"torch.set_num_threads({threads})"
        if settings.get("tf32"):
            yield 'torch.set_float32_matmul_precision("high")'
        if settings.get("channels_last"):
            yield from self._on_models("to(memory_format=torch.channels_last)")
            # A fused optimizer reads its state in the weights' order, whatever the state's own layout is.
            is_fused = settings.get("fused") or any(each.param_groups[0].get("fused") for each in self._loop.optimizers)
            names = map(self._walk.path_of, self._loop.optimizers) if is_fused else ()
            yield from (_STATE_LAYOUT.format(name) for name in names if name)
        if settings.get("fused"):
            yield from self._fused()
        if settings.get("compile"):
            yield from self._on_models("compile()")
        if dtype := settings.get("autocast"):
            yield from self._autocast(dtype)

    def _loader(self, changed: dict[str, Any]) -> Iterator[str]:
        assert self._loop.loading
        loader = self._loop.loading.loader
        if changed.get("num_workers") == 0:
            changed |= {"persistent_workers": False} if loader.persistent_workers else {}
        if changed.get("persistent_workers"):
            yield "# Persistent workers won't see changes that you make to the data set later."
        if self._arguments:
            yield from (f"{self._arguments}.dataloader_{name} = {value}" for name, value in changed.items())
        elif (name := self._walk.path_of(loader)) and type(loader) is torch.utils.data.DataLoader:
            words = ", ".join([f"{name}.dataset", *_loader_arguments(loader, name, changed)])
            yield f"{name} = torch.utils.data.DataLoader({words})"
        else:
            yield f"# Give the DataLoader: {', '.join(f'{name}={value}' for name, value in changed.items())}"

    def _on_models(self, call: str) -> Iterator[str]:
        for model in self._loop.models.values():
            if any(True for _ in model.module.parameters()):
                name = self._walk.path_of(model.module)
                yield f"{name}.{call}" if name else f"# On the {type(model.module).__name__}, call .{call}"

    def _fused(self) -> Iterator[str]:
        for optimizer in self._loop.optimizers:
            kind, name = type(optimizer).__name__, self._walk.path_of(optimizer)
            if self._arguments and kind in _OPTIMIZERS and (not name or "." in name):
                yield f'{self._arguments}.optim = "{_OPTIMIZERS[kind]}"  # For a Trainer that has not trained yet.'
            elif name and self._loop.library != "lightning":
                yield f"for group in {name}.param_groups:\n    group.update(fused=True, foreach=None)"
                if any(each.device.type != "cpu" for each in self._loop.models.values()):
                    yield f"{name}.load_state_dict({name}.state_dict())  # Moves its counts of steps to the GPU."
            else:
                yield f"# Give torch.optim.{kind}: fused=True"

    def _autocast(self, dtype: str) -> Iterator[str]:
        short = "bf16" if dtype == "bfloat16" else "fp16"
        blocks: dict[tuple[str, int], tuple[int, str, str]] = {}
        if self._loop.library == "transformers":
            yield f"# Give TrainingArguments: {short}=True"
            return
        if self._loop.library == "lightning":
            yield f'# Give the Trainer: precision="{short.removeprefix("fp")}-mixed"'
            return
        for model in self._loop.models.values():
            manager = f'with torch.autocast("{model.device.type}", torch.{dtype}):'
            places = [(file, up_to_the_loss(file, line)) for file, line in sorted(model.lines)]
            if not places or not all(found for _, found in places):
                yield f"# Call the {type(model.module).__name__} and the loss inside: {manager}"
                continue
            blocks |= {(file, found[0]): (found[1], manager, found[2]) for file, found in places if found}
        end = "", 0
        for (file, first), (last, manager, text) in sorted(blocks.items()):
            if file != end[0] or first > end[1]:  # Otherwise it is part of the block before.
                end, place = (file, last), describe(file, first, self._cell_number)[0]
                if ".numpy(" in "".join(linecache.getlines(file)):
                    text += f"\n# The outputs are {dtype} now. Write .float().numpy() in place of .numpy()."
                yield f"# In place of {place}{f' to {last}' * (last > first)}:"
                yield f"{manager}\n{textwrap.indent(text, '    ')}"
        if dtype == "float16":
            name = self._walk.path_of(self._loop.optimizers[0]) or "optimizer"
            yield "# float16 needs a scaler. Before the loop: scaler = torch.amp.GradScaler()"
            yield f"# In the loop: scaler.scale(loss).backward(); scaler.step({name}); scaler.update()"


def _loader_arguments(loader: Any, name: str, changed: dict[str, Any]) -> Iterator[str]:
    """The arguments that make this loader again, without those that have their defaults."""
    if isinstance(loader.dataset, IterableDataset):
        yield f"batch_size={loader.batch_size}"
    elif loader.batch_size is None and loader.batch_sampler is not None:
        yield f"batch_sampler={name}.batch_sampler"
    else:
        yield f"batch_size={loader.batch_size}, sampler={name}.sampler"
    yield from ["drop_last=True"] * bool(loader.drop_last)
    if loader.collate_fn not in (default_collate, default_convert):
        yield f"collate_fn={name}.collate_fn"
    yield from (f"{key}={name}.{key}" for key in ("worker_init_fn", "generator") if getattr(loader, key) is not None)
    settings = {key: getattr(loader, key) for key in LOADER_SETTINGS} | changed
    if not settings["num_workers"]:
        settings = {"pin_memory": settings["pin_memory"]}
    elif loader.multiprocessing_context:
        yield f"multiprocessing_context={name}.multiprocessing_context"
    yield from (f"{key}={value}" for key, value in settings.items() if value and (key, value) != ("prefetch_factor", 2))
