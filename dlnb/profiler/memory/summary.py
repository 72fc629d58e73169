"""Turns a snapshot, and an out-of-memory error, into the plain values that a recording stores."""

import re
from collections.abc import Callable, Iterable
from typing import Any

from dlnb.core.units import parse_size
from dlnb.machine.memory import is_out_of_memory
from dlnb.profiler.memory.objects import is_a
from dlnb.profiler.memory.roots import Roots
from dlnb.profiler.memory.snapshot import HOST, Holder, Snapshot
from dlnb.profiler.source.statements import line_that_adds

_LISTED = 12  # The most holders to keep for a device.
# From the driver, cuBLAS, the system and a loader's worker, none of which goes through torch's allocator.
_SAYS_SO = re.compile(r"out of memory|_ALLOC_FAILED|Cannot allocate memory|is killed by signal: Killed")
_ASKED = re.compile(r"(?:[Tt]ried to|Unable to) allocate ([\d.]+) (bytes|[KMGT]iB)")


class Summary:
    def __init__(
        self,
        snapshot: Snapshot,
        roots: Roots,
        seen: Iterable[tuple[str, int]],
        describe: Callable[[str, int], list[str]],
    ) -> None:
        """`seen` are the files and numbers of the lines that have run lately."""
        self._snapshot, self._roots, self._seen, self._describe = snapshot, roots, list(seen), describe
        self._model = snapshot.model_of(roots.model)

    def values(self) -> dict[str, Any]:
        holders, rows = self._snapshot.holders.values(), []
        for device in sorted({device for each in holders for device in each.sizes}):
            largest = sorted(holders, key=lambda each: -each.sizes[device])[:_LISTED]
            least = max(10_000, largest[0].sizes[device] / 200)
            rows += [self.row(each, device) for each in largest if each.sizes[device] > least]
        model = self._snapshot.holders.get((self._model, "", "weights"))
        return {
            "holders": rows,
            "model": self._model if model else "",  # An expression for it, if the notebook has one.
            "layer": self._snapshot.path_of(self._roots.layer),
            "has_optimizer": self._snapshot.has_optimizer,
        }

    def row(self, holder: Holder, device: str = "") -> dict[str, Any]:
        device = device or max(holder.sizes, key=holder.sizes.__getitem__, default=HOST)
        keepers = sorted(self._snapshot.keepers_of(holder))
        found = {"name": holder.name, "scope": holder.scope, "kind": holder.kind, "device": device}
        return found | {
            "bytes": holder.sizes[device],
            "contents": holder.contents(),
            "graphs": round(holder.counts["graph"]),
            "keepers": keepers,
            "is_used": holder.name == self._model or bool(self._roots.used.intersection(keepers)),
        }

    def growing_row(self, holder: Holder) -> dict[str, Any]:
        line = line_that_adds([holder.name, *sorted(holder.aliases)], self._seen)
        return self.row(holder) | {"line": self._describe(*line) if line else []}

    def lines_that_add(self, rows: list[dict[str, Any]]) -> None:
        """Adds a `line` to each variable among `rows` that the running code adds to."""
        files = {file for file, _ in self._seen}
        for row in rows:
            holder = self._snapshot.holders[row["name"], row["scope"], row["kind"]]
            if row["kind"] == "variable" and row["contents"]:
                line = line_that_adds([holder.name, *sorted(holder.aliases)], self._seen)
                row["line"] = self._describe(*line) if line and line[0] in files else []


def out_of_memory(error: BaseException | None) -> BaseException | None:
    """The error, or the one that caused it, if it says that memory ran out."""
    for _ in range(10):
        if error is None or is_out_of_memory(error):
            return error
        if isinstance(error, RuntimeError | OSError) and _SAYS_SO.search(str(error)):
            return error
        error = error.__cause__ or error.__context__
    return None


def device_of(error: BaseException, rows: list[dict[str, Any]]) -> str:
    if number := re.search(r"\bGPU (\d+)", text := str(error)):
        return f"cuda:{number[1]}"
    if not (is_a(error, "torch", "OutOfMemoryError") or re.search("CUDA|CUBLAS|CUDNN|MPS", text)):
        return HOST
    largest = max((row for row in rows if row["device"] != HOST), key=lambda row: row["bytes"], default=None)
    return str(largest["device"]) if largest else "cuda:0"


def bytes_asked_for(error: BaseException) -> int:
    found = _ASKED.search(str(error))
    return parse_size(found[1] + found[2].replace("bytes", "B")) if found else 0
