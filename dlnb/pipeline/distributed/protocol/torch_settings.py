"""Copies the global settings of torch that affect results to another process, which would start with the defaults."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from operator import attrgetter
from typing import Any

import torch

Setting = tuple[Callable[[], Any], Callable[[Any], Any]]  # A getter and a setter.


def _functions(read: str, write: str) -> Setting:
    return lambda: attrgetter(read)(torch)(), lambda value: attrgetter(write)(torch)(value)


def _attribute(path: str) -> Setting:
    owner, _, name = f"backends.{path}".rpartition(".")
    read = partial(attrgetter(f"backends.{path}"), torch)
    return read, lambda value: setattr(attrgetter(owner)(torch), name, value)


_SETTINGS: dict[str, Setting] = {
    "dtype": _functions("get_default_dtype", "set_default_dtype"),
    "matmul": _functions("get_float32_matmul_precision", "set_float32_matmul_precision"),
    "deterministic": _functions("get_deterministic_debug_mode", "set_deterministic_debug_mode"),
    "anomaly": (
        lambda: (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
        lambda pair: torch.set_anomaly_enabled(*pair),
    ),
    "flush denormal": (lambda: not torch.tensor(1e-40, dtype=torch.float32, device="cpu"), torch.set_flush_denormal),
    "fast path": _functions("backends.mha.get_fastpath_enabled", "backends.mha.set_fastpath_enabled"),
    **{
        f"{kind} attention": _functions(f"backends.cuda.{kind}_sdp_enabled", f"backends.cuda.enable_{kind}_sdp")
        for kind in ("flash", "mem_efficient", "math", "cudnn")
    },
    "attention's sums": _functions(
        "backends.cuda.fp16_bf16_reduction_math_sdp_allowed", "backends.cuda.allow_fp16_bf16_reduction_math_sdp"
    ),
    **{
        path: _attribute(path)
        for path in (
            *(f"cudnn.{name}" for name in ("enabled", "benchmark", "deterministic", "allow_tf32")),
            *(f"mkldnn.{name}" for name in ("enabled", "deterministic")),
            *(f"cuda.matmul.allow_{kind}_reduced_precision_reduction" for kind in ("fp16", "bf16")),
            "cuda.matmul.allow_fp16_accumulation",
            # These come last and the general ones first, since setting one overwrites those that are more specific.
            "fp32_precision",
            *(f"{part}.fp32_precision" for part in ("cudnn", "cudnn.conv", "cudnn.rnn", "cuda.matmul")),
            *(f"mkldnn.{part}.fp32_precision" for part in ("matmul", "conv", "rnn")),
        )
    },
}


def read() -> dict[str, Any]:
    """Leaves out what this torch lacks, and the older TF32 switches, which raise if the newer ones contradict them."""
    found = {}
    for name, (get, _) in _SETTINGS.items():
        with suppress(AttributeError, RuntimeError):
            found[name] = get()
    return found


def adopt(settings: dict[str, Any]) -> None:
    current = read()
    for name, value in settings.items():
        if current.get(name) != value:
            _SETTINGS[name][1](value)
            current = read()
