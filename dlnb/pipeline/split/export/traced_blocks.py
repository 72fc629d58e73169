"""Makes blocks for processes. Each chunk carries its *program*: a trace that is valid for it, cut into pieces."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dlnb.core.errors import Unusable
from dlnb.machine.memory import is_out_of_memory
from dlnb.pipeline.common.devices import autocast, own_tensors
from dlnb.pipeline.common.trees import copied, tensors, to_device, with_tensors
from dlnb.pipeline.data.batch import Batch
from dlnb.pipeline.model import attributes
from dlnb.pipeline.model.sandbox import sandboxed, zeros_randomised
from dlnb.pipeline.rng import generators
from dlnb.pipeline.split.blocks import Block, Blocks, Values, call_across_devices
from dlnb.pipeline.split.cut_points import CutPoints
from dlnb.pipeline.split.export import cut_trace, trace, verify_trace
from dlnb.pipeline.split.export.cut_trace import Piece
from dlnb.pipeline.split.export.trace import Shapes, Trace, Untraceable

_MOST_PROGRAMS = 16  # Each takes seconds to make.
_ROWS = 2  # The fewest rows with which a trace keeps the batch size symbolic.


@dataclass(frozen=True)
class Program:
    shapes: Shapes
    inputs: list[str]
    pieces: list[Piece]
    results: list[str]
    output: Any

    def entry(self, raw: Values) -> Values:
        return {"rng_calls": 0, "live": dict(zip(self.inputs, tensors(raw), strict=True))}


@dataclass
class TraceCache:
    """The programs of one model. It has no reference to the model, so caching it doesn't keep the model alive."""

    precision: torch.dtype | None
    min_blocks: int  # Modules are cut further until there are this many blocks.
    named: tuple[str, ...]  # Modules that must begin a block.
    names: list[str] = field(default_factory=list)
    first: list[Piece] = field(default_factory=list)
    hides_values: bool = True  # The model reads none of the batch's strings and lists.
    fixes_rows: bool = False  # Each trace is valid for one batch size only, as when the model calls len(x).
    programs: dict[object, list[Program]] = field(default_factory=dict)


