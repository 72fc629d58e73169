"""`dlnb.on_disk`: builds or loads a model that is larger than RAM."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psutil
from torch import Tensor, nn

from dlnb.core.patches import Patches
from dlnb.pipeline.common import pages
from dlnb.pipeline.common.disk import Disk, default_folder, folder_argument
from dlnb.pipeline.common.torch_internals import CONVERT_TENSORS
from dlnb.pipeline.memory.budget import return_free_memory

_ALLOWANCE = 2**25  # Bytes of mapped pages and of freed memory.
# Otherwise transformers converts all weights ahead, in threads, and holds them until each has its turn.
_ONE_AT_A_TIME = "HF_DEACTIVATE_ASYNC_LOAD"


@contextmanager
def on_disk(folder: str | os.PathLike[str] | None = None) -> Iterator[None]:
    """Inside, weights that are made or loaded live in files, so the model may be larger than RAM.

        with dlnb.on_disk():
            model = AutoModelForCausalLM.from_pretrained(name)

    They are ordinary tensors on the CPU. The files have no names, and last as long as a tensor uses them.

    Args:
        folder: A folder on a local disk. By default, dlnb's folder in your cache.
    """
    where = default_folder() if folder is None else folder_argument("folder", folder)
    disk, process = Disk(where, "Give `on_disk` a folder on another disk."), psutil.Process()
    settled = process.memory_info().rss
    make, convert = nn.Parameter.__new__, getattr(nn.Module, CONVERT_TENSORS)

    def keep(weight: Tensor | None) -> None:
        nonlocal settled
        if weight is None or nn.parameter.is_lazy(weight) or not pages.is_plain(weight) or weight.nbytes < pages.SMALL:
            return
        disk.adopt(weight)
        if process.memory_info().rss > settled + _ALLOWANCE:
            pages.release_weight_files()  # A weight of another type was converted from there.
            return_free_memory()
            settled = process.memory_info().rss

    def new(kind: Any, *args: Any, **kwargs: Any) -> Any:  # Copying a layer registers no weight, but it comes here.
        keep(weight := make(kind, *args, **kwargs))
        return weight

    def converting(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        result = convert(module, *args, **kwargs)
        for weight in module._parameters.values():
            keep(weight)
        return result

    with Patches() as patches, pages.Pager(_ALLOWANCE).running():
        patches.callback(disk.trim)
        patches.put(nn.Parameter, "__new__", staticmethod(new))
        patches.wrap(nn.Module, CONVERT_TENSORS, converting)
        patches.enter_context(
            nn.modules.module.register_module_parameter_registration_hook(lambda *each: keep(each[2]))
        )
        if _ONE_AT_A_TIME not in os.environ:
            os.environ[_ONE_AT_A_TIME] = "1"
            patches.callback(os.environ.pop, _ONE_AT_A_TIME, None)
        yield
