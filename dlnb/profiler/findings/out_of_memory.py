"""Says what held the memory when it ran out, and gives the lines that free it or that make the loop fit."""

import math
import re
from collections.abc import Iterator
from typing import Any

from dlnb.core.units import format_size
from dlnb.profiler.findings import holders
from dlnb.profiler.findings.evidence import Finding, Rated, code
from dlnb.profiler.findings.holders import Row
from dlnb.profiler.findings.memory_rules import how_to_stop
from dlnb.profiler.memory.snapshot import HOST
from dlnb.profiler.store.history import History

_LISTED = 5
_LARGER = 1.25  # A batch is larger than the others if it has this many times their usual size.
_BUDGET = 0.8  # The share of the memory that the loop could get, which the budget for `%%gpipe` is.


def out_of_memory(history: History) -> Rated | None:
    found = holders.at_the_end(history)
    if not found or (found.get("is_kill") and not _was_for_memory(history)):
        return None
    largest = holders.largest_first(found["holders"])
    held = sum(size for size, *_ in largest)
    words = f"{holders.place(found['device'])} ran out"
    if found["at"]:
        words += f"{', last seen' * bool(found.get('is_kill'))} at {found['at'][0]}: `{found['at'][1]}`"
    elif found.get("cell"):
        words += f" in {found['cell']}"
    words += f", in `{found['layer']}`." if found["layer"] and not found.get("is_kill") else "."
    is_one_request = found["asked"] > max(held, found.get("free", 0))
    if found["asked"]:
        words += f" One request for {format_size(found['asked'])} failed"
        words += ", which is more than all that was held." if is_one_request else "."
    if listed := [text for size, text, _ in largest[:_LISTED] if size > held / 100]:
        words += f" Held by: {'; '.join(listed)}."
    if found.get("others", 0) > held / 4:
        words += f" Other programs and CUDA itself held {format_size(found['others'])}."
    advice = "\n".join(_advice(found, largest, is_one_request, history.total.steps))
    return Rated(10, Finding("out-of-memory", f"{words} {_batch(found['batch'])}".strip(), advice))


def _was_for_memory(history: History) -> bool:
    limit, free = history.facts.get("limit") or 0, history.latest("free")
    return bool(history.facts.get("killed_for_memory") or (free is not None and free < 0.1 * limit))


def _batch(batch: dict[str, Any]) -> str:
    if not batch:
        return ""
    shape = _shape(batch["shape"])
    if not batch["before"]:
        return f"This batch, {shape}, was the first."
    if (times := _times_usual(batch)) < _LARGER:
        return f"This batch, {shape}, was no larger than usual."
    words = f"This batch, {shape}, was {times:.1f}x as large as the usual {_shape(batch['usual'])}"
    is_record = math.prod(batch["shape"]) > math.prod(batch["largest"])
    return f"{words}, {'and the largest so far' if is_record else 'but one as large had fitted before'}."


def _times_usual(batch: dict[str, Any]) -> float:
    return math.prod(batch["shape"]) / (math.prod(batch["usual"]) or 1) if batch.get("before") else 1


def _shape(sizes: list[int]) -> str:
    return " \N{MULTIPLICATION SIGN} ".join(map(str, sizes))


def _advice(
    found: dict[str, Any], largest: list[tuple[int, str, Row]], is_one_request: bool, steps: int
) -> Iterator[str]:
    held = sum(size for size, *_ in largest)
    major = [row for size, _, row in largest if size > held / 10]
    if _times_usual(found["batch"]) >= _LARGER:
        yield "Cap the batches' size, for instance by cutting long texts."
    elif is_one_request:
        yield "Check the shapes in that line, since broadcasting can make a huge result, or compute it in parts."
    yield from (how_to_stop(row) for row in major if row.get("line"))
    if found.get("others", 0) > held:
        yield "Shut down the other kernels and programs that use this GPU."
    spare = [row for row in major if row["kind"] != "activations" and not row["is_used"]]
    keepers = {name for row in spare for name in row["keepers"]}
    outputs = sorted(name for name in keepers if re.fullmatch(r"_\d+", name))
    names = sorted(filter(str.isidentifier, keepers.difference(outputs)))
    # `%reset out` would leave a copy in IPython's hidden variables.
    lines = [f"del {', '.join(names)}"] * bool(names) + [f"%xdel {name}" for name in outputs]
    if not found.get("is_kill"):
        yield f"To free what the error's traceback holds{', and what this cell does not use' * bool(lines)}, run:"
        yield code([*lines, "%dperf free"])
    elif lines:
        yield f"If you no longer need them by then, free them before that cell:\n{code(lines)}"
    if found.get("is_state_unfinished"):
        yield "The optimizer has only a part of its state, so make the optimizer again."
    own = sum(size for size, _, row in largest if row["kind"] != "variable" and row not in spare)
    if own > held / 3 and found["model"] and not (is_one_request and not found["layer"]):
        if not (steps or found["has_optimizer"]):
            yield "If this code doesn't train, run it under torch.no_grad()."
        room = _BUDGET * (own + found.get("free", 0))
        budget = format_size(room).replace(" ", "")
        yield "With this line on top, the cell trains in the memory that there is:"
        yield code([f"%%gpipe {found['model']}" + f" --memory {budget}" * (found["device"] == HOST)])
    elif not (spare or is_one_request or any(row.get("line") for row in major)):
        yield "Use a smaller batch, or load less at a time. To load a model that is too large, see dlnb.on_disk."
