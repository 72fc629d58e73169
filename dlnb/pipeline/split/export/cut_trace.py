"""Cuts a trace into pieces, one for each block, that run on any device."""

import threading
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from dlnb.pipeline.common import autograd_graphs
from dlnb.pipeline.common.torch_internals import TRACING, written
from dlnb.pipeline.common.trees import tensors
from dlnb.pipeline.model import batchnorm
from dlnb.pipeline.split.export.trace import PREFIX, Trace, Untraceable

_aten = torch.ops.aten
_Nodes = list[fx.Node]
_HERE = threading.local()


@dataclass(frozen=True)
class Piece:
    """The code of one block. Values pass between pieces by the names of their nodes in the trace."""

    code: fx.GraphModule
    inputs: list[str]
    writes: frozenset[str]  # The inputs that the code changes in place.
    weights: list[str | Tensor]
    norms: list[str]
    outputs: list[str]
    live_after: list[str]  # The values that later pieces need.
    modules_begun: list[str]  # The modules that are first called in this piece.

    def run(self, live: dict[str, Any], weights: list[Any], device: torch.device) -> dict[str, Any]:
        _HERE.device = device
        live = live | {name: _copy(live[name]) for name in self.writes}
        live.update(zip(self.outputs, self.code.forward(*(live[name] for name in self.inputs), *weights), strict=True))
        return {name: live[name] for name in self.live_after}


def calls(trace: Trace, cut_points: Collection[str]) -> dict[fx.Node, str]:
    """The first node and the name of each call of a cut point that uses weights. A second call of x is named x@1."""
    starts: dict[str, tuple[fx.Node, str]] = {}
    with_weights = set()
    for node in _operations(trace):
        for call, path in _stack(node).items():
            if path in cut_points:
                starts.setdefault(call, (node, path))
                if any(isinstance(trace.weights.get(source), str) for source in node.all_input_nodes):
                    with_weights.add(call)
                break
    found, counts = {}, Counter[str]()
    for node, path in (start for call, start in starts.items() if call in with_weights):
        found[node] = f"{path}@{counts[path]}" if counts[path] else path
        counts[path] += 1
    return found


def cut(trace: Trace, starts: dict[fx.Node, str], names: Sequence[str]) -> list[Piece]:
    """A piece for each of `names`. A piece is empty if this trace doesn't call its module in that order."""
    groups: list[list[fx.Node]] = [[] for _ in names]
    current = 0
    for node in _operations(trace):
        if starts.get(node) in names:
            current = max(current, names.index(starts[node]))
        groups[current].append(node)
    for module in trace.root.modules():
        if module is not trace.root and isinstance(module, fx.GraphModule):
            _make_portable(module, trace.device)
    needed = dict.fromkeys(node for node in results(trace) if node not in trace.weights)
    pieces, begun = [], set[str]()
    modules_begun = []
    for group in groups:
        paths = dict.fromkeys(path for node in group for path in _stack(node).values())
        modules_begun.append([path for path in paths if path not in begun])
        begun.update(paths)
    for group, modules in zip(groups[::-1], modules_begun[::-1], strict=True):
        own = set(group)
        sources = dict.fromkeys(source for node in group for source in node.all_input_nodes if source not in own)
        inputs = [node for node in sources if node.op != "get_attr" and node not in trace.weights]
        weights = [node for node in sources if node in trace.weights]
        before = dict.fromkeys([*(node for node in needed if node not in own), *inputs])
        pieces.append(_piece(trace, group, inputs, weights, list(needed), _written(group, before), modules))
        needed = before
    return pieces[::-1]


def results(trace: Trace) -> list[fx.Node]:
    (output,) = trace.root.graph.find_nodes(op="output")
    if any(node in trace.weights for node in output.args[0]):
        raise Untraceable("the model returns one of its weights as it is")
    return list(output.args[0])


def _operations(trace: Trace) -> list[fx.Node]:
    checks = TRACING.metadata_check  # These would tie the trace to the device that it was made on.
    return [node for node in trace.root.graph.nodes if node.op == "call_function" and node.target is not checks]


def _stack(node: fx.Node) -> dict[str, str]:
    """The calls of modules that `node` is inside, outermost first, with the modules' paths."""
    stack = node.meta.get("nn_module_stack") or {}
    return {call: path.removeprefix(PREFIX) for call, (path, _) in stack.items() if path.startswith(PREFIX)}


def _memory(node: fx.Node) -> set[int]:
    return set(map(autograd_graphs.storage, tensors(node.meta.get("val"))))


def _written(group: list[fx.Node], live: Collection[fx.Node]) -> list[fx.Node]:
    found = []
    for node in group:
        for target in written(node.target, node.args, node.kwargs):
            sharing = [each for each in live if isinstance(target, fx.Node) and _memory(each) & _memory(target)]
            if len(sharing) > 1:
                where = next(reversed(_stack(node).values()), "the model")
                raise Untraceable(f"{where} changes a tensor in place while an earlier layer's view of it is in use")
            found += sharing
    return found


def _piece(
    trace: Trace, group: _Nodes, inputs: _Nodes, weights: _Nodes, live_after: _Nodes, writes: _Nodes, modules: list[str]
) -> Piece:
    graph = fx.Graph()
    copies = {node: graph.placeholder(node.name) for node in (*inputs, *weights)}
    owners = {node: next(reversed(_stack(node).values()), "") for node in group}
    observed = [node for node in group if node.target is _aten.batch_norm.default and owners[node] in trace.norms]
    norms = {node: graph.placeholder(f"module_of_{node.name}") for node in observed}
    for node in group:
        if node in norms:
            graph.call_function(batchnorm.observe, (norms[node], copies[node.all_input_nodes[0]]))
        copies[node] = graph.node_copy(node, lambda source: copies.get(source) or graph.get_attr(str(source.target)))
        copies[node].meta = {}
    outputs = [node for node in live_after if node in owners]
    graph.output(tuple(copies[node] for node in outputs))
    code = fx.GraphModule(trace.root, graph)
    _make_portable(code, trace.device)
    return Piece(
        code,
        [node.name for node in inputs],
        frozenset(node.name for node in writes),
        [trace.weights[node] for node in weights],
        [owners[node] for node in observed],
        [node.name for node in outputs],
        [node.name for node in live_after],
        modules,
    )


def _make_portable(module: fx.GraphModule, traced: torch.device) -> None:
    """Replace the device of the trace with that of whichever stage runs the code."""
    graph = module.graph
    for node in list(graph.nodes):
        if node.target is TRACING.metadata_check:
            graph.erase_node(node)
            continue
        if node.target is _aten.view.default:  # Another device's kernels may give other strides.
            node.target = _aten.reshape.default

        def portable(item: Any, node: fx.Node = node) -> Any:
            autocasts = node.target is TRACING.with_autocast and item == traced.type
            if autocasts or (isinstance(item, torch.device) and item == traced):
                with graph.inserting_before(node):
                    return graph.call_function(_device_type if autocasts else _device)
            return item

        node.args, node.kwargs = tuple(map(portable, node.args)), {k: portable(v) for k, v in node.kwargs.items()}
    module.recompile()


def _device() -> torch.device:
    return _HERE.device  # type: ignore[no-any-return]


def _device_type() -> str:
    return _device().type


def _copy(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else type(value)(map(_copy, value))
