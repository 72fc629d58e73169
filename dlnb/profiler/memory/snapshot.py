"""Adds up the memory that each variable, model and optimizer holds. The result refers to none of them."""

import mmap
import re
import sys
from collections import Counter, defaultdict, deque
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from dlnb.core.units import plural
from dlnb.profiler.memory.graphs import NODE_BYTES, Graphs, Node
from dlnb.profiler.memory.objects import Found, Walk, is_a
from dlnb.profiler.memory.roots import Roots
from dlnb.profiler.torch_internals import without_torch_functions

HOST = "cpu"
_SIZED = frozenset(
    map(id, (int, float, bool, complex, type(None), str, bytes, bytearray, list, tuple, dict, set, deque))
)
_OBJECT_BYTES = 200


@dataclass(frozen=True)
class Effort:
    objects: int  # The most objects to read from each group of roots.
    sample: int  # The most items to read from a list.
    nodes: int  # The most autograd nodes to read for a holder.


QUICK, THOROUGH = Effort(20_000, 24, 1500), Effort(300_000, 1000, 50_000)


@dataclass
class Holder:
    name: str
    scope: str
    kind: str  # "variable", "weights", "gradients", "optimizer state" or "activations".
    sizes: Counter[str] = field(default_factory=Counter)  # Bytes by device.
    counts: dict[str, float] = field(
        default_factory=lambda: defaultdict(float)
    )  # Of "graph", "tensor", "array" and other "object".
    aliases: set[str] = field(default_factory=set)  # Other paths to the same object.
    keepers: set[str] = field(default_factory=set)  # Global variables that share its memory.
    examples: list[Found] = field(default_factory=list)  # A few of the tensors, arrays and models that it has.
    is_bounded: bool = False  # A deque with a `maxlen`.

    def contents(self) -> str:
        """Such as "4,000 tensors that keep their graphs"."""
        noun = next((each for each in ("graph", "tensor", "array", "object") if self.counts[each]), "")
        count = round(self.counts[noun])
        if self.kind != "variable":
            return ""
        if noun == "graph":
            return "a tensor that keeps its graph" if count == 1 else f"{count:,} tensors that keep their graphs"
        return plural(count, noun) if count > 1 else ""


