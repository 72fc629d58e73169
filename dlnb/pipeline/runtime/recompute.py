"""Drops what blocks save for the backward pass, and runs them again when the backward pass asks for it.

The autograd graph is that of the first run, so hooks, custom backward functions and values that leave a block by a
side door all work as in the plain loop. The second run only supplies the saved tensors, and is compared with the first.
"""

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dlnb.core.errors import Unusable
from dlnb.machine.memory import is_out_of_memory
from dlnb.pipeline.common.autograd_graphs import storage
from dlnb.pipeline.common.torch_internals import version_of
from dlnb.pipeline.common.trees import detach, tensors, with_tensors
from dlnb.pipeline.split.blocks import Block

_HERE = threading.local()
_OVERWRITTEN = "A tensor that is needed for gradient computation has been modified by an inplace operation."
_SAMPLED = 4, 16  # About how many entries of each dimension are compared, and how many of the last.


def phase() -> str | None:
    """Whether this thread is "checkpointing", which is a first run, or "recomputing", or neither."""
    return getattr(_HERE, "phase", None)


class Unrepeatable(Unusable):
    """A block's second run is not the same as its first."""

    def __init__(self, block: Block, reason: str) -> None:
        self.block, self.reason = block, f"{block.label} {reason}"
        # `fit` keeps the block's activations instead, so only a user of GPipe sees this.
        super().__init__(f'A stage can\'t be recomputed: {self.reason}. Use `checkpoint="never"`.')


class Comparison(NamedTuple):
    """A few entries of the same tensors in both runs. They are compared later, since that waits for a GPU."""

    block: Block
    first: list[Tensor]
    second: list[Tensor]


class _Enough(BaseException):
    """Ends a second run at the last tensor that it has to supply."""


class _Input(NamedTuple):
    tensor: Tensor
    version: int
    is_overwritten: bool


class _Offloaded(NamedTuple):
    bring_back: Callable[[], Tensor]


Offloader = Callable[[Tensor], Callable[[], Tensor] | None]
_Place = tuple[int, int]  # The numbers of an earlier call and of its output.


class _Slot:
    """Stands in for a tensor in a call's arguments."""

    __slots__ = ("source",)

    def __init__(self, source: _Input | _Offloaded | _Place) -> None:
        self.source = source


class _Saved:
    """What autograd holds in place of a saved tensor."""

    __slots__ = ("__weakref__", "kept", "number")

    def __init__(self, number: int, kept: tuple[Tensor, int] | None) -> None:
        self.number, self.kept = number, kept  # `kept` has the tensor and its version.


@dataclass
class _Call:
    block: Block
    function: Callable[..., Any]
    again: Callable[[], AbstractContextManager[Any]]
    arguments: Any = None
    slots: list[_Slot] = field(default_factory=list)
    saved: int = 0  # How many tensors the segment has saved by the end of this call.
    sampled: int | None = None  # The number of the saved tensor that `samples` is of. None if they are of the outputs.
    samples: list[Tensor] = field(default_factory=list)


