"""Turns a traced model's programs into a form that another process can run without the model."""

import dataclasses
from collections.abc import Callable, Collection
from functools import lru_cache
from typing import Any

from torch import fx

from dlnb.pipeline.common.devices import own_tensors
from dlnb.pipeline.split.export.traced_blocks import Program, TracedBlocks


class _Code:
    """Pickles a graph as its Python source. Unpickling a GraphModule would trace it again, which changes it."""

    def __init__(self, graph: fx.GraphModule) -> None:
        code = graph.graph.python_code("self")
        self._source, self._names = code.src, code.globals
        for node in graph.graph.find_nodes(op="get_attr"):
            inner = getattr(graph, node.target)
            setattr(self, node.target, _Code(inner) if isinstance(inner, fx.GraphModule) else inner)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        exec(_compiled(self._source), self._names)

    def forward(self, *args: Any) -> Any:
        return self._names["forward"](self, *args)

    __call__ = forward


@lru_cache(maxsize=1024)
def _compiled(source: str) -> Any:
    return compile(source, "<the traced model>", "exec")


def make_extractor(blocks: TracedBlocks) -> Callable[[Program, Collection[int]], Program]:
    """Returns a function that cuts a program down to the pieces of some blocks, with no reference to the model."""
    codes: dict[fx.GraphModule, Any] = {}

    def extract(program: Program, own: Collection[int]) -> Program:
        pieces: list[Any] = [None] * len(program.pieces)
        for index in own:
            piece = program.pieces[index]
            if piece.code not in codes:
                codes[piece.code] = _Code(piece.code)
            # These stay names, since recomputation swaps the tensors.
            held = dict(own_tensors(blocks.items[index].module))
            weights = [blocks.tensor(w) if isinstance(w, str) and w not in held else w for w in piece.weights]
            norms: Any = list(map(blocks.model.get_submodule, piece.norms))
            pieces[index] = dataclasses.replace(piece, code=codes[piece.code], weights=weights, norms=norms)
        output = program.output if pieces[-1] else None
        return dataclasses.replace(program, shapes=None, pieces=pieces, output=output)  # type: ignore[arg-type]

    return extract
