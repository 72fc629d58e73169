"""Runs a check: traces the training step, reads the trace, asks the TPU compiler, and explains its answer."""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras

from dlnb.core.errors import Error
from dlnb.core.patches import Patches
from dlnb.tpu import view
from dlnb.tpu.backends.select import current_backend
from dlnb.tpu.checking import cache_key, input_shapes, rules
from dlnb.tpu.checking.layer_calls import LayerCalls
from dlnb.tpu.compiler import batch_search, client
from dlnb.tpu.compiler.client import Answer, Compiler
from dlnb.tpu.compiler.targets import Target
from dlnb.tpu.keras_step import accept_model, host_layers, state_copy
from dlnb.tpu.keras_step.step import Step, round_up
from dlnb.tpu.report import Finding, Report, Reports

_SUSPECTS = 40  # The most layers to compile by themselves, in search of the one that the compiler refuses.
_BLOCKING = ("host-op", "dynamic-shape")
_cached_reports: weakref.WeakKeyDictionary[Any, dict[Any, Report]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Request:
    rows: int
    sample: Any
    mixed: bool
    largest: bool


@dataclass
class Attempt:
    """The result of tracing the step at one batch size."""

    layer_calls: LayerCalls
    findings: list[Finding]
    module: str = ""
    batch_arguments: int = 0
    error: Exception | None = None


def run(model: Any, request: Request, targets: list[Target], progress: Any) -> Reports:
    reports = Reports()
    with view.checking(model.name, progress) as live, contextlib.closing(Compiler()) as compiler:
        check, fingerprint = _Check(model, request, compiler, live.emit), cache_key.fingerprint(model)
        shapes = None if request.sample is None else input_shapes.signature(model, request.sample)
        for target in targets:
            key = (fingerprint, shapes, target, request.rows, request.mixed, request.largest, client.why_unavailable())
            known = _cached_reports.setdefault(model, {})
            report = known.get(key) or check.report(target)
            if fingerprint and (report.compiles is not None or report.memory_bytes):
                known[key] = report
            reports.append(dataclasses.replace(report, findings=list(report.findings), _shown=live))
            live.emit(reports[-1])
    return reports


class _Check:
    def __init__(self, model: Any, request: Request, compiler: Compiler, doing: Callable[[str], None]) -> None:
        self._model, self._request, self._compiler, self._doing = model, request, compiler, doing
        self._state: state_copy.StateCopy | None = None
        self._attempts: dict[int, Attempt] = {}  # By batch size. All targets share them.

    def report(self, target: Target) -> Report:
        if self._state is None:  # Not in `__init__`, since a cached report needs no copy.
            self._state = state_copy.StateCopy(self._model)
            with self._state.in_place():
                self._step = Step(self._model, self._request.mixed)
        with self._state.in_place():
            return self._report(target)

    def _report(self, target: Target) -> Report:
        model, rows = self._model, self._request.rows
        report = Report(model.name, target.name, target.devices, rows, target.capacity)
        size = round_up(rows, target.devices)
        attempt = self._attempt(size)
        found = [*attempt.findings, *rules.in_settings(model, self._step.host.layers)]
        found += [rules.unfixed_length(*each) for each in input_shapes.unfixed_length(model)]
        advice = [*rules.uneven(rows, target), *rules.padding(attempt.layer_calls.calls, target, rows)]
        facts: dict[str, Any]
        if isinstance(attempt.error, input_shapes.UnfixedLength):
            facts = {"reason": "The input has no fixed size to compile for."}
        elif attempt.error:
            facts = {"compiles": False}
        elif reason := client.why_unavailable():
            facts = {"reason": reason} | (self._estimate(size, target, reason, found) if client.can_estimate() else {})
        else:
            answer = self._ask(size, target)
            facts = _facts(answer, target)
            if facts.get("fits") is False:
                found.insert(0, rules.too_large(answer, attempt.layer_calls.calls, target, self._request.mixed))
            elif answer.error and not any(each.kind in _BLOCKING for each in attempt.findings):
                what = f"is refused by the TPU compiler: {rules.summarise(answer.error)}"
                culprit = attempt.layer_calls.owner_of(answer.error) or self._culprit(attempt.layer_calls, target)
                found.insert(0, rules.finding("unsupported", culprit, what))
            if self._request.largest and facts.get("fits") is not None:
                facts["largest_batch"] = batch_search.largest(lambda size: self._need(size, target), size, target)
        unique: dict[Any, Finding] = {}
        for each in [*found, *advice]:
            unique.setdefault((each.kind, each.layer), each)
        return dataclasses.replace(report, findings=list(unique.values()), **facts)

    def _estimate(self, size: int, target: Target, reason: str, found: list[Finding]) -> dict[str, Any]:
        """Asks XLA's CPU compiler, which gives no verdict. What it refuses is added to `found`."""
        attempt, answer = self._attempt(size), self._ask(size, target)
        if answer.error and not any(each.kind in _BLOCKING for each in attempt.findings):
            what = f"is refused by XLA's CPU compiler, though the TPU's may take it: {rules.summarise(answer.error)}"
            culprit = attempt.layer_calls.owner_of(answer.error) or self._culprit(attempt.layer_calls, target)
            found.insert(0, rules.finding("unsupported", culprit, what))
        if answer.error or answer.unavailable:
            return {"reason": f"{reason} {rules.summarise(answer.unavailable)}".strip()}
        words = "The figures are estimates, from compiling the same step for CPUs. A TPU pads its tensors, and fuses "
        words += "other operations."
        words += " By this estimate, the step doesn't fit." * ((answer.memory or 0) > target.capacity)
        words += " Only the TPU's compiler can find the largest batch." * self._request.largest
        return _facts(answer, target) | {"compiles": None, "fits": None, "reason": f"{words} {reason}"}

    def _attempt(self, size: int) -> Attempt:
        if size in self._attempts:
            return self._attempts[size]
        self._doing(f"Tracing a step of {size:,} rows")
        attempt = self._attempts[size] = Attempt(LayerCalls(), [])
        try:
            with Patches() as patches:
                attempt.layer_calls.install(patches, self._model)
                batch = input_shapes.shaped(input_shapes.batch(self._step, self._request.sample), size)
                self._step.build(batch)
                attempt.layer_calls.calls.clear()
                attempt.layer_calls.raised = None
                traced = current_backend().trace(self._step, batch)
        except Error:
            raise
        except Exception as error:
            attempt.error = error
            attempt.findings += self._untraceable(attempt.layer_calls, error)
            return attempt
        attempt.findings += rules.in_graph(traced.operations, attempt.layer_calls, self._model)
        try:
            attempt.module, attempt.batch_arguments = traced.lower(), traced.batch_arguments
        except Exception as error:
            attempt.error = error
            if not any(each.kind in _BLOCKING for each in attempt.findings):
                part = attempt.layer_calls.owner_of(str(error)) or self._culprit(attempt.layer_calls, None)
                attempt.findings.append(rules.raised(error, part))
        return attempt

    def _untraceable(self, layer_calls: LayerCalls, error: Exception) -> list[Finding]:
        """Explains an error in tracing, or raises if the fault is the batch's or dlnb's and not the model's."""
        model, part = self._model, layer_calls.raised
        if isinstance(error, input_shapes.UnfixedLength) or isinstance(part, host_layers.TABLES):
            return []  # `_report` has a finding for each of these.
        in_model = part or accept_model.overrides(model, "call", "train_step", "compute_loss", "compute_metrics")
        if not in_model and (self._request.sample is None or not isinstance(error, ValueError)):
            raise error
        found = rules.raised(error, part or model)
        own_targets = accept_model.overrides(model, "train_step", "compute_loss")
        is_guessed = self._request.sample is None and (own_targets or not host_layers.graph(model))
        if found.kind == "unsupported" and (isinstance(part, str) or is_guessed or not _user_code_id(part or model)):
            raise input_shapes.sample_error(model, self._request.sample is not None, found.evidence) from None
        return [found]

    def _ask(self, size: int, target: Target) -> Answer:
        attempt = self._attempt(size)
        self._doing(f"Compiling a step of {size:,} rows for {'CPUs' if client.why_unavailable() else target.name}")
        return self._compiler.ask(attempt.module, attempt.batch_arguments, target)

    def _need(self, size: int, target: Target) -> tuple[bool, int | None]:
        if self._attempt(size).error:
            return False, None
        answer = self._ask(size, target)
        return _facts(answer, target).get("fits") is True, answer.need

    def _culprit(self, layer_calls: LayerCalls, target: Target | None) -> Any:
        """Finds a layer that fails by itself. It tries the user's layers first, and inner ones before outer ones."""
        calls = {
            (type(call.layer), str(call.outputs and call.outputs[0].shape), _user_code_id(call.layer)): call
            for call in layer_calls.calls
        }
        suspects = [call for call in calls.values() if call.layer is not self._model]
        for call in sorted(suspects, key=lambda call: not _user_code_id(call.layer))[:_SUSPECTS]:
            self._doing(f"Trying {call.layer.name} by itself")
            try:
                traced = current_backend().trace_layer(call.layer, call.args, call.keywords)
            except Exception:
                continue
            try:
                module = traced.lower()
            except Exception:
                return call.layer
            if target and (answer := self._compiler.ask(module, 0, target)).error and not answer.is_too_large:
                return call.layer
        return self._model


def _user_code_id(layer: Any) -> int:
    """The id of a layer that has the user's code. It is 0 for Keras's own layers, which type and shape tell apart."""
    return id(layer) if not accept_model.is_keras(layer) or isinstance(layer, keras.layers.Lambda) else 0


def _facts(answer: Answer, target: Target) -> dict[str, Any]:
    if answer.unavailable:
        return {"reason": rules.summarise(answer.unavailable)}
    if answer.error:
        return {"compiles": False} | ({"fits": False, "memory_bytes": answer.need} if answer.is_too_large else {})
    # A lower bound: a device must do its arithmetic, and must read and write its state once.
    seconds = max((answer.flops or 0) / target.peak, 2 * (answer.state or 0) / target.bandwidth)
    figures = {"memory_bytes": answer.memory, "flops": (answer.flops or 0) * target.devices, "step_seconds": seconds}
    return {"compiles": True, "fits": True, **figures}
