"""One recording of the model's forward by torch.export, and the batches that it is right for."""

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
from dlnb.pipeline.common.torch_internals import expression
from dlnb.pipeline.common.trees import map_tensors, tensors
from dlnb.pipeline.model.batchnorm import batch_norms
from dlnb.pipeline.rng import random_ops
from dlnb.pipeline.split.blocks import Values, unsplit

PREFIX = "model."  # Of the model's own names, inside the wrapper that is exported.


class Untraceable(Exception):
    """Its text says where and why a split would fail or change the model."""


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
        self._sizes = list(map(expression, sizes))
        self._conditions: list[Any] = []
        self._ranges: dict[Any, Any] = {}
        self._known: dict[tuple[int, ...], bool] = {}
        if scope := next((size.node.shape_env for size in sizes if isinstance(size, torch.SymInt)), None):
            deferred = [check for checks in scope.deferred_runtime_asserts.values() for check in checks]
            self._conditions = [check.expr for check in (*scope.guards, *deferred)]
            self._conditions += [sympy.Eq(*pair) for pair in scope.replacements.items()]
            self._ranges = dict(scope.var_to_range)

    def accept(self, found: list[Tensor]) -> bool:
        sizes = tuple(size for tensor in found for size in tensor.shape)
        if sizes not in self._known:
            self._known[sizes] = self._hold(sizes)
        return self._known[sizes]

    def _hold(self, sizes: tuple[int, ...]) -> bool:
        pairs = list(zip(self._sizes, sizes, strict=True))
        values = {expected: sympy.Integer(size) for expected, size in pairs if getattr(expected, "is_Symbol", False)}
        return (
            all(
                (expected if isinstance(expected, int) else expected.xreplace(values)) == size
                for expected, size in pairs
            )
            and all(int(value) in self._ranges[symbol] for symbol, value in values.items() if symbol in self._ranges)
            # A condition on a size that depends on the data stays undecided here, and the graph checks it.
            and not any(condition.xreplace(values) in (sympy.false, False) for condition in self._conditions)
        )


class _Unread:
    """Stands for a text or a list in the batch. If the trace never looks at it, it may change freely."""

    __slots__ = ()

    def _refuse(self, *_: object) -> Any:
        raise Untraceable("the model reads a value of the batch that is not a tensor")

    __getattr__ = __bool__ = __len__ = __iter__ = __getitem__ = __eq__ = __str__ = __format__ = _refuse
    __hash__ = _refuse


def hide(values: Values, rows: int, stand_in: Any) -> Values:
    """`values` with `stand_in` for its texts, and for lists of one plain item for each row."""

    def hidden(value: Any) -> Any:
        listed = isinstance(value, list | tuple) and len(value) == rows and not tensors(value)
        return stand_in if listed or isinstance(value, str) else value

    keywords = {name: hidden(value) for name, value in values["keywords"].items()}
    return {"inputs": tuple(map(hidden, values["inputs"])), "keywords": keywords}


def structure(value: Any, seen: dict[int, int] | None = None) -> object:
    """All of `value` that a trace fixes, but for sizes above one."""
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
    """Call this inside `untouched`. With `hidden_rows`, it fails if the model reads what `hide` hides."""
    call, outputs = unsplit(model).items[0].call, []

    class Flat(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, flat: list[Tensor]) -> list[Tensor]:
            given = iter(flat)
            inputs = map_tensors(lambda _: next(given), values)
            output = call(self.model, hide(inputs, hidden_rows, _Unread()) if hidden_rows else inputs)["output"]
            outputs.append(output)
            return tensors(output)

    norms = {norm for norm in batch_norms(model) if norm.track_running_stats}
    with _on_one_device(model) as device, _quiet(), autocast(device, precision), torch.enable_grad():
        flat = [tensor.detach().to(device).clone(memory_format=torch.contiguous_format) for tensor in tensors(values)]
        sizes = [{axis: Dim.AUTO for axis, size in enumerate(tensor.shape) if size > 1} for tensor in flat]
        try:
            for norm in norms:
                norm.track_running_stats = False
            with random_ops.random_operators(None):  # A background run's generators must not enter the trace.
                program = torch.export.export(Flat(), (flat,), dynamic_shapes=(sizes,), strict=False)
        finally:
            for norm in norms:
                norm.track_running_stats = True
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
    """Tracing reads no values, so weights that are spread get stand-ins whose memory is never touched."""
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
    """A failed export prints its whole graph, and we say what matters in a line."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)
