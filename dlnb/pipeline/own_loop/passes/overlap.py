"""Runs a micro-batch's backward pass beside the next one's forward pass, if nothing can tell the difference.

One micro-batch runs in turn first, and is watched. Later, whatever reads a gradient or changes a layer waits for the
backward passes that are under way.
"""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, cast

from torch import Tensor, nn

from dlnb.core.errors import Unusable
from dlnb.core.patches import Patches
from dlnb.pipeline.common import autograd_graphs
from dlnb.pipeline.common.torch_internals import RANDOM_OPS, base_of, module_hooks, version_of, weight_hooks
from dlnb.pipeline.common.trees import tensors
from dlnb.pipeline.model import outside_state
from dlnb.pipeline.model.attributes import Snapshot, plain
from dlnb.pipeline.model.buffers import Buffers
from dlnb.pipeline.own_loop.passes.turns import Flight, Turns
from dlnb.pipeline.own_loop.placement.arrangement import Arrangement
from dlnb.pipeline.rng import per_thread

_OVERWRITTEN = (
    "A weight was changed between two micro-batches, while the earlier one's backward pass was still running. "
    "The step's gradients are wrong, and were not applied. Use `stages=1`."
)
_BESIDE = (
    "dlnb: this backward pass ran beside the next micro-batch. If your code overwrites its tensors, use `stages=1`."
)
_MOST_INPUTS = 256


class _Here(threading.local):
    in_model = False
    is_ours = False


