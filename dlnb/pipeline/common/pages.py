"""Controls which pages of a tensor over a mapped file are in this process's memory.

Such a tensor is an ordinary one, which any code can read and write. Linux brings in the pages that are touched, and
they count as resident memory until they are released. Releasing a page never loses its values.
"""

import ctypes
import errno
import mmap
import os
import re
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch
from torch import Tensor

from dlnb.core.errors import Error

SUPPORTED = sys.platform == "linux"
SMALL = 2**14  # Bytes. A smaller tensor is not worth a place in a file.
PIECE = 2**23  # Bytes.
_HUGE_PAGE = 2**21  # Touching one byte may bring in this many.
_DROP, _PAGE_OUT, _POPULATE_READ, _POPULATE_WRITE = 4, 21, 22, 23  # For madvise.
_IN_PLACE = 0x10 | 0x4000  # MAP_FIXED and MAP_NORESERVE, for mmap.
_PRESENT, _SWAPPED, _OF_A_FILE = (np.uint64(1 << bit) for bit in (63, 62, 61))  # In /proc/self/pagemap.
_SAMPLE_EVERY = 0.002  # Seconds.
_WEIGHT_FILE = rb"(\.safetensors|/blobs/[0-9a-f/]+)$"  # Hugging Face's cache names a file by its hash.


class DiskFailed(Error, OSError):
    """A file that holds tensors can't be read or written."""


class File(mmap.mmap):
    """A mapped file of dlnb's own. It has no name, so it lasts just as long as a tensor uses it, even after a kill."""

    start: int
    descriptor: int
    folder: Path
    is_inherited = False  # This is a forked child, whose writes must stay its own.
    has_children = False  # A forked child may still read what this process has freed.


class Mapping(NamedTuple):
    start: int
    stop: int
    file: File | None  # None for a file of the user's, as from_pretrained maps it. Writes don't reach such a file.


_files: dict[int, weakref.ref[File]] = {}
_foreign = weakref.WeakKeyDictionary[Any, Mapping | None]()  # By storage.


def map_file(descriptor: int, size: int, folder: Path) -> File:
    """Takes over `descriptor`."""
    file = File(descriptor, size)
    file.start, file.descriptor, file.folder = ctypes.addressof(ctypes.c_char.from_buffer(file)), descriptor, folder
    weakref.finalize(file, os.close, descriptor)
    key = id(file)
    _files[key] = weakref.ref(file, lambda _: _files.pop(key))
    return file


def mapped_bytes() -> int:
    return sum(map(len, _own_files()))


def forget(storage: Any) -> None:
    """Call this when a storage has got other memory."""
    _foreign.pop(storage, None)


def is_plain(tensor: Tensor) -> bool:
    """Whether the tensor has ordinary memory of its own on the CPU."""
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return (
        tensor.is_cpu and tensor.layout is torch.strided and not (is_wrapper or tensor.is_nested or tensor.is_quantized)
    )


def mapping_of(tensor: Tensor) -> Mapping | None:
    if not (SUPPORTED and is_plain(tensor)) or (storage := tensor.untyped_storage()).nbytes() == 0:
        return None
    address = storage.data_ptr()
    for file in _own_files():
        if file.start <= address < file.start + len(file):
            return None if file.is_inherited else Mapping(file.start, file.start + len(file), file)
    if storage.resizable():
        return None
    if storage not in _foreign:
        _foreign[storage] = next((each for each in _foreign_mappings(b"") if each.start <= address < each.stop), None)
    return _foreign[storage]


def own_file(tensor: Tensor) -> File | None:
    return found.file if (found := mapping_of(tensor)) else None


def is_in_a_file(tensor: Tensor) -> bool:
    """Whether all of the tensor can be released. A page of a user's file that was written to can't."""
    if (found := mapping_of(tensor)) is None or found.file:
        return bool(found)
    states = _page_states(*_extent(tensor, mmap.PAGESIZE))
    return not ((states & (_PRESENT | _SWAPPED) > 0) & (states & _OF_A_FILE == 0)).any()


def release(tensor: Tensor) -> None:
    if found := mapping_of(tensor):
        start, stop = _extent(tensor, _HUGE_PAGE)
        _release(found._replace(start=max(start, found.start), stop=min(stop, found.stop)))


def release_weight_files() -> None:
    """Releases the pages of the safetensors files that the user has loaded."""
    for mapping in _foreign_mappings(_WEIGHT_FILE):
        _release(mapping)


def load(tensor: Tensor, to_write: bool = False) -> None:
    """Brings the pages in. If the disk fails, this raises an error, where touching them would end the process."""
    if found := mapping_of(tensor):
        code = _advise(*_extent(tensor, mmap.PAGESIZE), _POPULATE_WRITE if to_write else _POPULATE_READ)
        if code in (errno.EFAULT, errno.EIO):  # Linux before 5.14 gives EINVAL.
            where = f"in {found.file.folder}" if found.file else "that the model was loaded from"
            raise DiskFailed(f"A file {where} can no longer be {'written' if to_write else 'read'}.")


def pieces(tensor: Tensor) -> Iterator[Tensor]:
    """The tensor's entries in order, in flat pieces. Each piece is released when the next is asked for."""
    whole = tensor.detach().view(-1) if tensor.is_contiguous() else tensor
    return (part.reshape(-1) for part in _rows(whole))


