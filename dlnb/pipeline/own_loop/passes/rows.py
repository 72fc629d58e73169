"""Implements `chunks` under the user's own loop: a block runs on a few rows at a time.

The model's own code and the loss see the whole batch, so they need no weighting. Which arguments have rows is a guess
from their shapes, and it is tested for each block before it is used.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dlnb.core.errors import Error, one_line
from dlnb.machine.memory import is_out_of_memory
from dlnb.pipeline.common.compare_tensors import close
from dlnb.pipeline.common.torch_internals import BatchNorm
from dlnb.pipeline.common.trees import map_tensors, tensors, with_tensors
from dlnb.pipeline.memory.guard import MemoryGuard
from dlnb.pipeline.model.deterministic import without_dropout
from dlnb.pipeline.own_loop.passes.replay import Replay
from dlnb.pipeline.runtime.between_devices import direct_tensors
from dlnb.pipeline.split.blocks import Block

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Rows:
    def __init__(self, count: int, guard: MemoryGuard, note: Callable[[str], None]) -> None:
        self._count, self._guard, self._note = count, guard, note
        self._verdicts: dict[object, bool] = {}

    def run(self, block: Block, run: Callable[[Arguments], Any], arguments: Arguments, device: torch.device) -> Any:
        found = direct_tensors(arguments)
        if not found or not found[0].dim() or (rows := len(found[0])) < 2:
            return run(arguments)
        shapes = tuple((each.dim(), each.shape[:1] == (rows,), each.shape[1:2] == (rows,)) for each in found)
        if (key := (block.module, shapes)) not in self._verdicts:
            reason = self._obstacle(block, run, arguments, rows, device)
            self._verdicts[key] = not reason
            if reason:
                self._note(f"Each {block.kind} runs on the whole batch, because {reason}.")
        return self._in_chunks(run, arguments, rows) if self._verdicts[key] else run(arguments)

    def _obstacle(
        self, block: Block, run: Callable[[Arguments], Any], arguments: Arguments, rows: int, device: torch.device
    ) -> str:
        if any(isinstance(part, BatchNorm) and part.training for part in block.module.modules()):
            return "BatchNorm needs all rows"
        given = (*arguments[0], *arguments[1].values())
        if not all(each is None or isinstance(each, Tensor | tuple | int | float | str) for each in given):
            return "it is given a list or an object, such as a cache of keys and values"
        replay = Replay(block.module, device)

        def tried(function: Callable[[Arguments], Any]) -> Any:
            with replay.again(), without_dropout(block.module), torch.no_grad():
                return function(map_tensors(torch.clone, arguments))

        for_backward, self._guard.in_backward = self._guard.in_backward, 0
        try:
            whole, joined = tried(run), tried(lambda copies: self._in_chunks(run, copies, rows))
        except Exception as error:
            if is_out_of_memory(error) or isinstance(error, Error):
                raise
            return f"it fails on fewer rows ({one_line(error)})"
        finally:
            self._guard.in_backward = for_backward
        kind = device.type
        precision = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else torch.float64
        return "" if close(whole, joined, precision) else "its result for a row depends on the other rows"

    def _in_chunks(self, run: Callable[[Arguments], Any], arguments: Arguments, rows: int) -> Any:
        count, given = min(self._count, rows), tensors(arguments)
        # Copies, since chunks that are views of one tensor would see each other's writes as their own.
        parts = [each.tensor_split(count) if each.shape[:1] == (rows,) else None for each in given]
        results = [
            run(with_tensors(arguments, [own[n].clone() if own else t for own, t in zip(parts, given, strict=True)]))
            for n in range(count)
        ]
        columns = zip(*map(tensors, results), strict=True)
        return with_tensors(results[0], (_joined(each, rows) for each in columns))


def _joined(pieces: tuple[Tensor, ...], rows: int) -> Tensor:
    has_rows = pieces[0].dim() and sum(map(len, pieces)) == rows
    return torch.cat(pieces) if has_rows else pieces[0]
