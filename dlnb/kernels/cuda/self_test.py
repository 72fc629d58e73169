"""Runs Triton's kernels on a GPU only after they have matched torch there, and otherwise falls back to torch."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from dlnb.core.errors import Notice
from dlnb.kernels.cuda import torch_fallback
from dlnb.kernels.cuda.interface import DROP_OUTSIDE, Backend, Job

Result = TypeVar("Result")

_checked: set[tuple[Any, ...]] = set()
_broken: set[torch.device] = set()


def run(job: Job, work: Callable[[Backend], Result]) -> Result:
    device = job.values.device
    kinds = (device, *_layout(job), *(None if tensor is None else tensor.dtype for tensor in job[:3]))
    ordered = job.sum_type.is_floating_point and torch.are_deterministic_algorithms_enabled()
    # The check waits for the device, which a graph's capture forbids.
    if device in _broken or ordered or (kinds not in _checked and capturing(device)):
        return work(torch_fallback)
    try:
        from dlnb.kernels.cuda import triton_launch

        with torch.cuda.device_of(job.values):
            if kinds not in _checked:
                _check(triton_launch, job)
                _checked.add(kinds)
            return work(triton_launch)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        words = f"dlnb's kernels don't work on {device}, so it counts with torch's, which are slower: {error!r:.300}"
    result = work(torch_fallback)  # If this fails too, the kernels were not at fault.
    _broken.add(device)
    warnings.warn(words, Notice, stacklevel=1)
    return result


def capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _check(backend: Backend, like: Job) -> None:
    for job, size in _test_cases(like):
        (table, wrong), (expected, expected_wrong) = backend.count(job, size), torch_fallback.count(job, size)
        same = torch.equal(table, expected) and bool(wrong) == bool(expected_wrong)
        if not (same and torch.equal(backend.length(job), torch_fallback.length(job))):
            raise ArithmeticError(f"their counts of {job.values.dtype} in {size} bins differ from torch's")


def _layout(job: Job) -> tuple[bool, bool]:
    """Triton compiles separate variants for several rows, and for a width that is a multiple of 16."""
    return len(job.values) > 1, job.values.shape[1] % 16 == 0


def _test_cases(like: Job) -> Iterator[tuple[Job, int]]:
    """Jobs with the dtypes and layout of `like` and exact sums. They cover each kernel, dropping, and a long run."""
    batched, even = _layout(like)
    rows, width = 1 + batched, 4608 + (not even)
    places = torch.arange(rows * width, device=like.values.device).view(rows, width)

    def made(model: Tensor | None, numbers: Tensor) -> Tensor | None:
        return None if model is None else numbers.to(model.dtype)

    values = torch.where(places < 2100, 5, places * places % 101).to(like.values.dtype)
    job = Job(values, made(like.weights, places % 7), made(like.predicted, places % 13))
    if job.predicted is not None:
        yield from ((job, classes) for classes in (5, 15, 101))
        return
    yield job._replace(mode=DROP_OUTSIDE), 31
    yield from ((job, size) for size in ((2000,) if job.weights is not None else (200, 2000)))
