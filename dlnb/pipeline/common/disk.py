"""Makes tensors in files, and moves tensors into and out of them."""

import ctypes
import mmap
import os
import shutil
import tempfile
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import platformdirs
import psutil
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dlnb.core.errors import BadType, BadValue
from dlnb.core.units import format_size
from dlnb.pipeline.common import pages
from dlnb.pipeline.common.pages import DiskFailed
from dlnb.pipeline.common.storages import replace_memory

_SMALLEST_FILE = 2**20
_SPARE = 2**26  # Bytes that are left free on a disk, so that the notebook can still be saved.
_loaded_on = weakref.WeakKeyDictionary[Any, "Disk"]()  # By storage, for tensors that stay in the user's own files.


def default_folder() -> Path:
    home = os.environ.get("DLNB_HOME")
    return Path(home).expanduser() / "offload" if home else platformdirs.user_cache_path("dlnb") / "offload"


def folder_argument(name: str, value: Any) -> Path:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value) or "://" in str(value):
        raise BadType(f"`{name}` must be the path of a folder on a local disk; got {value!r}.")
    return Path(value).expanduser().absolute()


class Disk:
    """Hands out the space of unnamed files in `folder`. `fix` tells the user how to choose another folder."""

    def __init__(self, folder: Path, fix: str) -> None:
        if not pages.SUPPORTED:
            raise BadValue("Only on Linux can dlnb keep weights on disk.")
        self.folder, self._fix, self._lock = folder, fix, threading.RLock()
        self._file: pages.File | None = None
        self._taken = 0
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise BadValue(f"Can't write to the folder {folder} ({error.strerror}). {fix}") from None
        mounts = [each for each in psutil.disk_partitions(all=True) if folder.resolve().is_relative_to(each.mountpoint)]
        mount = max(reversed(mounts), key=lambda each: len(each.mountpoint), default=None)
        if mount and (
            mount.fstype in ("tmpfs", "ramfs", "devtmpfs") or mount.device.startswith(("/dev/zram", "/dev/ram"))
        ):
            raise BadValue(f"The folder {folder} is in RAM, so files there would save no memory. {fix}")

    def require(self, size: int) -> None:
        if size > (free := max(0, shutil.disk_usage(self.folder).free - _SPARE)) + self._untaken():
            raise BadValue(
                f"The disk needs {format_size(size, up=True)} more for the model's tensors, and {self.folder} has "
                f"{format_size(free)} free. Make room there. {self._fix}"
            )

    def reserve(self, size: int) -> None:
        """Sets `size` bytes aside. A write to a mapped file on a full disk would end the process."""
        with self._lock:
            if size <= self._untaken():
                return
            self.trim()
            self.require(size)
            with tempfile.TemporaryFile(dir=self.folder) as opened:
                try:
                    os.posix_fallocate(opened.fileno(), 0, size := _whole_pages(size))
                    self._file = pages.map_file(os.dup(opened.fileno()), size, self.folder)
                except OSError as error:
                    needed = f"{format_size(size, up=True)} in {self.folder}"
                    raise BadValue(f"Can't reserve {needed} ({error.strerror}). {self._fix}") from None
            self._taken = 0

    def trim(self) -> None:
        """Gives back the space that was reserved and not taken."""
        with self._lock:
            if self._file:
                _punch(weakref.ref(self._file), self._taken, self._untaken())
            self._file = None

    def empty(self, size: int) -> Tensor:
        """`size` bytes, which are zero. Their space is given back when no tensor uses it."""
        with self._lock:
            if (whole := _whole_pages(size)) > self._untaken():
                # Files grow with the total, since each takes a descriptor, and there may be only 1,024 of those.
                room = shutil.disk_usage(self.folder).free - _SPARE
                self.reserve(max(whole, min(room // 2, max(_SMALLEST_FILE, pages.mapped_bytes() // 4))))
            assert self._file
            region = memoryview(self._file)[self._taken : self._taken + size]
            weakref.finalize(region, _punch, weakref.ref(self._file), self._taken, whole).atexit = False
            self._taken += whole
        return torch.frombuffer(region, dtype=torch.uint8)

    def take_in(self, tensor: Tensor) -> None:
        """Moves a tensor on the CPU into a file. It stays the same object, and its memory is freed."""
        if not pages.own_file(tensor):
            replace_memory(tensor, self._copy(_bytes(tensor)))

    def _copy(self, source: Tensor) -> Tensor:
        target = self.empty(len(source))
        for piece, part in zip(pages.pieces(source), target.split(pages.PIECE), strict=True):
            if piece.max():  # A weight that is yet to be initialized is mostly zero, as is a new file.
                write(part, piece)
        return target

    def adopt(self, tensor: Tensor) -> None:
        """Like `take_in`, but a tensor over one of the user's files stays there until it has to be written to."""
        if pages.is_in_a_file(tensor):
            _loaded_on[tensor.untyped_storage()] = self
        else:
            self.take_in(tensor)

    @cached_property
    def speed(self) -> float:
        """The bytes a second of the quickest of three short writes. The others may have waited for earlier ones."""
        block, seconds = mmap.mmap(-1, pages.PIECE), []
        block.write(os.urandom(2**20) * (pages.PIECE // 2**20))
        with tempfile.TemporaryFile(dir=self.folder, buffering=0) as file, _failures(self.folder):
            try:
                import fcntl

                fcntl.fcntl(file, fcntl.F_SETFL, os.O_DIRECT)
                is_direct = True
            except OSError:  # Some file systems can't bypass the cache.
                is_direct = False
            for _ in range(3):
                began = time.perf_counter()
                os.pwrite(file.fileno(), block, 0)
                if not is_direct:
                    os.fdatasync(file.fileno())
                seconds.append(time.perf_counter() - began)
        return len(block) / min(seconds)

    def _untaken(self) -> int:
        return len(self._file) - self._taken if self._file and not self._file.is_inherited else 0


def folder_of(tensor: Tensor) -> Path | None:
    """The folder that `on_disk` or an earlier run has chosen for this tensor."""
    found = pages.own_file(tensor) or (_loaded_on.get(tensor.untyped_storage()) if pages.mapping_of(tensor) else None)
    return found.folder if found else None


def to_ram(tensor: Tensor) -> None:
    """The inverse of `Disk.take_in`."""
    if pages.mapping_of(tensor):
        replace_memory(tensor, copy_in_ram(_bytes(tensor)))


def copy_in_ram(tensor: Tensor) -> Tensor:
    if not (tensor.is_contiguous() and pages.mapping_of(tensor)):
        return tensor.detach().clone()
    write(copy := torch.empty_like(tensor, requires_grad=False), tensor)
    return copy


def write(target: Tensor, source: Tensor) -> None:
    """`target.copy_(source)` for a contiguous `target` on the CPU, a piece at a time."""
    file, done, flat = pages.own_file(target), 0, target.detach().view(-1)
    for piece in pages.pieces(source):
        part, done = flat[done : done + len(piece)], done + len(piece)
        if not file:
            part.copy_(piece)
            continue
        # A write through the mapping would first read the old values from the disk.
        piece = piece.to("cpu").to(target.dtype).resolve_conj().contiguous()
        data, offset = memoryview((ctypes.c_char * piece.nbytes).from_address(piece.data_ptr())), part.data_ptr()
        with _failures(file.folder):
            while data:
                count = os.pwrite(file.descriptor, data, offset - file.start)
                data, offset = data[count:], offset + count


class CopyInPieces(TorchFunctionMode):
    """Inside, `load_state_dict` holds only a piece of a mapped tensor in memory, and writes only what differs."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        target, source = cast(Any, (*args, None, None)[:2])
        is_copy = func is Tensor.copy_ and isinstance(source, Tensor) and target.shape == source.shape
        if not (is_copy and (pages.mapping_of(target) or pages.mapping_of(source))):
            return func(*args, **(kwargs or {}))
        if pages.mapping_of(target) and _are_same(target, source):
            return target
        if pages.mapping_of(target) and (disk := _loaded_on.get(target.untyped_storage())):
            disk.take_in(target)
        if pages.is_plain(target) and target.is_contiguous():
            write(target, source)
        else:
            func(*args, **(kwargs or {}))
            pages.release(source)
            pages.release(target)
        return target


def _are_same(first: Tensor, second: Tensor) -> bool:
    if (first.dtype, first.stride()) != (second.dtype, second.stride()) or not pages.is_plain(second):
        return False
    pairs = zip(pages.pieces(first), pages.pieces(second), strict=True)
    return first.data_ptr() == second.data_ptr() or all(torch.equal(*pair) for pair in pairs)


def _bytes(tensor: Tensor) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(tensor.untyped_storage())


def _whole_pages(size: int) -> int:
    return -(-size // mmap.PAGESIZE) * mmap.PAGESIZE


def _punch(reference: "weakref.ref[pages.File]", start: int, size: int) -> None:
    if size and (file := reference()) is not None and not (file.is_inherited or file.has_children):
        with suppress(OSError):  # Not every file system can free a part of a file.
            file.madvise(mmap.MADV_REMOVE, start, size)


@contextmanager
def _failures(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DiskFailed(f"A file in {folder} can no longer be written ({error.strerror}).") from error
