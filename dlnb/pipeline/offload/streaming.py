"""Brings each block's weights to its device just before the block runs, and lets go of them after it.

On a CPU the weights are tensors over files, so only their pages come and go. A GPU gets copies, which stand in the
modules in place of the weights while the block runs.
"""

import itertools
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dlnb.pipeline.common import pages
from dlnb.pipeline.common.autograd_graphs import storage
from dlnb.pipeline.common.devices import CPU, state_tensors
from dlnb.pipeline.common.torch_internals import version_of
from dlnb.pipeline.common.trees import tensors
from dlnb.pipeline.offload import transfers
from dlnb.pipeline.offload.gradients import OffloadedGradients
from dlnb.pipeline.offload.late_updates import LateUpdates
from dlnb.pipeline.offload.tiers import Tiers, is_large
from dlnb.pipeline.split.blocks import Block

_DATA = Tensor.data  # Taken now, since `overlap.py` may wrap it.
Copies = dict[Tensor, Tensor]  # By weight. Empty on a CPU.


class Streaming:
    """What lasts for a whole run."""

    def __init__(self, tiers: Tiers, cleanup: ExitStack) -> None:
        self.tiers, self.gradients, self.updates = tiers, OffloadedGradients(tiers), LateUpdates(tiers)
        self.reader = ThreadPoolExecutor(1, "dlnb-prefetch")
        self.copies = weakref.WeakSet[Any]()  # The storages of the weights' copies.
        for close in (self.reader.shutdown, self.gradients.close, self.updates.close):
            cleanup.callback(close)

    def is_copy(self, tensor: Tensor) -> bool:
        return tensor.layout is torch.strided and tensor.untyped_storage() in self.copies


