"""Converts a recording's history to Chrome's trace format, which Perfetto opens."""

import json
from collections.abc import Iterator
from typing import Any

from dlnb.profiler.store.history import History
from dlnb.profiler.store.records import PHASES, Mark, Sample, Steps


def encode(history: History) -> bytes:
    return json.dumps({"traceEvents": list(_events(history)), "displayTimeUnit": "ms"}).encode()


def _events(history: History) -> Iterator[dict[str, Any]]:
    yield {"ph": "M", "pid": 1, "name": "process_name", "args": {"name": "dperf"}}
    yield {"ph": "M", "pid": 1, "tid": 1, "name": "thread_name", "args": {"name": "steps"}}
    done = end = 0
    for record in history.records():
        if isinstance(record, Sample):
            for name, value in record.values.items():
                yield {"ph": "C", "pid": 1, "name": name, "ts": _micro(record.end), "args": {"value": value}}
        elif isinstance(record, Mark):
            yield {"ph": "i", "pid": 1, "tid": 1, "s": "p", "name": record.label, "ts": _micro(record.time)}
        elif isinstance(record, Steps) and record.seconds:
            name = {0: "no step", 1: f"step {done + 1}"}.get(record.steps, f"steps {done + 1} to {done + record.steps}")
            lengths = list(map(_micro, record.phases))
            end, done = max(end, _micro(record.start)), done + record.steps  # Slices must not overlap.
            yield _slice(name, end, sum(lengths)) | {"args": {"samples": record.rows}}
            for phase, length in zip(PHASES, lengths, strict=True):
                if length:
                    yield _slice(phase, end, length)
                    end += length


def _slice(name: str, start: int, length: int) -> dict[str, Any]:
    return {"ph": "X", "pid": 1, "tid": 1, "name": name, "ts": start, "dur": length}


def _micro(seconds: float) -> int:
    return int(1e6 * seconds)
