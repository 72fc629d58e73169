"""Gives a tensor other memory, so that its views and the weights that are tied to it follow."""

import gc
import weakref
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from dlnb.pipeline.common import pages
from dlnb.pipeline.common.torch_internals import SWAP_MEMORY, is_shared, users_of

_shown_to_numpy = weakref.WeakKeyDictionary[Any, list[Any]]()
# By shared storage: how many users it had at the last search, and its tensors. One search serves a whole model.
_found = weakref.WeakKeyDictionary[Any, tuple[int, list[weakref.ref[Tensor]]]]()


def replace_memory(tensor: Tensor, memory: Tensor) -> None:
    storage, other = tensor.untyped_storage(), memory.untyped_storage()
    if not hasattr(storage, SWAP_MEMORY):
        for each in _tensors_on_the_storage_of(tensor) if is_shared(tensor) else [tensor]:
            moved = torch.empty(0, dtype=each.dtype, device="cpu")
            each.data = moved.set_(other, each.storage_offset(), each.shape, each.stride())
        _found.pop(storage, None)
        return
    # `numpy()` makes a storage not resizable. If the array still exists, it would point at freed memory.
    if not (storage.resizable() or pages.mapping_of(tensor)) and is_shared(tensor):
        _shown_to_numpy.setdefault(storage, []).append(other)
    getattr(storage, SWAP_MEMORY)(other)
    pages.forget(storage)


def _tensors_on_the_storage_of(tensor: Tensor) -> list[Tensor]:
    storage = tensor.untyped_storage()
    users, known = _found.get(storage, (0, []))
    alive = [each for reference in known if (each := reference()) is not None and each.untyped_storage() is storage]
    if not users or users != users_of(tensor) or len(alive) < len(known):
        _search()
        alive = [each for reference in _found.get(storage, (0, []))[1] if (each := reference()) is not None]
    return [tensor, *(each for each in alive if each is not tensor)]


def _search() -> None:
    """A storage doesn't know its tensors, so only the garbage collector can list them."""
    _found.clear()
    for each in gc.get_objects():
        if issubclass(type(each), Tensor):
            with suppress(Exception):  # Some have no storage, and a subclass, such as a lazy weight, may refuse.
                if pages.is_plain(each) and not (each.is_conj() or each.is_neg()) and is_shared(each):
                    _found.setdefault(each.untyped_storage(), (users_of(each), []))[1].append(weakref.ref(each))
