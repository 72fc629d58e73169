"""Messages between a run's processes. The model's tensors go by number, so that no message drags them along."""

import io
import pickle
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dlnb.pipeline.common.torch_internals import weight_hooks
from dlnb.workers.protocol import pickling


class Shape(NamedTuple):
    """All of a tensor but its values."""

    dtype: torch.dtype
    sizes: tuple[int, ...]
    order: tuple[int, ...]  # Of its axes in memory, so that channels_last stays so.
    requires_grad: bool

    @classmethod
    def of(cls, tensor: Tensor) -> "Shape":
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


def hooks_of(tensor: Tensor) -> tuple[list[Any], list[Any]]:
    """Those on its gradient, and those after its accumulation. No pickle carries them."""
    on_gradient, after_accumulation = weight_hooks(tensor)
    return list(on_gradient.values()), list(after_accumulation.values())


def set_hooks(tensor: Tensor, hooks: list[Any], later_hooks: list[Any]) -> None:
    for table in weight_hooks(tensor):
        table.clear()
    for hook in hooks if tensor.requires_grad else ():
        tensor.register_hook(hook)
    for hook in later_hooks if tensor.requires_grad else ():
        tensor.register_post_accumulate_grad_hook(hook)


class Packer(pickling.Pickler):
    def __init__(self, refer: Callable[[Tensor], Any] | None = None) -> None:
        """`refer` gives what stands for a tensor, or None for one that is to go along."""
        self._file, self._with_code = io.BytesIO(), refer is not None
        if refer:
            self.persistent_id = lambda thing: refer(thing) if isinstance(thing, Tensor) else None
        super().__init__(self._file)

    def pack(self, thing: Any) -> bytes:
        self.dump(thing)
        return self._file.getvalue()

    def reducer_override(self, thing: Any) -> Any:
        if type(thing) is Tensor and is_plain(thing):  # Quicker than torch's way, and a view leaves its storage behind.
            shape = Shape.of(thing)
            content = pickle.PickleBuffer(shape.flatten(thing).cpu().numpy().data)
            return _tensor, (shape, content, thing.is_cuda and self._with_code)
        return super().reducer_override(thing)


def _tensor(shape: Shape, content: bytearray, on_gpu: bool) -> Tensor:
    """One that the user's code kept on a GPU, such as class weights, goes to this rank's."""
    tensor = shape.empty("cpu")
    shape.flatten(tensor).numpy().data[:] = content
    tensor = tensor.cuda() if on_gpu and torch.cuda.is_initialized() else tensor
    return tensor.requires_grad_(shape.requires_grad)


def pack(thing: Any) -> bytes:
    return Packer().pack(thing)


def unpack(body: bytes | bytearray, referred: Mapping[Any, Tensor] | None = None, on_rank: bool = True) -> Any:
    reader = pickling.Unpickler(io.BytesIO(body), on_rank)
    if referred is not None:
        reader.persistent_load = referred.__getitem__  # type: ignore[method-assign]
    return reader.load()