class Stream:
    """One pass over a batch, or several in turn. Each stage has one block at hand, and the next on its way."""

    def __init__(
        self,
        streaming: Streaming,
        blocks: tuple[Block, ...],
        stage_of: list[int],
        devices: list[torch.device],
        holds_gradients: bool,
    ) -> None:
        """`stage_of` and `devices` have an entry for each block.

        With `holds_gradients`, all chunks go through one block before the next, and its gradients leave only then.
        """
        self.streaming, self._tiers, self._holds_gradients = streaming, streaming.tiers, holds_gradients
        self._at_hand: dict[int, tuple[int, Copies]] = {}  # By stage.
        self._coming: dict[int, tuple[int, Future[Copies]]] = {}
        self._inputs = itertools.count()
        self._trains = self._in_backward = False
        self.use(blocks, stage_of, devices)

    def use(self, blocks: tuple[Block, ...], stage_of: list[int], devices: list[torch.device]) -> None:
        """Call this after `finish` when tensors have moved."""
        self._blocks = blocks
        self._stage_of, self._devices = stage_of, devices
        self._all = [list[Tensor](block.module.parameters()) for block in blocks]
        self._offloaded = [[weight for weight in each if weight in self._tiers.weights] for each in self._all]

    def finish(self) -> None:
        """Lets go of the weights that are at hand or on their way."""
        if self._at_hand or self._coming:
            self.streaming.reader.submit(lambda: None).result()
        for stage in list(self._at_hand):
            self._let_go(stage)
        self._coming, self._inputs = {}, itertools.count()

    def mode(self) -> "WeightWatch | None":
        """The function mode for the model's code, if it needs one."""
        has_copies = self._trains and set(self._tiers.weights.values()) - {CPU}
        return WeightWatch(self.streaming) if self.streaming.updates.are_pending or has_copies else None

    @contextmanager
    def running(self, trains: bool) -> Iterator[None]:
        gradients, succeeded, self._trains = self.streaming.gradients, False, trains
        take = partial(gradients.take, hold=self._holds_gradients)
        if trains:
            gradients.begin()
        try:
            with ExitStack() as hooks:
                for weight in self._tiers.weights if trains else ():
                    if weight.requires_grad:
                        hooks.enter_context(weight.register_post_accumulate_grad_hook(take))
                yield
            succeeded = True
        finally:
            self.streaming.reader.submit(lambda: None).result()
            self.finish()
            if trains:
                gradients.end(succeeded)

    def before_backward(self) -> None:
        """The last step's gradients are about to be overwritten."""
        if not self._in_backward:
            self.streaming.updates.finish()
            self.streaming.reader.submit(lambda: None).result()  # It may still hold one of them.
            self._in_backward = True

    def call(
        self, block: Block, function: Callable[..., Any], is_again: Callable[[], bool], /, *args: Any, **kwargs: Any
    ) -> Any:
        """Runs `function`, which runs `block`. `is_again()` says whether this is part of the backward pass."""
        backward = is_again()
        with self._standing_in(block, self._turn_to(block.index, backward), keeps_writes=not backward):
            result = function(*args, **kwargs)
        if not backward and (node := next((each.grad_fn for each in tensors(result) if each.grad_fn), None)):
            # The garbage collector can't see a cycle through autograd's nodes.
            reached, which = weakref.WeakMethod(self._reached), weakref.ref(block)
            node.register_prehook(lambda _: method(which()) if (method := reached()) else None)
        return result

    def weights_of(self, block: Block, *weights: Any) -> list[Any]:
        """`weights` on the block's device, for a caller that doesn't call the block."""
        copies = self._turn_to(block.index, backward=False)
        return [self._tracked(weight, copies[weight]) if weight in copies else weight for weight in weights]

    def offload_input(self, block: Block, tensor: Tensor) -> Callable[[], Tensor] | None:
        """Returns a function that brings the tensor back. None for one that is to stay, such as a shared mask."""
        tiers, device = self._tiers, tensor.device
        if not (tiers.offload and block.index in tiers.offload.inputs and tensor.requires_grad and is_large(tensor)):
            return None
        began, kept = time.perf_counter(), tiers.empty_like(tensor, key=("input", next(self._inputs)))

        def write(source: Tensor, after: Any) -> None:
            with transfers.on_own_stream(device, after):
                tiers.write(transfers.flat(kept), transfers.flat(source))

        def read() -> Tensor:
            with transfers.on_own_stream(device):
                return transfers.to_device(kept, device)

        if device == CPU:
            write(tensor, None)
        else:  # The block may overwrite the tensor while it is being copied.
            written = self.streaming.reader.submit(write, tensor.detach().clone(), transfers.ready(device))
        tiers.waited += time.perf_counter() - began

        def bring_back() -> Tensor:
            began = time.perf_counter()
            if device != CPU:
                written.result()
            found = read() if device == CPU else transfers.hand_over(self.streaming.reader.submit(read).result())
            tiers.waited += time.perf_counter() - began
            return found

        return bring_back

    def _reached(self, block: Any) -> None:
        """The backward pass has come to a block. On a GPU, the weights are needed only if it is recomputed."""
        is_current = block and block.index < len(self._blocks) and self._blocks[block.index] is block
        if is_current and self._devices[block.index] == CPU:
            self._turn_to(block.index, backward=True)

    def _turn_to(self, index: int, backward: bool) -> Copies:
        stage, streaming = self._stage_of[index], self.streaming
        if (at_hand := self._at_hand.get(stage)) and at_hand[0] == index:
            return at_hand[1]
        del at_hand
        self._let_go(stage)
        streaming.gradients.send_held(but=self._offloaded[index])
        streaming.updates.finish(self._all[index])
        began, (coming, future) = time.perf_counter(), self._coming.pop(stage, (None, None))
        if self._devices[index] == CPU:
            self._tiers.budget.make_room((1 + backward) * sum(weight.nbytes for weight in self._offloaded[index]))
            for weight in self._offloaded[index]:
                pages.load(weight)
            copies = {}
        else:
            future = future if future and coming == index else streaming.reader.submit(self._copy, index)
            copies = {weight: transfers.hand_over(copy) for weight, copy in future.result().items()}
        self._at_hand[stage] = index, copies
        later = range(index - 1, -1, -1) if backward else range(index + 1, len(self._all))
        for following in itertools.islice((each for each in later if self._has_work(each)), 1):
            if self._stage_of[following] == stage:
                fetch = self._read_ahead if self._devices[following] == CPU else self._copy
                self._coming[stage] = following, streaming.reader.submit(fetch, following)
        self._tiers.waited += time.perf_counter() - began
        return copies

    def _has_work(self, index: int) -> bool:
        return bool(self._offloaded[index] or self.streaming.updates.gradients_of(self._all[index]))

    def _let_go(self, stage: int) -> None:
        index, _ = self._at_hand.pop(stage, (None, None))
        for weight in () if index is None else self._offloaded[index]:
            pages.release(weight)

    def _read_ahead(self, index: int) -> Copies:
        """Has Linux read what the block and its update will need. Those pages take none of this process's memory."""
        gradients = self.streaming.updates.gradients_of(self._all[index])
        state = state_tensors(self._tiers.train_state.optimizer, gradients)
        for tensor in filter(pages.mapping_of, (*self._offloaded[index], *gradients.values(), *state)):
            for _ in pages.pieces(transfers.flat(tensor)):
                if self._at_hand.get(self._stage_of[index], (None,))[0] == index:  # Too late: it is in use.
                    return {}
        return {}

    def _copy(self, index: int) -> Copies:
        self.streaming.updates.finish(self._all[index], waits=False)
        with transfers.on_own_stream(device := self._devices[index]):
            return {weight: transfers.to_device(weight, device) for weight in self._offloaded[index]}

    def _tracked(self, weight: Tensor, copy: Tensor) -> Tensor:
        gradients, hold = self.streaming.gradients, self._holds_gradients

        def add(gradient: Tensor) -> Tensor | None:
            if gradient.is_sparse or not gradients.is_collecting:
                return gradient.to(CPU)
            # Autograd may pass the same tensor on, and a held one is added to.
            gradients.add(weight, gradient.detach().clone() if hold else gradient.detach(), hold)
            return None

        self.streaming.copies.add((stand_in := _StandIn.apply(weight, [copy], add)).untyped_storage())
        return stand_in  # type: ignore[no-any-return]

    @contextmanager
    def _standing_in(self, block: Block, copies: Copies, keeps_writes: bool) -> Iterator[None]:
        tables: list[Any] = [part._parameters for part in block.module.modules()] if copies else []
        places = [(table, name, weight) for table in tables for name, weight in table.items() if weight in copies]
        stand_ins = {weight: self._tracked(weight, copy) for weight, copy in copies.items()}
        before = {weight: (version_of(each), storage(each)) for weight, each in stand_ins.items()}
        try:
            for table, name, weight in places:
                table[name] = stand_ins[weight]
            yield
        finally:
            for table, name, weight in places:
                table[name] = weight
        for weight, each in stand_ins.items():
            if keeps_writes and before[weight] != (
                version_of(each),
                storage(each),
            ):  # As an embedding's `max_norm` does.
                weight.data.copy_(each.detach().to(CPU))
                copies[weight] = each.detach()
                self._coming.pop(self._stage_of[block.index], None)  # The next block may share the weight.


class _StandIn(torch.autograd.Function):
    """Its result is the copy. `add` takes the gradient, and returns it if autograd is to pass it on to the weight."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, copy: list[Tensor], add: Callable[[Tensor], Tensor | None]) -> Tensor:
        ctx.add = add
        ctx.set_materialize_grads(False)
        return copy[0].detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        return None if gradient is None else ctx.add(gradient), None, None


class WeightWatch(TorchFunctionMode):
    """Finishes a weight's update before code outside its block reads it. Also makes writes to a copy's `.data` show."""

    def __init__(self, streaming: Streaming) -> None:
        super().__init__()
        self._streaming = streaming

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._streaming.updates.before_reading(args, kwargs)
        if getattr(func, "__self__", None) is _DATA and len(args) == 1 and self._streaming.is_copy(args[0]):
            return args[0].detach()
        return func(*args, **(kwargs or {}))

    def before_fast_path(self, layer: nn.Module, value: Tensor) -> None:
        self._streaming.updates.finish(layer.parameters())
