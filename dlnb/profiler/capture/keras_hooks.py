"""Reports the steps of Keras's `fit`, on any backend, through the list that calls its callbacks."""

import contextlib
from collections.abc import Callable
from typing import Any

from dlnb.core import broadcast
from dlnb.core.patches import Patches
from dlnb.profiler.capture.step_timer import Stepper


def install(patches: Patches, stepper: Stepper, tell: Callable[[dict[str, Any]], None]) -> None:
    import keras

    first = 0
    pending: Any = None

    def batch_begins(_list: Any, batch: int = 0, *_: Any, **__: Any) -> None:
        nonlocal first
        first, stepper.counts = batch, False
        stepper.begin()

    def batch_ends(callbacks: Any, batch: int = 0, logs: Any = None) -> None:
        nonlocal pending
        # JAX only queues a step. Waiting for the one before keeps the device busy, and the times true.
        if hasattr(pending, "block_until_ready"):
            with contextlib.suppress(RuntimeError):  # Keras's own next read raises it.
                pending.block_until_ready()
        pending = logs.get("loss") if isinstance(logs, dict) else None
        # With steps_per_execution there are several, and Keras counts on past the epoch's end.
        end = min(batch + 1, (getattr(callbacks, "params", None) or {}).get("steps") or batch + 1)
        stepper.end_step(max(1, end - first))

    def between(*_: Any, **__: Any) -> None:
        tell({"backend": keras.backend.backend()})
        stepper.pause()
        stepper.counts = True

    def after(name: str, report: Callable[..., None]) -> None:
        original = getattr(keras.callbacks.CallbackList, name)

        def hook(callbacks: Any, *args: Any, **keywords: Any) -> Any:
            result = original(callbacks, *args, **keywords)
            if stepper.listens():
                report(callbacks, *args, **keywords)
            return result

        patches.wrap(keras.callbacks.CallbackList, name, hook)

    def hear(event: object) -> None:
        if isinstance(event, broadcast.KerasBatch) and stepper.listens():
            (batch_begins if event.logs is None else batch_ends)(None, *event)

    patches.enter_context(broadcast.listening(hear))
    after("on_train_batch_begin", batch_begins)
    after("on_train_batch_end", batch_ends)
    for name in ("on_epoch_begin", "on_epoch_end", "on_train_end"):
        after(name, between)