class Overlap:
    def __init__(self, arrangement: Arrangement, turns: Turns, cleanup: ExitStack, note: Callable[[str], None]) -> None:
        self._accumulating = False
        self.here = _Here()
        self._arrangement, self._turns, self._cleanup, self._note = arrangement, turns, cleanup, note
        self._reason: str | None = None  # Why the stages take turns. Empty if they needn't, and None if not known yet.
        self._watched: Callable[[], str] | None = None
        self._seen = ""  # What has happened while a micro-batch was watched.
        self._inputs: list[weakref.ref[Tensor]] = []  # Those of the latest calls.
        self._has_hook = False
        self._parts: set[nn.Module] = set()
        self._under_way: deque[Future[None]] = deque()
        self._threads: ThreadPoolExecutor | None = None

    @contextmanager
    def micro_batch(self, is_last: bool) -> Iterator[None]:
        """An adapter calls its framework's backward inside. After the last micro-batch comes an update."""
        try:
            self._accumulating = not is_last
            yield
        finally:
            self._accumulating = False

    def note_inputs(self, given: list[Tensor]) -> None:
        if self._reason is None and len(self._arrangement.devices) > 1:
            self._inputs = [*self._inputs[-_MOST_INPUTS:], *map(_weak_base, given)]

    def run(self, backward: Callable[[], None], roots: Any) -> None:
        arrangement, has_hook, self._has_hook = self._arrangement, self._has_hook, False
        if has_hook and self._threads and not self._reason:
            self._decide("a tensor has a hook that runs in the backward pass")
        if self._reason == "" and not arrangement.offload and (self._accumulating or self._under_way):
            self._submit(backward)
            if not self._accumulating:
                self.finish()
            return
        self.finish()
        with self.unwatched():
            begins = self._reason is None and not self._watched and self._accumulating and len(arrangement.devices) > 1
            needed = [*self._inputs, *map(_weak_base, autograd_graphs.saved(tensors(roots)))] if begins else []
            backward()
            if self._watched:
                self._decide(self._seen or self._watched())
            elif begins:
                self._watch([each for reference in needed if (each := reference()) is not None])

    def finish(self) -> None:
        """Waits for the backward passes that are under way, and raises the error of one that has failed."""
        if self._under_way:
            with self._turns.stepping_out():
                for future in list(self._under_way):
                    future.exception()
            done, self._under_way = self._under_way, deque()
            for future in done:
                future.result()

    def start_over(self) -> None:
        """The layers are others than those that were watched."""
        if self._watched and self._seen:
            self._decide(self._seen)
        elif set(self._all_parts()) != self._parts or self._watched:
            self._reason, self._watched = None, None

    @contextmanager
    def unwatched(self) -> Iterator[None]:
        """Inside, dlnb itself reads gradients."""
        outer, self.here.is_ours = self.here.is_ours, True
        try:
            yield
        finally:
            self.here.is_ours = outer

    def _all_parts(self) -> list[nn.Module]:
        return [part for module in self._arrangement.block_of for part in module.modules()]

    def _watch(self, lasting: list[Tensor]) -> None:
        """`lasting` has the tensors that the backward pass has needed, and that the user's code still holds."""
        parts, weights = self._all_parts(), list(self._arrangement.train_state.weights.values())
        self._parts = set(parts)
        if any(table for part in parts for table in module_hooks(part)[2:]) or any(
            any(weight_hooks(w)) for w in weights
        ):
            self._decide("the model has hooks that run in the backward pass")
        elif any(isinstance(slot.value, list | dict | set | deque) for slot in outside_state.slots(parts)):
            self._decide("a layer or a hook adds to a list or a dict")
        elif self._arrangement.offload or RANDOM_OPS.problem:
            self._decide(RANDOM_OPS.problem or "the plan offloads")
        else:
            self._install()
            attributes, buffers, versions = Snapshot(parts), Buffers(parts), list(map(version_of, weights))
            lasting += (value for part in parts for _, value in plain(part) if isinstance(value, Tensor))
            others = [(weakref.ref(each), version_of(each)) for each in lasting if not isinstance(each, nn.Parameter)]

            def what_changed() -> str:
                if any((each := kept()) is not None and version_of(each) != version for kept, version in others):
                    return "an input or another tensor of the graph is overwritten between micro-batches"
                if versions != list(map(version_of, weights)):
                    return "weights change between micro-batches"
                if buffers.changed():
                    return "a layer changes its buffers in each micro-batch, as BatchNorm does"
                return "a layer changes its attributes in each micro-batch" * attributes.changed()

            self._seen, self._watched = "", what_changed

    def _decide(self, reason: str) -> None:
        self._reason, self._watched = reason, None
        if reason:
            self._note(f"The stages take turns, because {reason}.")

    def _submit(self, backward: Callable[[], None]) -> None:
        assert self._threads
        while self._under_way and (self._under_way[0].done() or len(self._under_way) > self._turns.last):
            if self._under_way[0].exception():
                self.finish()
            self._under_way.popleft()
        weights = list(self._arrangement.train_state.weights.values())
        work = partial(self._fly, backward, per_thread.Generators(), weights, list(map(version_of, weights)))
        self._under_way.append(self._threads.submit(work, self._turns.new_flight()))

    def _fly(self, backward: Callable[[], None], own: Any, weights: list[Tensor], before: Any, flight: Flight) -> None:
        # A recomputation sets the random generators, which the user's thread is drawing from.
        try:
            with self._turns.flying(flight), per_thread.using(own), self.unwatched():
                backward()
        except Exception as error:
            error.add_note(_BESIDE)
            raise
        if before != list(map(version_of, weights)):
            raise Unusable(_OVERWRITTEN)

    def _barrier(self, what: str) -> None:
        if not self.here.is_ours:
            if self._watched:
                self._seen = self._seen or f"{what} between micro-batches"
            self.finish()

    def _install(self) -> None:
        if self._threads:
            return
        patches = self._cleanup.enter_context(Patches())
        patches.enter_context(per_thread.routing())
        per_thread.share_gpus(self._arrangement.devices)
        self._threads = patches.enter_context(ThreadPoolExecutor(len(self._arrangement.given) + 8, "dlnb-backward"))
        patches.callback(self.finish)
        set_attribute, register_hook = nn.Module.__setattr__, Tensor.register_hook

        def hooked(tensor: Tensor, hook: Any) -> Any:
            self._has_hook |= not (self.here.is_ours or getattr(hook, "__module__", "").startswith("dlnb."))
            return register_hook(tensor, hook)

        def using_gradient(use: Any, *args: Any) -> Any:
            self._barrier("a gradient is read")
            return use(*args)

        def using_data(use: Any, *args: Any) -> Any:
            if not self.here.in_model:
                self._barrier("a tensor's `.data` is used")
            return use(*args)

        def set_trained(weight: Tensor, requires_grad: bool = True) -> Tensor:
            if requires_grad != weight.requires_grad:
                self._barrier("a weight or an adapter is switched off")
            return Tensor.requires_grad_(weight, requires_grad)

        def set_on_module(module: nn.Module, name: str, value: Any) -> None:
            if module in self._parts and not _is_same(vars(module).get(name, self), value):
                self._barrier(f"the attribute {name} of a {type(module).__name__} changes")
            set_attribute(module, name, value)

        for name, wrapper in [("grad", using_gradient), ("data", using_data)]:
            own = getattr(Tensor, name)
            patches.put(Tensor, name, property(partial(wrapper, own.__get__), partial(wrapper, own.__set__)))
        patches.wrap(Tensor, "register_hook", hooked)
        patches.put(
            nn.Parameter, "requires_grad", property(cast(Any, Tensor.requires_grad).__get__, cast(Any, set_trained))
        )
        patches.put(nn.Parameter, "requires_grad_", set_trained)
        patches.wrap(nn.Module, "__setattr__", set_on_module)


def _weak_base(tensor: Tensor) -> "weakref.ref[Tensor]":
    return weakref.ref(base_of(tensor))


def _is_same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and type(old) in (int, float, str) and old == new)
