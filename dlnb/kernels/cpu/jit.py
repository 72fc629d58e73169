"""Compiles each loop with Numba for the dtypes of a call, once there are enough values to repay the wait."""

import logging  # noqa: F401  Imported first, so that a fork takes our lock before logging's, which Numba needs.
import os
import threading
import types
import warnings
from collections.abc import Callable
from typing import Any

from dlnb.core.errors import Notice

LARGE = 2**19  # A call with this many values waits for its loop to compile.
SMALL = 2**11  # A call with fewer values than this always uses NumPy.
_WORTHWHILE = 2**23  # When calls between those sizes have counted this many values, the loop compiles in a thread.
_FORK_TIMEOUT = 10  # Seconds that a fork waits for a compile.

Loop = Callable[..., Any]
_Key = tuple[Any, ...]

_ready: dict[_Key, Loop | None] = {}
_counted: dict[_Key, int] = {}
_lock = threading.RLock()
_forking: set[int] = set()  # The thread that holds the lock for its fork.
_usable = True  # False in a child process that was forked during a compile.


def loop(count: int, *key: Any) -> Loop | None:
    """The compiled loop for `key` (a name and dtypes) and a call with `count` values. None means: use NumPy."""
    if count < SMALL:
        return None
    if key in _ready:
        return _ready[key]
    if count >= LARGE:
        if thread := _start(key):  # In the caller's thread, an interrupt could leave Numba half imported.
            thread.join()
        return _load(key)
    before = _counted.get(key, 0)
    _counted[key] = before + count
    if before < _WORTHWHILE <= before + count:
        _start(key)
    return None


def _start(key: _Key) -> threading.Thread | None:
    # Not a daemon thread, which Python would end inside LLVM at exit.
    thread = threading.Thread(target=_load, args=(key,), name="bincount-compiler", daemon=False)
    try:
        thread.start()
    except RuntimeError:  # Python is exiting, or can't start another thread.
        return None
    return thread


def _load(key: _Key) -> Loop | None:
    with _lock:
        if key not in _ready:
            try:
                _ready[key] = _compile(*key)
            except Exception as error:
                first, _ready[key] = None not in _ready.values(), None
                if first:
                    words = f"Numba is not working, so dlnb counts with NumPy, which is slower: {error!r:.300}"
                    warnings.warn(words, Notice, stacklevel=1)
        return _ready[key]


def _compile(name: str, *dtypes: Any) -> Loop | None:
    if not _usable:
        return None
    import numba
    from llvmlite.binding import get_host_cpu_name

    from dlnb.kernels.cpu import numba_loops

    if getattr(numba.config, "DISABLE_JIT", False):
        return None
    source = getattr(numba_loops, name)
    # Each variant gets its own name, and so its own cache file. Processes that share an index can mix up its entries.
    function = types.FunctionType(source.__code__, source.__globals__)
    function.__qualname__ = "_".join([name, *map(str, dtypes), get_host_cpu_name().replace("-", "_")])
    signature = _signature(numba, name, *dtypes)
    compiled: Loop
    try:
        compiled = numba.njit(signature, nogil=True, cache=True)(function)
    except Exception:  # No cache folder is writable, or the cache is damaged.
        compiled = numba.njit(signature, nogil=True)(function)
    return compiled


def _signature(numba: Any, name: str, first: Any, second: Any = None) -> tuple[Any, ...]:
    def read(dtype: Any) -> Any:
        return numba.none if dtype is None else numba.types.Array(numba.from_dtype(dtype), 1, "C", readonly=True)

    sums = numba.float64 if second is not None and second.kind == "f" else numba.int64
    rest = {
        "interleaved": (numba.uint32[:, ::1], numba.uint64, numba.uint64),
        "runs": (numba.uint32[:, ::1], numba.uint64, numba.uint64),
        "few_bytes": (numba.int64[::1], read(first)),
        "byte_pairs": (numba.uint8[::1], numba.int64[::1]),
        "byte_counters": (numba.uint8[::1], numba.int64[::1], numba.uint64),
        "rows": (read(second), sums[:, ::1], numba.uint64),
        "pairs": (read(second), numba.int64[:, ::1], numba.int64),
    }
    return read(first), *rest[name]


def _before_fork() -> None:
    """Waits for a compile, or the child would find Numba's locks held for ever."""
    if _lock.acquire(timeout=_FORK_TIMEOUT):
        _forking.add(threading.get_ident())


def _in_parent() -> None:
    if threading.get_ident() in _forking:
        _forking.remove(threading.get_ident())
        _lock.release()


def _in_child() -> None:
    global _lock, _usable
    _lock, _usable = threading.RLock(), _usable and threading.get_ident() in _forking
    _forking.clear()
    _counted.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