def in_parts(tensor: Tensor) -> Iterator[Tensor]:
    """Views that cover the tensor: itself, or else slices of its rows, each released when the next is asked for."""
    return _rows(tensor) if mapping_of(tensor) and tensor.dim() else iter([tensor])


def _rows(tensor: Tensor) -> Iterator[Tensor]:
    for part in tensor.detach().split(max(1, len(tensor) * PIECE // (tensor.nbytes or 1))):
        load(part)
        try:
            yield part
        finally:
            release(part)


def span(tensor: Tensor) -> int:
    """The bytes from the tensor's first entry to its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


def resident() -> int:
    """The bytes of all mapped files that are in this process's memory, libraries included."""
    return int(_process(os.getpid()).memory_info().shared)


class Pager:
    """While it runs, releases the mapped pages whenever there are more than `allowance` bytes of them.

    That keeps any code within the budget, such as a callback that reads every weight.
    """

    def __init__(self, allowance: int) -> None:
        self.allowance = allowance
        self._others = resident()  # The pages of libraries. Another thread may ask for `in_memory` at once.

    def in_memory(self) -> int:
        return max(0, resident() - self._others)

    @contextmanager
    def running(self) -> Iterator[None]:
        done = threading.Event()
        thread = threading.Thread(None, self._watch, "dlnb-pager", (done,), daemon=True)
        self._release_all()
        try:
            thread.start()
            yield
        finally:
            done.set()
            if thread.ident:
                thread.join()

    def _watch(self, done: threading.Event) -> None:
        while not done.wait(_SAMPLE_EVERY):
            if self.in_memory() > self.allowance:
                self._release_all()

    def _release_all(self) -> None:
        for file in _own_files():
            if not file.is_inherited:
                _advise(file.start, file.start + len(file), _DROP)
        # Another thread may be writing to a page of a user's file, and only this advice would keep that page.
        storages = [reference() for reference in _foreign.keyrefs()]
        for mapping in {each for storage in storages if storage is not None and (each := _foreign.get(storage))}:
            _advise(mapping.start, mapping.stop, _PAGE_OUT)
        # Libraries' code comes in slowly. Any more is what another thread has mapped since the release.
        self._others = min(resident(), self._others + _HUGE_PAGE)


_process = cache(psutil.Process)


def _own_files() -> list[File]:
    return [file for reference in list(_files.values()) if (file := reference()) is not None]


def _foreign_mappings(pattern: bytes) -> Iterator[Mapping]:
    if os.access("/proc/self/pagemap", os.R_OK):
        for line in Path("/proc/self/maps").read_bytes().splitlines():
            span, modes, *_, path = (*line.split(maxsplit=5), b"")[:6]
            is_file = path.startswith(b"/") and not path.startswith(b"/dev/") and modes.endswith(b"p")
            if is_file and re.search(pattern, path.removesuffix(b" (deleted)")):
                start, stop = (int(each, 16) for each in span.split(b"-"))
                yield Mapping(start, stop, None)


def _extent(tensor: Tensor, unit: int) -> tuple[int, int]:
    """The addresses that the tensor spans, rounded outwards to multiples of `unit`."""
    start, stop = tensor.data_ptr(), tensor.data_ptr() + span(tensor)
    return (start // unit * unit, -(-stop // unit) * unit) if tensor.numel() else (0, 0)


def _release(mapping: Mapping) -> None:
    start, stop, file = mapping
    if file or start >= stop:
        _advise(start, max(start, stop), _DROP)
        return
    # In a user's file, a page that was written to exists only in memory.
    unwritten = _page_states(start, stop) & (_PRESENT | _OF_A_FILE) == _PRESENT | _OF_A_FILE
    edges = start + mmap.PAGESIZE * np.flatnonzero(np.diff(unwritten, prepend=False, append=False))
    for first, last in edges.reshape(-1, 2).tolist():
        _advise(first, last, _DROP)


def _page_states(start: int, stop: int) -> np.ndarray:
    with Path("/proc/self/pagemap").open("rb", buffering=0) as table:
        found = os.pread(table.fileno(), (stop - start) // mmap.PAGESIZE * 8, start // mmap.PAGESIZE * 8)
    return np.frombuffer(found, np.uint64)


def _advise(start: int, stop: int, advice: int) -> int:
    """Returns the error's number, or 0. Unlike `mmap.madvise`, it lets other threads run while the disk is read."""
    failed = _libc().madvise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), advice)
    return ctypes.get_errno() if failed else 0


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def _make_private() -> None:
    """A forked child, such as a loader's worker, keeps its tensors, and its writes no longer reach the files."""
    for file in _own_files():
        with suppress(ValueError):  # It is closed.
            if not file.is_inherited:
                file.is_inherited, access = True, mmap.PROT_READ | mmap.PROT_WRITE
                where = ctypes.c_void_p(file.start), ctypes.c_size_t(len(file))
                _libc().mmap(*where, access, mmap.MAP_PRIVATE | _IN_PLACE, file.descriptor, ctypes.c_long(0))


def _note_child() -> None:
    for file in _own_files():
        file.has_children = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_make_private, after_in_parent=_note_child)