class Segment:
    """Calls that are run again together. Of their inputs, only those that no earlier call of the segment made are kept.

    With `complete`, the second run goes to its end, and the outputs are compared. Otherwise it ends at the last saved
    tensor, and the last saved activation of each call is compared.
    """

    def __init__(
        self, comparisons: list[Comparison] | None, complete: bool, draws: Callable[[], int], keeps: bool = False
    ) -> None:
        """`draws()` counts the random operations so far. With `keeps`, the saved tensors stay until `drop`."""
        self._kept = weakref.WeakSet[_Saved]() if keeps else None
        self._comparisons, self._complete, self._draws = comparisons, complete, draws
        self._draws_when_saved = 0
        self._ends_early = False
        self._calls: list[_Call] = []
        self._shapes: list[torch.Size | None] = []
        self._made: dict[int, tuple[weakref.ref[Tensor], int, tuple[int, int]]] = {}
        self._activation: tuple[int, Tensor] | None = None
        self._values: dict[int, tuple[Tensor, int]] = {}

    @property
    def saves_nothing(self) -> bool:
        return not self._shapes

    def run(
        self,
        block: Block,
        function: Callable[..., Any],
        arguments: tuple[tuple[Any, ...], dict[str, Any]],
        again: Callable[[], AbstractContextManager[Any]],
        offload: Offloader | None,
        may_be_overwritten: Callable[[Tensor], bool] = lambda _: True,
    ) -> Any:
        """Calls `function`. `again()` is the context of the second run, which gives it the same state as the first."""
        call, given = _Call(block, function, again), tensors(arguments)
        call.slots = [_Slot(self._source(tensor, offload)) for tensor in given]
        # The block may add to a list or a cache that it is given.
        call.arguments = with_tensors(arguments, map(_placeholder, given), copy_all=True)
        # A block may overwrite its input. It gets the original, so that its caller sees that as in the plain loop.
        pairs = zip(call.slots, given, strict=True)
        copies = [_backup(slot.source) if may_be_overwritten(tensor) else None for slot, tensor in pairs]
        with torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack), _in_phase("checkpointing"):
            result = function(*arguments[0], **arguments[1])
        made, call.saved = tensors(result), len(self._shapes)
        # The next block may overwrite the input too, if this one returns a view of it.
        passes_on = bool(given and made) and storage(made[0]) == storage(given[0])
        for slot, copy in zip(call.slots, copies, strict=True):
            if copy is None or not isinstance(kept := slot.source, _Input):
                continue
            if version_of(kept.tensor) != kept.version or (passes_on and slot is call.slots[0]):
                slot.source = _Input(copy, version_of(copy), True)
        for place, tensor in enumerate(made):
            self._made[id(tensor)] = weakref.ref(tensor), version_of(tensor), (len(self._calls), place)
        if self._comparisons is not None and self._complete:
            call.samples = _samples(made)
        elif self._comparisons is not None and self._activation:
            call.sampled, call.samples = self._activation[0], _samples(self._activation[1:])
        if call.saved > (self._calls[-1].saved if self._calls else 0):
            # RReLU saves an empty tensor, and only then fills it with random numbers.
            self._ends_early = not self._complete and self._draws() == self._draws_when_saved
        self._activation = None
        self._calls.append(call)
        return result

    def drop(self) -> bool:
        """Frees the saved tensors that were kept. Returns False, and keeps them, if an input has been overwritten."""
        sources = [slot.source for call in self._calls for slot in call.slots]
        if any(isinstance(each, _Input) and version_of(each.tensor) != each.version for each in sources):
            return False
        for saved in list(self._kept or ()):
            saved.kept = None
        return True

    def offload_inputs(self, offload: Offloader) -> None:
        for slot in (slot for call in self._calls for slot in call.slots):
            if not isinstance(kept := slot.source, _Input) or isinstance(kept.tensor, nn.Parameter):
                continue
            if version_of(kept.tensor) == kept.version and (bring_back := offload(kept.tensor)):
                slot.source = _Offloaded(bring_back)

    def run_again(self) -> None:
        self._values, made = {}, dict[tuple[int, int], Tensor]()
        last_uses = {slot.source: n for n, call in enumerate(self._calls) for slot in call.slots if _is_made(slot)}
        for number, call in enumerate(self._calls):
            outputs = []
            try:
                with suppress(_Enough), call.again(), torch.enable_grad(), _in_phase("recomputing"):
                    outputs = self._repeat(call, made)
            except Exception as error:
                if is_out_of_memory(error) or isinstance(error, Unrepeatable):
                    raise
                if not (self._ends_early and len(self._values) == len(self._shapes)):  # TorchScript wraps `_Enough`.
                    raise Unrepeatable(call.block, f"fails when it is run again ({type(error).__name__})") from error
            if len(self._values) != call.saved:
                raise Unrepeatable(call.block, "does other work when it is run again")
            if self._comparisons is not None and call.samples:
                second = outputs if call.sampled is None else self._values[call.sampled][:1]
                self._comparisons.append(Comparison(call.block, call.samples, _samples(second)))
            if not self._complete and call.saved == len(self._shapes):
                return
            made |= {(number, place): tensor for place, tensor in enumerate(outputs)}
            made = {key: tensor for key, tensor in made.items() if last_uses.get(key, -1) > number}
            del outputs

    def _source(self, tensor: Tensor, offload: Offloader | None) -> _Input | _Offloaded | _Place:
        reference, version, source = self._made.get(id(tensor), (lambda: None, 0, (0, 0)))
        if reference() is tensor and version == version_of(tensor):
            return source
        if offload and not isinstance(tensor, nn.Parameter) and (bring_back := offload(tensor)):
            return _Offloaded(bring_back)
        return _Input(tensor if isinstance(tensor, nn.Parameter) else detach(tensor), version_of(tensor), False)

    def _repeat(self, call: _Call, made: dict[tuple[int, int], Tensor]) -> list[Tensor]:
        def value(slot: _Slot) -> Tensor:
            if isinstance(source := slot.source, _Offloaded):
                return source.bring_back().requires_grad_().clone()  # The block may overwrite it, but not as a leaf.
            if not isinstance(source, _Input):
                return made[source]
            if version_of(source.tensor) != source.version:
                raise Unrepeatable(call.block, "has an input that is overwritten later")
            return source.tensor.clone() if source.is_overwritten else _fresh(source.tensor)

        def supply(tensor: Tensor) -> None:
            number = len(self._values)
            if number >= call.saved or _shape(tensor) != self._shapes[number]:
                raise Unrepeatable(call.block, "does other work when it is run again")
            self._values[number] = tensor.detach(), version_of(tensor)
            if self._ends_early and number + 1 == len(self._shapes):
                raise _Enough

        def refuse(_: None) -> Tensor:
            raise Unrepeatable(call.block, "leaves a value behind that the model uses later")

        args, kwargs = with_tensors(call.arguments, map(value, call.slots), copy_all=True)
        with torch.autograd.graph.saved_tensors_hooks(supply, refuse):
            return tensors(call.function(*args, **kwargs))

    def _pack(self, tensor: Tensor) -> _Saved:
        if tensor.grad_fn:
            self._activation = len(self._shapes), tensor
        self._shapes.append(_shape(tensor))
        self._draws_when_saved = self._draws()
        if self._kept is None:
            return _Saved(len(self._shapes) - 1, None)
        self._kept.add(saved := _Saved(len(self._shapes) - 1, (tensor.detach(), version_of(tensor))))
        return saved

    def _unpack(self, saved: _Saved) -> Tensor:
        number, kept = saved.number, saved.kept
        if kept:
            if version_of(kept[0]) != kept[1]:
                raise RuntimeError(_OVERWRITTEN)
            return kept[0]
        if number not in self._values:
            if number >= (self._calls[-1].saved if self._calls else 0):
                raise OwnBackward
            self.run_again()
        tensor, version = self._values.pop(number)
        if version_of(tensor) != version:  # The plain loop raises an error for this, and so must the run.
            block = next(call.block for call in self._calls if number < call.saved)
            raise Unrepeatable(block, "overwrites a tensor that its backward pass needs")
        return tensor