class TracedBlocks(Blocks):
    """Raises Untraceable if the model can't be split for `batch`."""

    traced = True

    def __init__(self, model: nn.Module, batch: Batch, cache: TraceCache) -> None:
        super().__init__(model, ())
        self._cache = cache
        self._made = 0
        if not cache.programs:
            self._warm_up(batch)
        if not cache.programs or not cache.fixes_rows:
            self._program(self._state(), batch, first=True)
        self.items = self._blocks()

    def start_of(self, path: str) -> int | None:
        for index, piece in enumerate(self._cache.first):
            if any(name == path or name.startswith(f"{path}.") for name in piece.modules_begun):
                return index
        return None

    def enter(self, chunks: Sequence[Batch]) -> list[Values]:
        return list(map(self._values, self.programs(chunks), (chunk.arguments for chunk in chunks)))

    def programs(self, chunks: Sequence[Batch]) -> list[Program]:
        for block in self.items:  # A callback may have given the model another tensor of the same name.
            for held in (block.module._parameters, block.module._buffers):
                held.update({path: self.tensor(path) for path in held})  # type: ignore[misc]
        state = self._state()
        try:
            return [self._program(state, chunk) for chunk in chunks]
        except Untraceable as error:
            raise Unusable(
                f"This batch can't be split among processes, because {error}. "
                'Use `engine="threads"`, which runs the model\'s own forward.'
            ) from None

    def _warm_up(self, batch: Batch) -> None:
        """Calls the model once, since a first call may fill in its configuration. That must not count as a change."""
        device = next(self.model.parameters()).device
        values = copied(batch.sample_rows(_ROWS).arguments, device)
        with (
            generators.using(generators.capture()),
            sandboxed(self.model) as write_guard,
            suppress(Exception),
            write_guard,
            torch.no_grad(),
            autocast(device, self._cache.precision),
        ):
            call_across_devices(self.model, values)

    def _state(self) -> object:
        """The model's plain attributes, such as `training`. A trace is valid only for the values it was made with."""
        return tuple(attributes.fingerprint(self.model).values())

    def _values(self, program: Program, raw: Values) -> Values:
        return {"program": partial(run_piece, program, self), **program.entry(raw)}

    def _program(self, state: object, chunk: Batch, first: bool = False) -> Program:
        cache, raw = self._cache, chunk.arguments
        key = state, trace.structure(trace.hide(raw, chunk.rows, ...) if cache.hides_values else raw)
        for program in cache.programs.get(key, []):
            if program.shapes.accept(tensors(raw)):
                return program
        self._made += 1
        if self._made > _MOST_PROGRAMS:
            raise Untraceable("its attributes, its shapes or a non-tensor value in the batch keep changing")
        try:
            made = self._make(chunk, first)
        except Untraceable:
            if not cache.hides_values or trace.structure(raw) == key[1]:
                raise
            cache.hides_values = False
            return self._program(state, chunk, first)
        cache.programs.setdefault(key, []).extend(made)
        return made[-1]

    def _make(self, chunk: Batch, first: bool) -> list[Program]:
        """Traces only a few rows if that is enough, since verifying a trace holds the whole model's activations."""
        made = []
        if chunk.rows > _ROWS and not self._cache.fixes_rows:
            try:
                made.append(self._make_from(chunk.sample_rows(_ROWS)))
                self._cache.fixes_rows = not made[0].shapes.accept(tensors(chunk.arguments))
                if first or not self._cache.fixes_rows:
                    return made
            except Exception as error:  # The model may need the whole batch.
                if isinstance(error, Untraceable) or is_out_of_memory(error):
                    raise
        return [*made, self._make_from(chunk)]

    def _make_from(self, chunk: Batch) -> Program:
        model, cache, raw = self.model, self._cache, chunk.arguments
        verify_trace.check_hooks(model)
        device = next(model.parameters()).device

        def run(forward: Callable[[Values], Any]) -> Any:
            with autocast(device, cache.precision):
                return forward(copied(raw, device))

        hidden_rows = chunk.rows if cache.hides_values else None
        with generators.using(generators.capture()), zeros_randomised(model), torch.enable_grad():
            with sandboxed(model) as write_guard:
                real = verify_trace.watch(model, lambda: run(partial(call_across_devices, model)), write_guard)
            try:
                with sandboxed(model):
                    program = self._cut(trace.record(model, raw, cache.precision, hidden_rows))
                with sandboxed(model):
                    traced = verify_trace.results(model, lambda: run(partial(self._chain, program)))
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                raise Untraceable(verify_trace.explain(error)) from error
        dtypes = [weight.dtype for weight in model.parameters() if weight.is_floating_point()]
        verify_trace.compare(real, traced, cache.precision or max(dtypes, key=lambda each: torch.finfo(each).eps))
        return program

    def _cut(self, recorded: Trace) -> Program:
        cache = self._cache
        cut_points = CutPoints(self.model, cache.named)
        while (
            len(starts := cut_trace.calls(recorded, set(cut_points.paths))) < cache.min_blocks and cut_points.refine()
        ):
            pass
        cache.names = cache.names or list(starts.values()) or [""]
        pieces = cut_trace.cut(recorded, starts, cache.names)
        cache.first = cache.first or pieces
        inputs, results = ([node.name for node in nodes] for nodes in (recorded.inputs, cut_trace.results(recorded)))
        return Program(Shapes(recorded.inputs), inputs, pieces, results, recorded.output)

    def _blocks(self) -> tuple[Block, ...]:
        items = []
        for index, (name, piece) in enumerate(zip(self._cache.names, self._cache.first, strict=True)):
            holder = nn.Module()
            used = [weight for weight in piece.weights if isinstance(weight, str)]
            beside = [f"{path}.{own}" for path in piece.norms for own, _ in own_tensors(self.model.get_submodule(path))]
            for path in used + beside:
                tensor = self.tensor(path)
                vars(holder)["_parameters" if isinstance(tensor, nn.Parameter) else "_buffers"][path] = tensor
            kind = type(self.model.get_submodule(name.partition("@")[0])).__name__
            items.append(Block(index, name, kind, holder, partial(_call, index)))
        return tuple(items)

    def _chain(self, program: Program, raw: Values) -> Any:
        values = self._values(program, raw)
        for block in self.items or self._blocks():
            values = block.call(block.module, values)
        return values["output"]

    def tensor(self, path: str) -> Tensor:
        owner, _, name = path.rpartition(".")
        return getattr(self.model.get_submodule(owner), name)  # type: ignore[no-any-return]


def run_piece(program: Program, blocks: TracedBlocks | None, index: int, holder: nn.Module, live: Any) -> Values:
    """Runs one block. In another process `blocks` is None, and the piece holds layers and weights, not their names."""
    piece, held = program.pieces[index], dict(own_tensors(holder))
    device = next(iter(held.values() or tensors(live))).device

    def find(weight: Any) -> Any:
        if isinstance(weight, str):
            weight = held[weight] if weight in held or blocks is None else blocks.tensor(weight)
        return weight.to(device)

    norms = map(blocks.model.get_submodule, piece.norms) if blocks is not None else piece.norms
    live = piece.run(to_device(live, device), [*map(find, piece.weights), *norms], device)
    if index < len(program.pieces) - 1:
        return {"live": live}
    return {"output": with_tensors(program.output, [live[name] for name in program.results])}


def _call(index: int, holder: nn.Module, values: Values) -> Values:
    program = values["program"]
    return {"program": program, "rng_calls": values["rng_calls"], **program(index, holder, values["live"])}
