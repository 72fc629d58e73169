"""Reports the steps of Keras's `fit` to the step timer, on any backend, by hooking `CallbackList`."""

import contextlib
from collections.abc import Callable
from typing import Any

from dlnb.core import broadcast
from dlnb.core.patches import Patches
from dlnb.profiler.capture.step_timer import StepTimer
from dlnb.profiler.store.records import ReportFacts


def install(patches: Patches, timer: StepTimer, report_facts: ReportFacts) -> None:
    import keras

    first = 0
    pending: Any = None

    def batch_begins(_list: Any, batch: int = 0, *_: Any, **__: Any) -> None:
        nonlocal first
        first, timer.counts_steps = batch, False
        timer.begin()

    def batch_ends(callbacks: Any, batch: int = 0, logs: Any = None) -> None:
        nonlocal pending
        # JAX only queues a step. Waiting for the previous step gives true times, and keeps the device busy.
        if hasattr(pending, "block_until_ready"):
            with contextlib.suppress(RuntimeError):  # Keras raises the same error when it next reads the loss.
                pending.block_until_ready()
        pending = logs.get("loss") if isinstance(logs, dict) else None
        # With steps_per_execution, one call has several steps, and Keras counts past the epoch's end.
        end = min(batch + 1, (getattr(callbacks, "params", None) or {}).get("steps") or batch + 1)
        timer.end_step(max(1, end - first))

    def between_epochs(*_: Any, **__: Any) -> None:
        report_facts({"backend": keras.backend.backend()})
        timer.pause()
        timer.counts_steps = True

    def hook_after(name: str, report: Callable[..., None]) -> None:
        original = getattr(keras.callbacks.CallbackList, name)

        def hook(callbacks: Any, *args: Any, **keywords: Any) -> Any:
            result = original(callbacks, *args, **keywords)
            if timer.is_timing():
                report(callbacks, *args, **keywords)
            return result

        patches.wrap(keras.callbacks.CallbackList, name, hook)

    def on_event(event: object) -> None:
        if isinstance(event, broadcast.KerasBatch) and timer.is_timing():
            (batch_begins if event.logs is None else batch_ends)(None, *event)

    patches.enter_context(broadcast.listening(on_event))
    hook_after("on_train_batch_begin", batch_begins)
    hook_after("on_train_batch_end", batch_ends)
    for name in ("on_epoch_begin", "on_epoch_end", "on_train_end"):
        hook_after(name, between_epochs)
