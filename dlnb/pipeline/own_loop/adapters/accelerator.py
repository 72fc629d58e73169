"""Learns from accelerate, which Hugging Face's trainers use too, that no update follows a backward pass."""

import sys
from typing import Any

from dlnb.core.patches import Patches
from dlnb.pipeline.own_loop.patches.calls import Calls
from dlnb.pipeline.own_loop.progress import Progress


def install(library: str, calls: Calls, _: Progress, patches: Patches) -> None:
    kind = sys.modules[library].Accelerator
    backward, prepare = kind.backward, kind.prepare

    def backward_of_micro_batch(accelerator: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        with calls.overlap.micro_batch(is_last=getattr(accelerator, "sync_gradients", True)):
            return backward(accelerator, *args, **kwargs)

    def prepared(accelerator: Any, *args: Any, **kwargs: Any) -> Any:
        calls.arrangement.expect_accumulation(getattr(accelerator, "gradient_accumulation_steps", 1))
        return prepare(accelerator, *args, **kwargs)

    patches.wrap(kind, "backward", backward_of_micro_batch)
    patches.wrap(kind, "prepare", prepared)
