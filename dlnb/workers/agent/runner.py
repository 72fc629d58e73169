"""Runs a function that the notebook sent: once for a job, or call after call in a long-lived process."""

import contextlib
import importlib
import json
import linecache
import os
import pkgutil
import re
import signal
import socket
import sys
import threading
import time
import traceback
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from dlnb.core.errors import BadType
from dlnb.workers.protocol import pickling

# The words of gloo and of NCCL, which have no error type for this.
_PEER_IS_GONE = re.compile("Connection (closed|reset) by peer|remote process exited")

_modules: dict[str, str] = {}  # Each local module's folder.


def execute(payload: Path, cache: Path, results: Path) -> bool:
    """Writes the return value to RANK.pkl, or the error to RANK.json. Returns whether the call succeeded."""
    stem = results / os.environ["RANK"]
    try:
        about = json.loads((payload / "about.json").read_bytes())
        use_local_modules(about, cache)
        function, args = pickling.load(payload / "work.pkl", on_worker=True)
        with contextlib.ExitStack() as stack:
            for name in os.environ.pop("DLNB_OBSERVERS", "").split():
                with contextlib.suppress(ImportError):  # The call must run, even if this Python can't be observed.
                    stack.enter_context(pkgutil.resolve_name(name)(stem.with_suffix(".observed")))
            result = function(*args)
        _save_result(result, stem)
    except BaseException as error:
        _let_the_cause_go_first(error)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        if isinstance(error, SystemExit) and not error.code:
            return True
        if "initialize the default process group twice" in str(error):
            sys.modules["torch.distributed"].destroy_process_group()
            error.add_note("An earlier call had left its group open. That is closed now, so run this again.")
        stem.with_suffix(".json").write_text(json.dumps(_describe(error)))
        return False
    return True


def _let_the_cause_go_first(error: BaseException) -> None:
    """Only the first failure is reported. A rank whose peer has gone waits for that peer's, which then stops it."""
    if isinstance(error, RuntimeError) and os.getenv("WORLD_SIZE") != "1" and _PEER_IS_GONE.search(str(error)):
        with contextlib.suppress(KeyboardInterrupt, SystemExit):
            time.sleep(3)


def use_local_modules(about: dict[str, dict[str, str]], cache: Path) -> None:
    """Makes the notebook's local modules importable, and its cells' source available to tracebacks."""
    _put_on_path({name: str(cache / digest) for name, digest in about["modules"].items()})
    for name, text in about["sources"].items():
        linecache.cache[name] = (len(text), None, text.splitlines(keepends=True), name)


def _save_result(result: Any, stem: Path) -> None:
    if result is None:
        return
    try:
        pickling.dump(result, stem.with_suffix(".partial"))
        stem.with_suffix(".partial").replace(stem.with_suffix(".pkl"))
    except OSError:
        raise
    except Exception as error:
        raise BadType(f"The work is done, but its result can't be sent: {error}. Return plain data.") from None


def _put_on_path(modules: dict[str, str]) -> None:
    """Puts local modules on sys.path. If one was edited, all are reimported, since they may refer to it."""
    if any(_modules.get(name, folder) != folder for name, folder in modules.items()):
        for name in [name for name in sys.modules if name.partition(".")[0] in _modules]:
            del sys.modules[name]
    if modules.items() - _modules.items():
        sys.path[:] = [path for path in sys.path if path not in _modules.values()]
        _modules.update(modules)
        sys.path[:0] = _modules.values()
        importlib.invalidate_caches()


def _describe(error: BaseException) -> dict[str, Any]:
    summary = traceback.TracebackException.from_exception(error)
    ours = str(Path(__file__).parents[1])
    summary.stack[:] = [frame for frame in summary.stack if not frame.filename.startswith(ours)]
    return {
        "at": time.time(),
        "kinds": [kind.__name__ for kind in type(error).__mro__ if kind.__module__ == "builtins"],
        "name": getattr(error, "name", None) if isinstance(error, NameError | ImportError) else None,
        "traceback": "".join(summary.format()),
    }


def _serve(control: socket.socket, cache: Path) -> None:
    for line in control.makefile("rb"):
        call = json.loads(line)
        os.environ.update(call["env"])
        ended = threading.Event()
        with contextlib.suppress(KeyboardInterrupt):
            signal.signal(signal.SIGINT, _interrupter(ended))
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
            execute(Path(call["parcel"]), cache, Path(call["results"]))
            signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        ended.set()
        _flush()
        control.send(b".")


def _interrupter(ended: threading.Event) -> Callable[[int, types.FrameType | None], None]:
    """Makes one call's SIGINT handler. It waits for imports, since a half-imported torch is unusable."""

    def again() -> None:
        if not ended.is_set():
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

    def handle(_number: int, frame: types.FrameType | None) -> None:
        if not any("importlib._bootstrap" in each.f_code.co_filename for each, _ in traceback.walk_stack(frame)):
            raise KeyboardInterrupt
        threading.Timer(0.1, again).start()

    return handle


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


def _leave(number: int, _frame: Any) -> NoReturn:
    """Turns SIGTERM into SystemExit, so that `finally` and `with` blocks can save."""
    raise SystemExit(128 + number)


def main(cache: str, *where: str) -> None:
    vars(sys)["dlnb_runner"], sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
    sys.argv[:] = [""]
    sys.path.insert(0, "")
    signal.signal(signal.SIGTERM, _leave)
    if len(where) == 1:
        os.set_inheritable(int(where[0]), False)
        _serve(socket.socket(fileno=int(where[0])), Path(cache))
    elif not execute(Path(where[0]), Path(cache), Path(where[1])):
        _flush()
        os._exit(1)  # A normal exit might wait forever for the job's threads or a process group's.


if __name__ == "__main__":
    main(*sys.argv[1:])
