"""Pickles messages between a run's processes. The model's tensors are replaced by numbers, and are sent separately."""

import io
import pickle
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dlnb.pipeline.common.torch_internals import weight_hooks
from dlnb.workers.protocol import pickling


class TensorMeta(NamedTuple):
    """Everything about a tensor except its values."""

    dtype: torch.dtype
    sizes: tuple[int, ...]
    order: tuple[int, ...]  # The order of the axes in memory, which preserves channels_last.
    requires_grad: bool

    @classmethod
    def of(cls, tensor: Tensor) -> "TensorMeta":
        axes = range(tensor.dim())
        order = axes if tensor.is_contiguous() else sorted(axes, key=lambda axis: -tensor.stride()[axis])
        return cls(tensor.dtype, tuple(tensor.shape), tuple(order), tensor.requires_grad)

    def flatten(self, tensor: Tensor) -> Tensor:
        values = tensor.detach().resolve_conj().resolve_neg().permute(self.order).contiguous()
        return values.as_strided((values.numel(),), (1,)).view(torch.uint8)

    def empty(self, device: torch.device | str) -> Tensor:
        return torch.empty_permuted(self.sizes, self.order, dtype=self.dtype, device=device)


def is_plain(tensor: Any) -> bool:
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)
    )


def hooks_of(tensor: Tensor) -> list[list[Any]]:
    """Returns the tensor's gradient hooks and its post-accumulate hooks, which pickling leaves out."""
    return [list(table.values()) for table in weight_hooks(tensor)]


def set_hooks(tensor: Tensor, on_gradient: list[Any], after_accumulation: list[Any]) -> None:
    for table in weight_hooks(tensor):
        table.clear()
    for hook in on_gradient if tensor.requires_grad else ():
        tensor.register_hook(hook)
    for hook in after_accumulation if tensor.requires_grad else ():
        tensor.register_post_accumulate_grad_hook(hook)


class Packer(pickling.Pickler):
    def __init__(self, refer: Callable[[Tensor], Any] | None = None) -> None:
        """`refer` returns the number that replaces a tensor, or None if the tensor is to be pickled."""
        self._file, self._with_code = io.BytesIO(), refer is not None
        if refer:
            self.persistent_id = lambda thing: refer(thing) if isinstance(thing, Tensor) else None
        super().__init__(self._file)

    @classmethod
    def numbering(cls, found: dict[Tensor, int]) -> "Packer":
        """A packer that leaves out every plain tensor, and collects those tensors in `found`."""
        return cls(lambda tensor: found.setdefault(tensor, len(found)) if is_plain(tensor) else None)

    def pack(self, thing: Any) -> bytes:
        self.dump(thing)
        return self._file.getvalue()

    def reducer_override(self, thing: Any) -> Any:
        # This is quicker than torch's pickling, and sends a view without the rest of its storage.
        if type(thing) is Tensor and is_plain(thing):
            shape = TensorMeta.of(thing)
            content = pickle.PickleBuffer(shape.flatten(thing).cpu().numpy().data)
            return _tensor, (shape, content, thing.is_cuda and self._with_code)
        return super().reducer_override(thing)


def _tensor(shape: TensorMeta, content: bytearray, on_gpu: bool) -> Tensor:
    """A tensor that the user's code kept on a GPU, such as class weights, goes to this rank's GPU."""
    tensor = shape.empty("cpu")
    shape.flatten(tensor).numpy().data[:] = content
    tensor = tensor.cuda() if on_gpu and torch.cuda.is_initialized() else tensor
    return tensor.requires_grad_(shape.requires_grad)


def pack(thing: Any) -> bytes:
    return Packer().pack(thing)


def first_unpicklable(named: Iterable[tuple[str, Any]], refer: Callable[[Tensor], Any]) -> str | None:
    """The name of the first value that can't be packed, for an error message."""
    for name, value in named:
        try:
            Packer(refer).pack(value)
        except Exception:
            return name
    return None


def unpack(body: bytes | bytearray, referred: Mapping[Any, Tensor] | None = None, on_rank: bool = True) -> Any:
    reader = pickling.Unpickler(io.BytesIO(body), on_rank)
    if referred is not None:
        reader.persistent_load = referred.__getitem__  # type: ignore[method-assign]
    return reader.load()
