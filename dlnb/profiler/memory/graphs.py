"""Reads the autograd graphs that tensors keep: their nodes, and the tensors that those save."""

import heapq
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from dlnb.profiler.memory.objects import is_a
from dlnb.profiler.torch_internals import SAVED, number_of

NODE_BYTES = 700  # What a node takes on the host, even after a backward pass has freed its tensors.
_LONGEST = 200_000  # The most nodes to follow toward a graph's beginning.
_DETOUR = 300  # If so many nodes lead to no earlier one, the beginning was found.


class Node(NamedTuple):
    number: int  # Nodes are numbered in the order in which a thread made them.
    saved: list[Any]
    weights: list[Any]  # The leaves that it gives gradients to.


class Graph(NamedTuple):
    nodes: list[Node]  # The latest first.
    times: float  # If the graph was too large to read, how many times larger it is than these nodes.
    is_shared: bool  # Whether it joins a graph that was read before.


class Graphs:
    def __init__(self) -> None:
        self._seen: dict[Any, Any] = {}  # Each node, with the root from which it was reached.

    def read(self, root: Any, most: int) -> Graph:
        """The part of the graph below the node `root` that no earlier call has read."""
        if root in self._seen:
            return Graph([], 1, True)
        self._seen[root] = root
        waiting, nodes, is_shared = [(-number_of(root), id(root), root)], list[Node](), False
        while waiting and len(nodes) < most:
            order, _, node = heapq.heappop(waiting)
            children = [child for child, _ in node.next_functions if child is not None]
            nodes.append(Node(-order, list(_saved(node)), [each.variable for each in children if _is_leaf(each)]))
            for child in children:
                if child in self._seen:
                    is_shared |= self._seen[child] is not root
                elif not _is_leaf(child):
                    self._seen[child] = root
                    heapq.heappush(waiting, (-number_of(child), id(child), child))
        if not waiting:
            return Graph(nodes, 1, is_shared)
        # A sum over many steps has such a graph, and each step adds about as much to it.
        latest = nodes[0].number + 1
        return Graph(nodes, (latest - _first_number(max(waiting)[2])) / max(1, latest - nodes[-1].number), is_shared)


def _first_number(node: Any) -> int:
    """Always follows the earliest node, and so skips most of the graph."""
    first, waiting, seen, left = number_of(node), [(number_of(node), id(node), node)], {node}, _DETOUR
    while waiting and left and len(seen) < _LONGEST:
        number, _, node = heapq.heappop(waiting)
        first, left = min(first, number), _DETOUR if number < first else left - 1
        for child, _ in node.next_functions:
            if child is not None and not _is_leaf(child) and child not in seen:
                seen.add(child)
                heapq.heappush(waiting, (number_of(child), id(child), child))
    return first


def _is_leaf(node: Any) -> bool:
    return type(node).__name__ == "AccumulateGrad"


def _saved(node: Any) -> Iterator[Any]:
    """Unpacking a saved tensor could run the user's hooks or a recomputation, so this reads it as it is stored."""
    for name in _slots(type(node)):  # type: ignore[arg-type]
        try:
            slots = getattr(node, name)
        except RuntimeError:  # A backward pass has freed it.
            continue
        found = (getattr(slot, "data", None) for slot in (slots if isinstance(slots, tuple) else [slots]))
        yield from (each for each in found if is_a(each, "torch", "Tensor"))


@lru_cache(1024)
def _slots(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith(SAVED)]
