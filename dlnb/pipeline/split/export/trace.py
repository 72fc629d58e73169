"""Traces the model's forward with torch.export, and tells which batches a trace is valid for."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor, fx, nn
from torch.export import Dim
from torch.export.graph_signature import InputKind, OutputKind

from dlnb.pipeline.common.devices import CPU, autocast, own_tensors
from dlnb.pipeline.common.torch_internals import shape_assumptions
from dlnb.pipeline.common.trees import map_tensors, tensors, with_tensors
from dlnb.pipeline.model.batchnorm import batch_norms, without_running_stats
from dlnb.pipeline.rng import random_ops
from dlnb.pipeline.split.blocks import Values, call_model

PREFIX = "model."  # The exported wrapper puts this before the model's own names.


class Untraceable(Exception):
    """The message says where and why a split would fail or would change the model."""


@dataclass(frozen=True)
class Trace:
    root: fx.GraphModule
    inputs: list[fx.Node]  # One for each of the batch's tensors.
    weights: dict[fx.Node, str | Tensor]  # A name in the model, or a constant.
    output: Any  # The model's output, with a dummy in the place of each tensor.
    device: torch.device
    norms: frozenset[str]  # The BatchNorms whose running statistics were left out.


class Shapes:
    """What a trace assumed of its inputs' shapes: sizes that it fixed, and branches that it took."""

    def __init__(self, inputs: list[fx.Node]) -> None:
        sizes = [size for node in inputs for size in node.meta["val"].shape]
        self._sizes, self._conditions, substitutions, self._ranges = shape_assumptions(sizes)
        self._conditions += [sympy.Eq(*pair) for pair in substitutions.items()]
        self._known: dict[tuple[int, ...], bool] = {}

    def accept(self, found: list[Tensor]) -> bool:
        sizes = tuple(size for tensor in found for size in tensor.shape)
        if sizes not in self._known:
            self._known[sizes] = self._hold(sizes)
        return self._known[sizes]

    def _hold(self, sizes: tuple[int, ...]) -> bool:
        pairs = list(zip(self._sizes, sizes, strict=True))
        values = {expected: sympy.Integer(size) for expected, size in pairs if getattr(expected, "is_Symbol", False)}
        return (
            all((each if isinstance(each, int) else each.xreplace(values)) == size for each, size in pairs)
            and all(int(value) in self._ranges[symbol] for symbol, value in values.items() if symbol in self._ranges)
            # A condition on a size that depends on the data stays undecided here, and the graph checks it.
            and not any(condition.xreplace(values) in (sympy.false, False) for condition in self._conditions)
        )


class _Unread:
    """Replaces a string or list of the batch while tracing. If the model never reads it, the trace fits any value."""

    __slots__ = ()

    def _refuse(self, *_: object) -> Any:
        raise Untraceable("the model reads a value of the batch that is not a tensor")

    __getattr__ = __bool__ = __len__ = __iter__ = __getitem__ = __eq__ = __str__ = __format__ = _refuse
    __hash__ = _refuse


def hide(values: Values, rows: int, stand_in: Any) -> Values:
    """`values` with `stand_in` in place of its strings, and of its lists that have one plain item for each row."""

    def hidden(value: Any) -> Any:
        listed = isinstance(value, list | tuple) and len(value) == rows and not tensors(value)
        return stand_in if listed or isinstance(value, str) else value

    keywords = {name: hidden(value) for name, value in values["keywords"].items()}
    return {"inputs": tuple(map(hidden, values["inputs"])), "keywords": keywords}


def structure(value: Any, seen: dict[int, int] | None = None) -> object:
    """Everything about `value` that a trace depends on, except sizes above one."""
    seen = {} if seen is None else seen
    if isinstance(value, Tensor):
        return seen.setdefault(id(value), len(seen)), value.dtype, tuple(min(size, 2) for size in value.shape)
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        raise Untraceable("the model returns a number that is not a tensor")
    if isinstance(value, Mapping):
        return type(value), *((key, structure(item, seen)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return type(value), *(structure(item, seen) for item in value)
    if tensors(value):
        return type(value), structure(vars(value), seen)
    return type(value), value.tobytes() if hasattr(value, "tobytes") else repr(value)


def record(model: nn.Module, values: Values, precision: torch.dtype | None, hidden_rows: int | None) -> Trace:
    """Call this inside `sandboxed`. With `hidden_rows`, tracing fails if the model reads a value that `hide` hides."""
    outputs = []

    class Flat(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, flat: list[Tensor]) -> list[Tensor]:
            inputs = with_tensors(values, flat)
            output = call_model(self.model, hide(inputs, hidden_rows, _Unread()) if hidden_rows else inputs)["output"]
            outputs.append(output)
            return tensors(output)

    norms = {norm for norm in batch_norms(model) if norm.track_running_stats}
    with _on_one_device(model) as device, _quiet(), autocast(device, precision), torch.enable_grad():
        flat = [tensor.detach().to(device).clone(memory_format=torch.contiguous_format) for tensor in tensors(values)]
        sizes = [{axis: Dim.AUTO for axis, size in enumerate(tensor.shape) if size > 1} for tensor in flat]
        # A background run's generators must not enter the trace.
        with without_running_stats(norms), random_ops.random_operators(None):
            program = torch.export.export(Flat(), (flat,), dynamic_shapes=(sizes,), strict=False)
    if any(spec.kind is not OutputKind.USER_OUTPUT for spec in program.graph_signature.output_specs):
        raise Untraceable("the model replaces one of its buffers as it runs")
    inputs, weights = [], dict[fx.Node, str | Tensor]()
    placeholders = program.graph.find_nodes(op="placeholder")
    for node, spec in zip(placeholders, program.graph_signature.input_specs, strict=True):
        if spec.kind is InputKind.USER_INPUT:
            inputs.append(node)
        elif spec.kind in (InputKind.PARAMETER, InputKind.BUFFER):
            weights[node] = str(spec.target).removeprefix(PREFIX)
        else:
            weights[node] = program.constants[str(spec.target)]
    output = map_tensors(lambda _: torch.empty(0), outputs[-1])
    structure(output)
    names = frozenset(name for name, module in model.named_modules(remove_duplicate=False) if module in norms)
    return Trace(program.graph_module, inputs, weights, output, device, names)


@contextlib.contextmanager
def _on_one_device(model: nn.Module) -> Iterator[torch.device]:
    """Tracing reads no values, so weights on several devices are replaced by empty tensors on the CPU."""
    held = [(module, name, tensor) for module in model.modules() for name, tensor in own_tensors(module)]
    devices = {tensor.device for _, _, tensor in held}
    if len(devices) == 1 and ((device := devices.pop()) == CPU or device.type == "cuda"):
        yield device
        return
    blanks: dict[Tensor, Tensor] = {}
    try:
        for module, name, tensor in held:
            blank = torch.empty(tensor.shape, dtype=tensor.dtype, device=CPU)
            is_weight = name in module._parameters
            blank = blanks.setdefault(tensor, nn.Parameter(blank, tensor.requires_grad) if is_weight else blank)
            vars(module)["_parameters" if is_weight else "_buffers"][name] = blank
        yield CPU
    finally:
        for module, name, tensor in held:
            vars(module)["_parameters" if name in module._parameters else "_buffers"][name] = tensor


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Hides the whole graph that a failed export prints. `verify_trace.explain` gives the reason in one line."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)
