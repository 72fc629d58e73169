"""Lists the changes that may speed a loop up, the likeliest first, and those that can't apply to it."""

from typing import Any, NamedTuple

import psutil
import torch
from torch.utils.data import IterableDataset

from dlnb.core.units import plural
from dlnb.machine.cores import usable_cores
from dlnb.profiler.torch_internals import COMPILED_CALL, COMPILED_MODULE
from dlnb.profiler.tuning.observed_loop import Loop

_FUSABLE = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD, torch.optim.Adagrad)
_WORTH_LOADING = 0.03  # If less of a step goes to data, no change to the loader could gain beyond the noise.


class Change(NamedTuple):
    name: str
    group: str  # A combination has at most one change of a group.
    settings: dict[str, Any]
    is_lossy: bool = False  # Whether it computes with fewer bits.
    skipped: str = ""  # Why it is not tried.


def likely(loop: Loop, step: dict[str, float]) -> list[Change]:
    device = next((each.device for each in loop.models.values() if each.device.type != "cpu"), torch.device("cpu"))
    loading = _loader_changes(loop, step, device)
    others = [*_thread_changes(device), *_optimizer_changes(loop), *_model_changes(loop, device)]
    return [*loading, *others] if step["data"] > 0.15 * step["seconds"] else [*others, *loading]


def is_compiled(module: Any) -> bool:
    return COMPILED_MODULE in module._modules or vars(module).get(COMPILED_CALL) is not None


def _loader_changes(loop: Loop, step: dict[str, float], device: torch.device) -> list[Change]:
    share, cores = step["data"] / step["seconds"], usable_cores()
    if not loop.loading or not step["batches"]:
        return [Change("loader workers", "workers", {}, skipped="the loop has no DataLoader")] * (share > 0.1)
    loader, found = loop.loading.loader, []
    now, on_gpu = loader.num_workers, device.type == "cuda"
    if on_gpu and not loader.pin_memory:
        found.append(Change("pin_memory=True", "pinning", {"pin_memory": True}))
    if share < _WORTH_LOADING:
        return [*found, Change("loader workers", "workers", {}, skipped=f"only {share:.0%} of a step waits for data")]
    # Workers that stay are worth their side effects only if the epochs are short.
    is_short = loop.loading.epochs > 1 and step["per_epoch"] / step["batches"] * step["seconds"] < 30
    may_stay = is_short and not loader.persistent_workers and not loop.loading.is_changing
    stay = {"persistent_workers": True} if may_stay else {}
    counts = [max(2, min(cores, 8)), *[max(4, min(2 * cores, 16))] * (share > 0.3)]
    counts = [count for count in counts if count != now] + [2 * now] * (now in counts[-1:] and share > 0.3)
    if isinstance(loader.dataset, IterableDataset):
        why = "each worker would read an IterableDataset in its own way"
        found.append(Change("loader workers", "workers", {}, skipped=why))
        counts = []
    elif now:
        counts.append(0)
    settings = [stay] * bool(now and stay) + [{"num_workers": count} | (stay if count else {}) for count in counts]
    changes = [Change(", ".join(f"{key}={value}" for key, value in each.items()), "workers", each) for each in settings]
    if device.type == "cpu" and counts and not now and (fewer := max(1, cores - counts[0])) < torch.get_num_threads():
        # torch's idle threads spin, so workers may gain only if they get cores of their own.
        name = f"{changes[0].name} + {plural(fewer, 'thread')}"
        changes.append(Change(name, "workers", changes[0].settings | {"threads": fewer}))
    if now:
        more = 2 * (loader.prefetch_factor or 2)
        found.append(Change(f"prefetch_factor={more}", "prefetch", {"prefetch_factor": more}))
    return [*changes, *found]


def _thread_changes(device: torch.device) -> list[Change]:
    now, cores = torch.get_num_threads(), usable_cores()
    physical = min(cores, psutil.cpu_count(False) or cores)
    counts = {physical, cores, max(1, physical // 2)} if device.type == "cpu" else {physical} if now > cores else set()
    return [
        Change(plural(count, "thread"), "threads", {"threads": count}) for count in sorted(counts - {now}, reverse=True)
    ]


def _optimizer_changes(loop: Loop) -> list[Change]:
    groups = [group for each in loop.optimizers for group in each.param_groups]
    if all(group.get("fused") for group in groups):
        return []
    other = next((type(each).__name__ for each in loop.optimizers if type(each) not in _FUSABLE), "")
    return [Change("fused optimizer", "optimizer", {"fused": True}, skipped=other and f"{other} has no fused form")]


def _model_changes(loop: Loop, device: torch.device) -> list[Change]:
    modules, found = [each.module for each in loop.models.values()], []
    weights = [weight for module in modules for weight in module.parameters()]
    is_float32 = any(weight.dtype == torch.float32 for weight in weights)
    if any(each.dim() == 4 and not each.is_contiguous(memory_format=torch.channels_last) for each in weights):
        found.append(Change("channels last", "layout", {"channels_last": True}))
    # accelerate puts its autocast into the model's `forward`, and keeps the original beside it.
    has_autocast = any(call.autocast for call in loop.steps[0]) or any("_original_forward" in vars(m) for m in modules)
    is_recent = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    if is_float32 and not has_autocast:
        if is_recent and torch.get_float32_matmul_precision() == "highest":
            found.append(Change("TF32", "precision", {"tf32": True}, True))
        dtype = "bfloat16" if is_recent or device.type == "cpu" else "float16"
        found.append(Change(f"autocast to {dtype}", "precision", {"autocast": dtype}, True))
    if not all(map(is_compiled, modules)):
        found.append(Change("torch.compile", "compile", {"compile": True}))
    return found
