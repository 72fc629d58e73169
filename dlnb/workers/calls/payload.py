"""Packs a function and its arguments for a worker, with the local modules and source lines that they need."""

import json
import linecache
import os
import pickle
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType
from typing import Any

from dlnb.core.errors import BadType
from dlnb.workers.agent.cells import run_cell
from dlnb.workers.calls import local_modules
from dlnb.workers.calls.module_state.changes import Tracker, WithModuleChanges
from dlnb.workers.protocol import file_stream, pickling
from dlnb.workers.transport.connection import Connection
from dlnb.workers.transport.worker import Worker


@dataclass(frozen=True)
class Payload:
    entries: list[file_stream.Entry]
    modules: list[local_modules.Module] = field(default_factory=list)

    def send_modules(self, worker: Worker, link: Connection) -> None:
        for module in self.modules:
            if module.digest not in worker.modules:
                link.send({"do": "put", "path": f"../modules/{module.digest}"})
                file_stream.send(link, module.entries)
                link.answer()
                worker.modules.add(module.digest)


def pack(
    function: Callable[..., Any],
    args: Sequence[Any],
    folder: Path,
    imports: Iterable[str] = (),
    tracker: Tracker | None = None,
) -> Payload:
    """Pass a `tracker` for long-lived processes, which keep the module changes of earlier payloads."""
    work = folder / "work.pkl"
    try:
        pickler = pickling.dump(WithModuleChanges((function, args)), work)
    except (pickle.PicklingError, TypeError, AttributeError, NotImplementedError, RuntimeError, ValueError) as error:
        culprit = _name_unpicklable(function, args, work)
        raise BadType(f"{culprit} can't be sent to the workers: {error}. Create it on the workers instead.") from None
    cell = compile(args[1], args[0], "exec") if function is run_cell else None  # A remote cell is sent as text.
    tracker = tracker or Tracker(training=False)
    if changes := tracker.changes(pickler, lambda value: pickling.dump(value, Path(os.devnull)), cell):
        pickler = pickling.dump(WithModuleChanges((function, args), changes), work)
    names, lines = imports_and_sources(pickler.modules.union(imports), pickler.codes)
    modules = local_modules.local_modules(names)
    about = {"modules": {module.name: module.digest for module in modules}, "sources": lines}
    (folder / "about.json").write_text(json.dumps(about))
    return Payload(file_stream.list_entries(folder), modules)


def imports_and_sources(modules: set[str], codes: Sequence[CodeType]) -> tuple[set[str], dict[str, str]]:
    """Returns all modules that a pickle and its code import, and that code's source text by file name."""
    lines = {name: "".join(linecache.getlines(name)) for name in {code.co_filename for code in codes}}
    return modules.union(*map(local_modules.imported_by_code, codes)), lines


def _name_unpicklable(function: Any, args: Sequence[Any], scratch: Path) -> str:
    name = getattr(function, "__name__", "the function")
    suspects: dict[str, Any] = {}
    for number, each in enumerate(args, 1):
        inner = each.items() if isinstance(each, dict) else ()
        suspects |= {str(key): value for key, value in inner} | {f"Argument {number}": each}
    if code := getattr(function, "__code__", None):
        used = {key: function.__globals__[key] for key in code.co_names if key in function.__globals__}
        suspects |= {f"{key}, which {name} uses,": value for key, value in used.items()}
    for title, thing in suspects.items():
        try:
            pickling.dump(thing, scratch)
        except Exception:
            return title
    return f"Something that {name} uses"
