"""Turns what the user's loop does into a run's history and events."""

import time
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from dlnb.core.errors import Notice
from dlnb.core.events import Ended, Event, Noted, Offloaded, StageSummary, Stepped, Timed, Weighed
from dlnb.core.patches import Patches
from dlnb.pipeline.common.trees import tensors
from dlnb.pipeline.own_loop.passes.blocks import BlockCalls
from dlnb.pipeline.own_loop.placement.arrangement import Arrangement
from dlnb.pipeline.own_loop.placement.optimizers import weights_of
from dlnb.pipeline.plans.plan import Plan
from dlnb.pipeline.run_state import lineage
from dlnb.pipeline.run_state.history import History, details_of
from dlnb.pipeline.runtime.timeline import Timeline
from dlnb.pipeline.training.comparison import optimizer_settings
from dlnb.pipeline.training.run import Run
from dlnb.pipeline.view import View

_SAMPLE_EVERY = 1.0  # Seconds between two timelines. On a GPU, each waits for the device.


class Progress:
    blocks: BlockCalls

    def __init__(self, view: View, model: nn.Module, settings: dict[str, str]) -> None:
        self._view, self._history = view, History()
        self.run = Run(self._history, Plan((), (), 1, "1f1b", "never", 1), None, view)  # type: ignore[arg-type]
        self.counts = True  # False while dlnb itself calls the model.
        self.epoch: Callable[[], int] = int  # An adapter may know it.
        self._is_open, self._is_new_plan, self._said = False, False, set[str]()
        self._waiting: list[Event] = []
        self.run._record.describe(settings)
        self._at_start = lineage.fingerprint(model)
        self._waiting += map(Noted, lineage.origin(self._at_start))
        self._loss: Any = None
        self._unscaled: tuple[Callable[[], Any], Tensor] | None = None  # A GradScaler's result, and its input.
        self._rows = self._call_rows = 0
        self._began = self._sampled_at = self._step_began = time.perf_counter()

    def install(self, patches: Patches) -> None:
        scale, update = torch.amp.GradScaler.scale, torch.amp.GradScaler.update

        def scaled(scaler: Any, outputs: Any) -> Any:
            result = scale(scaler, outputs)
            self._unscaled = (weakref.ref(result), outputs.detach()) if isinstance(outputs, Tensor) else None
            return result

        def updated(*args: Any, **kwargs: Any) -> None:  # After an overflow, the scaler has left the step out.
            update(*args, **kwargs)
            self._end_step()

        patches.wrap(torch.amp.GradScaler, "scale", scaled)
        patches.wrap(torch.amp.GradScaler, "update", updated)

    def note(self, text: str, warning: bool = False) -> None:
        if text not in self._said:
            self._said.add(text)
            self._emit(Noted(text, warning))

    def warn(self, text: str) -> None:
        self.note(text, warning=True)

    def on_plan(self) -> None:
        arrangement, turns = self.blocks.arrangement, self.blocks.turns
        plan, is_first = _plan(arrangement, self.blocks.evictor.has_recomputed), not self._is_open
        if is_first or turns.last != len(arrangement.devices) - 1:
            turns.last, turns.timeline = len(arrangement.devices) - 1, Timeline(arrangement.devices, True)
        if is_first:
            self._began = self._step_began = time.perf_counter()
            self._view.open([plan._started(), *self._waiting])
            self._is_open = True
        elif (str(plan), plan.layers) != (str(self.run.plan), self.run.plan.layers):
            self._emit(plan._started())
        self.run.plan = plan
        if arrangement.is_compiled:
            self.note("The model runs without torch.compile in this cell.")
        self._is_new_plan = True

    def on_call(self, _: nn.Module, args: Any, kwargs: Any) -> None:
        if self._is_new_plan:
            self._is_new_plan, arrangement = False, self.blocks.arrangement
            # Without dlnb the layers would run where the inputs are, even if the plan has had to move them there.
            places = {*arrangement.devices, *(each.device for each in tensors((args, kwargs)) if each.dim())}
            is_elsewhere = arrangement.placement.moved and len(places) > 1
            if (is_elsewhere or (arrangement.fixed.chunks or 1) > 1) and _has_dropout(arrangement.blocks.model):
                self.note("Dropout has other masks than without dlnb, since the layers run on other devices or rows.")
        if torch.is_grad_enabled() and not self._call_rows:
            self._call_rows = next((len(each) for each in tensors((args, kwargs)) if each.dim()), 0)

    def on_loss(self, roots: Any) -> None:
        if self._unscaled and self._unscaled[0]() is roots:
            roots = self._unscaled[1]
        if self.counts and isinstance(roots, Tensor) and roots.numel() == 1:
            loss = roots.detach().float().sum()
            self._loss = loss if self._loss is None else self._loss + loss.to(self._loss.device)
            self._rows += self._call_rows
        self._call_rows, self._unscaled = 0, None

    def on_step(self, optimizer: Optimizer) -> None:
        """Only the steps of the user's model count, and not those of a discriminator beside it."""
        if optimizer is not self.run.optimizer:
            if set(self.blocks.arrangement.models.roots[0].parameters()).isdisjoint(weights_of(optimizer)):
                self._loss, self._rows = None, 0
                return
            self.run.optimizer = optimizer
            self.run._record.describe(optimizer_settings(optimizer))
        self._end_step()

    def close(self, status: str, error: str) -> None:
        self.run.status = status
        if self._is_open:
            lineage.remember(self.blocks.arrangement.models.roots[0], self._at_start, self.run.name)
            self._view.close(Ended(status, time.perf_counter() - self._began, error))
        elif status == "finished":
            warnings.warn("The model was not called, so dlnb had nothing to do.", Notice, stacklevel=1)
        self.run._ended.set()

    def weigh(self) -> None:
        arrangement = self.blocks.arrangement
        if arrangement.devices and self._is_open:
            self.on_plan()
            arrangement.budget.note()
            self._emit(Weighed(arrangement.budget.peaks(arrangement.devices, [1] * len(arrangement.devices))))

    def _end_step(self) -> None:
        if self._loss is None or not self._is_open:
            return
        arrangement, turns, history = self.blocks.arrangement, self.blocks.turns, self._history
        rate = float(self.run.optimizer.param_groups[0].get("lr") or 0) if self.run.optimizer else 0.0
        history.add(
            self.epoch(), self._loss.item(), rate, details_of(self.run.optimizer) if self.run.optimizer else None
        )
        now = time.perf_counter()
        self._emit(Stepped(history.step, history.epochs[-1], history.losses[-1], rate, self._rows, now - self._began))
        if turns.timeline and (spans := turns.timeline.spans()):
            start = min(span.start for span in spans)
            spans = tuple(span._replace(start=span.start - start, end=span.end - start) for span in spans)
            self.weigh()
            self._emit(Timed(history.step, spans, now - self._step_began))
            if arrangement.offload:
                tiers, seconds = arrangement.tiers, now - self._sampled_at
                self._emit(Offloaded(*tiers.use(), min(1.0, tiers.waited / seconds), 3600 * tiers.written / seconds))
                tiers.waited = tiers.written = 0
            self._sampled_at = now
        is_due = history.step == 1 or 2 * now - self._step_began - self._sampled_at > _SAMPLE_EVERY
        turns.timeline = Timeline(arrangement.devices, True) if is_due else None
        self._loss, self._rows, turns.chunk, self._step_began = None, 0, 0, now
        if self.run._stop_asked:  # The loop is the user's, so only an exception can end it.
            raise KeyboardInterrupt

    def _emit(self, event: Event) -> None:
        (self._view.emit if self._is_open else self._waiting.append)(event)


def _plan(arrangement: Arrangement, recomputes: bool) -> Plan:
    blocks, stage_of, layers = arrangement.blocks.items, arrangement.stage_of, []
    for stage, device in enumerate(arrangement.devices):
        own = [block for block in blocks if stage_of[block.index] == stage]
        weights = {each for block in own for each in block.tensors if isinstance(each, nn.Parameter)}
        kinds, first = tuple(block.kind for block in own), own[0].name if own else ""
        layers.append(StageSummary(kinds, str(device), sum(map(torch.numel, weights)), stage, first))
    return Plan(
        tuple(len(stage.layers) for stage in layers),
        tuple(map(str, arrangement.devices)),
        arrangement.fixed.chunks or 1,
        "1f1b",
        "always" if recomputes else "never",
        len(layers),
        layers=tuple(layers),
        offload=arrangement.offload,
    )


def _has_dropout(model: nn.Module) -> bool:
    rates = (value for part in model.modules() for name, value in vars(part).items() if name == "p" or "drop" in name)
    return any(isinstance(rate, float) and rate > 0 for rate in rates)
