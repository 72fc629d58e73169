"""Imports local modules in a new process, to learn what they hold before any cell has changed them."""

import builtins
import contextlib
import importlib
import io
import marshal
import os
import subprocess
import sys
import tempfile
from collections.abc import Collection, Iterator
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

from dlnb.core.home import PACKAGE
from dlnb.workers.calls.module_state.attributes import Attribute, members, unwrapped
from dlnb.workers.calls.module_state.fingerprints import fingerprint

Fingerprints = dict[tuple[str, ...], str]  # By attribute path.
_START = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import main; main(sys.argv[1])"


def fingerprints(names: Collection[str], codes: dict[str, CodeType]) -> dict[str, Fingerprints]:
    """Fingerprints the attributes of each module that imports. `codes` are run in place of the modules' files."""
    paths = [*(each for each in sys.path if isinstance(each, str)), str(PACKAGE.parent)]
    with tempfile.TemporaryDirectory(prefix="dlnb-") as scratch:
        file = Path(scratch, "exchange")
        file.write_bytes(marshal.dumps((list(names), codes)))
        nowhere = subprocess.DEVNULL
        command = [sys.executable, "-B", "-c", _START, str(file), *paths]
        ended = subprocess.run(command, stdin=nowhere, stdout=nowhere, stderr=nowhere, check=False)
        return {} if ended.returncode else dict(marshal.loads(file.read_bytes()))


def main(exchange: str) -> None:
    file, found = Path(exchange), {}
    names, codes = marshal.loads(file.read_bytes())
    get_code, really_open = SourceFileLoader.get_code, io.open

    def spare_files(path: Any, mode: str = "r", *args: Any, **keywords: Any) -> Any:
        """Redirects writes to existing files, so that a module that opens a log doesn't empty the kernel's."""
        overwrites = not isinstance(path, int) and set(mode) & set("wa") and os.path.isfile(path)  # noqa: PTH113
        return really_open(os.devnull if overwrites else path, mode, *args, **keywords)

    def refuse_deleting(event: str, args: Any) -> None:
        """Blocks deletions, so that a module that clears its output folder doesn't delete the kernel's files."""
        count = {"os.remove": 1, "os.rename": 2}.get(event, 0)
        for path, folder in zip(args[:count], args[count:], strict=False):
            with contextlib.suppress(FileNotFoundError):
                if os.lstat(path, dir_fd=None if folder == -1 else folder).st_mtime_ns <= began:
                    raise PermissionError(path)
        if event == "os.system":
            raise PermissionError(args[0])

    began = file.stat().st_mtime_ns
    sys.addaudithook(refuse_deleting)
    SourceFileLoader.get_code = lambda self, name: codes.get(name) or get_code(self, name)  # type: ignore[method-assign,assignment]
    builtins.open = io.open = spare_files  # type: ignore[assignment]
    sys.argv[:] = [""]  # As on a worker.
    for name in names:
        with contextlib.suppress(Exception, SystemExit):
            module = importlib.import_module(name)
            found[name] = {attr.path: fingerprint(attr.read()) for attr in _attributes_in(module, Attribute(name, ()))}
    with really_open(file, "wb") as answer:
        marshal.dump(found, answer)
    os._exit(0)  # The modules may have started threads.


def _attributes_in(owner: Any, attr: Attribute) -> Iterator[Attribute]:
    for name in members(owner):
        yield (inner := attr.below(name))
        value = unwrapped(inner.read())
        if issubclass(type(value), type | FunctionType) and Attribute.of(value) == inner:
            yield from _attributes_in(value, inner)