class Snapshot:
    """Use `take`."""

    def __init__(self, roots: Roots, effort: Effort) -> None:
        self._roots, self._effort, self._walk = roots, effort, Walk(effort.sample)
        self.holders: dict[tuple[str, str, str], Holder] = {}
        self._storages: dict[tuple[str, int], tuple[Holder, float]] = {}  # With the bytes that were added for it.
        self._layers: dict[int, str] = {}  # A module's path, by its own id and by the ids of its weights.
        self._models: dict[int, str] = {}  # The outermost module's path, by the same ids.
        self._owners: dict[int, Holder] = {}  # By the id of a tensor, an array, a module or a named object.
        self._graphs: dict[int, tuple[Holder, list[tuple[Any, Found]]]] = {}
        self.has_optimizer = False
        self.mapped = 0  # The bytes of arrays that lie in files, and so take no memory until they are copied.

    def path_of(self, module: Any) -> str:
        return self._layers.get(id(module), "")

    def model_of(self, module: Any) -> str:
        """The path of the outermost module that has `module` inside."""
        return self._models.get(id(module), "")

    def keepers_of(self, holder: Holder) -> set[str]:
        """The global variables that must all go to free it."""
        return (holder.keepers | {_root(root) for each in holder.examples for root in self._walk.roots_of(each)}) - {""}

    def fill(self) -> None:
        for group in self._roots.groups:
            for found in self._walk.through(group, self._effort.objects):
                self._add(found)
        self._add_graphs()
        for key, others in self._walk.again.items():
            if holder := self._owners.get(key):
                holder.keepers.update(_root(each) for each in others)
                holder.aliases.update(each.name for each in others if not each.is_inside)

    def _holder(self, name: str, scope: str, kind: str) -> Holder:
        if (name, scope, kind) not in self.holders:
            self.holders[name, scope, kind] = Holder(name, scope, kind, keepers={_root(Found(None, name, scope))})
        return self.holders[name, scope, kind]

    def _add(self, found: Found) -> None:
        value = found.value
        if is_a(value, "torch", "Tensor"):
            return self._add_tensor(found)
        if is_a(value, "torch.nn", "Module"):
            return self._add_module(found)
        self.has_optimizer |= is_a(value, "torch.optim", "Optimizer")
        holder = self._holder(found.name, found.scope, found.kind)
        if not found.is_inside:
            self._owners[id(value)] = holder
            holder.is_bounded = type(value) is deque and value.maxlen is not None
        holder.examples += [found] * (len(holder.examples) < 4)
        if is_a(value, "numpy", "ndarray"):
            self._owners[id(value)] = holder
            holder.counts["array"] += found.times
            key, size, is_mapped = _array_memory(value)
            self.mapped += size * is_mapped
            return self._count(holder, key, 0 if is_mapped else size, found.times)
        is_sized = id(type(value)) in _SIZED
        holder.sizes[HOST] += round(found.times * (sys.getsizeof(value) if is_sized else _OBJECT_BYTES))
        holder.counts["object"] += found.times * (found.is_inside and not is_sized)
        return None

    def _add_module(self, found: Found) -> None:
        """A model's weights count under its own name, even if a list or an optimizer has them too."""
        if id(found.value) in self._models:
            return
        holder = self._owners[id(found.value)] = self._holder(found.name, found.scope, "weights")
        holder.examples.append(found)
        for part in Walk(self._effort.sample).modules(found):
            self._layers.setdefault(id(part.value), part.name)
            self._models.setdefault(id(part.value), found.name)
            if is_a(part.value, "torch", "Tensor") and id(part.value) not in self._owners:
                self._owners[id(part.value)] = holder
                self._add_weight(part.value, holder, found.times)

    def _add_weight(self, tensor: Any, holder: Holder, times: float) -> None:
        self._count(holder, *_tensor_memory(tensor), times)
        if self._roots.is_paused and _read(tensor, "is_leaf") and (gradient := _read(tensor, "grad")) is not None:
            self._count(self._holder(holder.name, holder.scope, "gradients"), *_tensor_memory(gradient), times)

    def _add_tensor(self, found: Found) -> None:
        if id(tensor := found.value) in self._owners:
            self._owners[id(tensor)].keepers.add(_root(found))
            return
        holder = self._owners[id(tensor)] = self._holder(found.name, found.scope, found.kind)
        holder.examples += [found] * (len(holder.examples) < 4)
        has_graph = _read(tensor, "requires_grad") and not _read(tensor, "is_leaf")
        holder.counts["graph" if has_graph else "tensor"] += found.times
        self._add_weight(tensor, holder, found.times)
        if has_graph and self._roots.is_paused:
            self._graphs.setdefault(id(holder), (holder, []))[1].append((_read(tensor, "grad_fn"), found))

    def _count(self, holder: Holder, key: tuple[str, int], size: int, times: float) -> None:
        """Memory that several tensors share counts once, even if only a sample of them was read."""
        if key in self._storages:
            first, added = self._storages[key]
            first.sizes[key[0]] -= round(max(0, added - size))
            first.keepers |= holder.keepers if holder.kind == "variable" else set()
            self._storages[key] = first, min(added, size)
        else:
            holder.sizes[key[0]] += round(size * times)
            self._storages[key] = holder, size * times

    def _add_graphs(self) -> None:
        """What the running forward pass has made counts as activations, whichever variable leads to it."""
        graphs, recent = Graphs(), list[Node]()
        for holder, roots in sorted(self._graphs.values(), key=lambda each: each[0].kind == "activations"):
            left, read = self._effort.nodes, []
            for root, _ in roots:
                if left > 0:
                    read.append(graph := graphs.read(root, left))
                    left -= len(graph.nodes)
            are_apart = not any(graph.is_shared and graph.nodes for graph in read[1:])
            times = sum(found.times for _, found in roots) / len(read) if are_apart else 1
            for graph in read:
                for node in graph.nodes:
                    if node.number >= self._roots.first_node or holder.kind == "activations":
                        recent.append(node)
                    else:
                        self._add_node(node, holder, times * graph.times)
        layer = self.path_of(self._roots.model) or "the model"
        for node in sorted(recent, key=lambda each: each.number):
            # An operation without weights, such as a ReLU, counts toward the latest module that had some.
            layer = next((self._layers[id(x)] for x in (*node.weights, *node.saved) if id(x) in self._layers), layer)
            self._add_node(node, self._holder(block_of(layer), "", "activations"), 1)

    def _add_node(self, node: Node, holder: Holder, times: float) -> None:
        holder.sizes[HOST] += round(NODE_BYTES * times)
        for tensor in node.saved:
            key, size = _tensor_memory(tensor)
            if key not in self._storages:
                self._count(holder, key, size, times)
        for weight in node.weights if holder.kind == "variable" else ():
            if owner := self._owners.get(id(weight)):
                owner.keepers |= holder.keepers


def take(roots: Roots, effort: Effort) -> Snapshot:
    snapshot = Snapshot(roots, effort)
    with without_torch_functions():
        snapshot.fill()
    return snapshot


def block_of(path: str) -> str:
    """Joins the same part of all of a model's layers: `model.layers[*].mlp` for `model.layers[3].mlp.up`."""
    return re.sub(r"^(.*?)\[\d+\](\.\w+).*", r"\1[*]\2", path)


def _root(found: Found) -> str:
    """The variable that a path starts from. That of `Out[3]` is `_3`. A function's variables don't count."""
    return "" if found.scope else re.split(r"[.\[]", re.sub(r"^Out\[(\d+)\]", r"_\1", found.name))[0]


def _read(tensor: Any, name: str) -> Any:
    """Bypasses a subclass's property."""
    return getattr(sys.modules["torch"].Tensor, name).__get__(tensor)


def _tensor_memory(tensor: Any) -> tuple[tuple[str, int], int]:
    """A key for the tensor's memory, and its bytes. A view holds all of the memory that it is a view of."""
    plain, device = sys.modules["torch"].Tensor, str(_read(tensor, "device"))
    with suppress(RuntimeError):
        if address := (storage := plain.untyped_storage(tensor)).data_ptr():
            return (device, address), storage.nbytes()
    # What is left is empty, sparse, or a subclass that wraps another tensor.
    is_wrapper = type(tensor) is not plain and device != "meta" and not _read(tensor, "is_sparse")
    return (device, id(tensor)), plain.element_size(tensor) * plain.numel(tensor) if is_wrapper else 0


def _array_memory(array: Any) -> tuple[tuple[str, int], int, bool]:
    plain = sys.modules["numpy"].ndarray
    while is_a(base := plain.base.__get__(array), "numpy", "ndarray"):
        array = base
    if is_a(base, "torch", "Tensor"):
        return *_tensor_memory(base), False
    address = plain.__array_interface__.__get__(array)["data"][0]
    return (HOST, address), plain.nbytes.__get__(array), type(base) is mmap.mmap
