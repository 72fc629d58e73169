"""Keeps the user's `model.to(device)`, `torch.load` and `load_state_dict` within the budget."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dlnb.core.patches import Patches
from dlnb.machine.memory import free_memory, free_on
from dlnb.pipeline.common import disk, pages
from dlnb.pipeline.common.devices import CPU, all_tensors
from dlnb.pipeline.common.torch_internals import CONVERT_TENSORS
from dlnb.pipeline.memory.budget import return_free_memory
from dlnb.pipeline.own_loop.patches.calls import Calls
from dlnb.pipeline.own_loop.placement.arrangement import size_in_training

_FITS = 0.75  # A model that takes a larger share of a device in training is placed by the plan.
_ALLOWANCE = 2**25  # Bytes of mapped pages, before there is a plan.


class Moves:
    def __init__(self, calls: Calls, warn: Callable[[str], None]) -> None:
        self._calls, self._arrangement, self._warn = calls, calls.arrangement, warn
        self._held_back: dict[nn.Module, torch.device] = {}
        self._before_plan = ExitStack()

    def install(self, patches: Patches) -> None:
        arrangement, models = self._arrangement, self._arrangement.models
        to, convert = nn.Module.to, getattr(nn.Module, CONVERT_TENSORS)
        load_state, load = nn.Module.load_state_dict, torch.load

        def moved(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            names_device = kwargs.get("device") is not None or (args and not isinstance(args[0], torch.dtype | None))
            if not names_device or not self._calls.is_users_thread:
                return to(module, *args, **kwargs)
            options = {name: value for name, value in kwargs.items() if name != "memory_format"}
            target = torch.empty(0, dtype=torch.bool, device="cpu").to(*args, **options)
            if not self._holds_back(module, target.device):
                return to(module, *args, **kwargs)
            rest = {name: kwargs[name] for name in kwargs.keys() - options.keys()}
            rest |= {} if target.dtype is torch.bool else {"dtype": target.dtype}
            return to(module, **rest) if rest else module

        def converted(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            self._calls.overlap.finish()
            models.note_change(module)
            return convert(module, *args, **kwargs)

        def state_loaded(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            self._calls.overlap.finish()
            with disk.CopyInPieces():
                return load_state(module, *args, **kwargs)

        def loaded(f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
            if self._calls.is_users_thread and not kwargs.get("mmap") and self._is_too_large(f, map_location):
                map_location = self._to_disk
            return load(f, map_location, *args, **kwargs)

        patches.wrap(nn.Module, "to", moved)
        patches.wrap(nn.Module, "cpu", lambda module: moved(module, CPU))
        patches.wrap(nn.Module, "cuda", lambda module, device=None: moved(module, "cuda" if device is None else device))
        patches.wrap(nn.Module, CONVERT_TENSORS, converted)
        patches.wrap(nn.Module, "load_state_dict", state_loaded)
        patches.wrap(torch, "load", loaded)
        patches.enter_context(self._before_plan)
        arrangement.on_change.append(self._before_plan.close)
        if pages.SUPPORTED and not self._fits(models.roots[0], arrangement.given[0]):
            self._before_plan.enter_context(pages.Pager(_ALLOWANCE).running())

    def finish(self) -> None:
        """Makes the moves that were held back, where there is room for them now."""
        for module, device in self._held_back.items():
            coming = sum(each.nbytes for each in all_tensors(module) if each.device != device)
            if size_in_training(module) * bool(coming) < free_on(device):
                self._arrangement.placement.include([module], device)
            else:
                self._warn(f"The {type(module).__name__} was not moved to {device}, which has no room to train it.")

    def _holds_back(self, module: nn.Module, device: torch.device) -> bool:
        arrangement = self._arrangement
        if device.type not in ("cpu", "cuda") or self._calls.blocks.here.passes:
            return False
        is_placed = bool(arrangement.devices) and not arrangement.models.known.isdisjoint(module.modules())
        if is_placed:
            arrangement.optimizers.forget_places()  # A trainer moves the optimizer's state along with the model.
        if is_placed and (arrangement.placement.moved or arrangement.offload):
            is_held = True
        else:
            is_held = device != CPU and not self._fits(module, device) and arrangement.models.add(module)
        self._held_back.pop(module, None)
        if is_held or is_placed:
            self._held_back[module] = device
        return is_held

    def _fits(self, module: nn.Module, device: torch.device) -> bool:
        arrangement = self._arrangement
        limit = arrangement.limit(device) if device in arrangement.given else free_on(device)
        return size_in_training(module) < _FITS * limit

    def _is_too_large(self, file: Any, map_location: Any) -> bool:
        """Whether it is a checkpoint that would take much of the RAM that the run may use."""
        arrangement, fixed = self._arrangement, self._arrangement.fixed
        path = file if isinstance(file, str | os.PathLike) else getattr(file, "path", getattr(file, "name", None))
        if not (arrangement.may_offload and isinstance(path, str | os.PathLike) and Path(path).is_file()):
            return False
        if not (callable(map_location) or map_location in (None, "cpu", CPU)):
            return False
        ram = arrangement.limit(CPU) if CPU in arrangement.given else fixed.host_memory or free_memory()
        return Path(path).stat().st_size > ram / 4

    def _to_disk(self, storage: Any, _location: str) -> Any:
        entries: Tensor = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
        if entries.nbytes < pages.SMALL:
            return storage
        disk.write(kept := self._disk.empty(entries.nbytes), entries)
        return_free_memory()
        return kept.untyped_storage()

    @cached_property
    def _disk(self) -> disk.Disk:
        folder = self._arrangement.fixed.offload
        return disk.Disk(
            folder if isinstance(folder, Path) else disk.default_folder(), "Give `offload` another folder."
        )