class OwnBackward(Exception):
    """A block runs a backward pass of its own before it has returned, so there is nothing to run again yet."""


@contextmanager
def _in_phase(name: str) -> Iterator[None]:
    outer, _HERE.phase = phase(), name
    try:
        # TorchScript fuses operations after their first run, so a second run would save other tensors.
        with torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
            yield
    finally:
        _HERE.phase = outer


def _is_made(slot: _Slot) -> bool:
    return not isinstance(slot.source, _Input | _Offloaded)


def _placeholder(_: Tensor) -> Tensor:
    return torch.empty(0, device="cpu")


def _fresh(tensor: Tensor) -> Tensor:
    """A new leaf, so that a hook that the block puts on its input doesn't stay on the kept tensor."""
    return tensor if isinstance(tensor, nn.Parameter) else detach(tensor)


def _shape(tensor: Tensor) -> torch.Size | None:
    return None if tensor.is_nested else tensor.shape


def _backup(source: _Input | _Offloaded | _Place) -> Tensor | None:
    """A copy of a kept input. An expanded mask would grow by being copied, and can't be overwritten anyway."""
    if not isinstance(source, _Input) or isinstance(tensor := source.tensor, nn.Parameter):
        return None
    if tensor.layout is not torch.strided or tensor.is_nested or 0 in tensor.stride():
        return None
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _samples(found: Sequence[Tensor]) -> list[Tensor]:
    def sample(tensor: Tensor) -> Tensor:
        counts = [*_SAMPLED[:1] * (tensor.dim() - 1), _SAMPLED[1]]
        steps = (slice(None, None, max(1, size // count)) for size, count in zip(tensor.shape, counts, strict=False))
        return tensor.detach()[tuple(steps)].clone()

    return [sample(tensor) for tensor in found if tensor.layout is torch.strided and not tensor.is_nested]
