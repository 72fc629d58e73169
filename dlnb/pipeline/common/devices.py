"""Parses the `devices` argument, and moves a model onto devices and back."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from dlnb.core.errors import BadValue
from dlnb.core.patches import Patches
from dlnb.machine.memory import free_memory
from dlnb.pipeline.common.trees import map_tensors, tensors

CPU = torch.device("cpu")
_MOVED_TO_CPU = "The model is on the CPU now: its own device has no room for it."
_LEFT_ON_DEVICES = "The model stays on the run's devices: RAM has no room for it and the optimizer's state."


def resolve(devices: Any) -> tuple[torch.device, ...]:
    """The `devices` argument: one or several names, GPU numbers or torch devices."""
    if isinstance(devices, str):
        devices = [name.strip() for name in devices.split(",")]
    found = tuple(map(_device, devices if isinstance(devices, Iterable) else [devices]))
    if not found:
        raise BadValue("`devices` is empty. Name a device, or leave `devices` out.")
    return found


def available() -> tuple[torch.device, ...]:
    return tuple(torch.device("cuda", index) for index in range(torch.cuda.device_count())) or (CPU,)


def synchronize(devices: Iterable[torch.device]) -> None:
    for device in set(devices):
        if device.type == "cuda":
            torch.cuda.synchronize(device)


@contextmanager
def compute_threads(count: int) -> Iterator[None]:
    """Sets torch's number of CPU threads inside. The setting is per thread, but is also the default for new threads."""
    before = torch.get_num_threads()
    try:
        if count != before:
            torch.set_num_threads(count)
        yield
    finally:
        if count != before:
            torch.set_num_threads(before)


def threads_each(devices: Sequence[torch.device]) -> int:
    return max(1, torch.get_num_threads() // max(1, sum(device.type == "cpu" for device in devices)))


def _device(name: Any) -> torch.device:
    try:
        number = isinstance(name, int) or (isinstance(name, str) and name.isdigit())
        device = torch.device("cuda", int(name)) if number else torch.device(name)
    except (RuntimeError, TypeError):
        raise BadValue(f"`devices` has {name!r}, which is no device. Write cpu or cuda:0.") from None
    if device.type not in ("cpu", "cuda"):
        raise BadValue(f"`devices` has {device}, and stages run on cpu or cuda.")
    if device.type == "cuda":
        device = torch.device("cuda", device.index or 0)
        if device not in available():
            here = ", ".join(map(str, available()))
            raise BadValue(f"`devices` has {device}, and this machine has only {here}.")
    return device


def own_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in (*module._parameters.items(), *module._buffers.items()):
        if tensor is not None:
            yield name, tensor


def all_tensors(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]


def state_tensors(optimizer: Optimizer, weights: Iterable[Tensor] | None = None) -> list[Tensor]:
    state = optimizer.state
    return tensors([state[weight] for weight in (state if weights is None else weights) if weight in state])


class Placement:
    """Moves weights, buffers and optimizer state in place, so the user's objects stay the same objects."""

    def __init__(self, modules: Iterable[nn.Module], optimizer: Optimizer | None) -> None:
        self._optimizer: Any = optimizer or SimpleNamespace(param_groups=[], state={})
        self._modules: dict[nn.Module, None] = {}
        self._original_devices: dict[tuple[nn.Module, str], torch.device] = {}
        self.include(modules)
        self._patches = Patches()
        self.moved = False
        self.offloaded_state: set[Tensor] = set()  # The weights whose large optimizer state stays on the CPU.

    def include(self, modules: Iterable[nn.Module], home: torch.device | None = None) -> None:
        """At the end, their tensors go to `home`, or else to where they were when they were first included."""
        for part in (part for module in modules for part in module.modules()):
            self._modules[part] = None
            for name, tensor in own_tensors(part):
                self._original_devices[part, name] = home or self._original_devices.get((part, name), tensor.device)

    def place(self, assignment: Iterable[tuple[Iterable[Tensor], torch.device]]) -> None:
        """A tensor that is listed twice goes to the first of its devices."""
        targets: dict[Tensor, torch.device] = {}
        for held, device in assignment:
            for tensor in held:
                targets.setdefault(tensor, device)
        self._move(targets)
        # accelerate's `device_map` replaces `forward` with a function that sends the inputs to a fixed device.
        for part in self._modules if self.moved else ():
            if "_hf_hook" in vars(part) and "_old_forward" in vars(part):
                self._patches.put(part, "forward", part._old_forward)

    def restore(self) -> str:
        """Moves everything back to where it was. If there is no room, returns a sentence on where the model is now."""
        targets = {
            tensor: self._original_devices.get((part, name), next(iter(self._original_devices.values()), CPU))
            for part in self._modules
            for name, tensor in own_tensors(part)
        }
        for places, warning in [(targets, ""), (dict.fromkeys(targets, CPU), _MOVED_TO_CPU)]:
            # Running out of RAM raises no error: the system would kill the kernel, and the trained weights with it.
            to_host = [tensor for tensor, device in places.items() if device == CPU != tensor.device]
            state = (each for each in state_tensors(self._optimizer, to_host) if each.device != CPU)
            needed = sum(tensor.nbytes for tensor in (*to_host, *state))
            if not needed or needed < free_memory():
                with suppress(torch.OutOfMemoryError):
                    self._move(places)
                    if not warning:
                        self._patches.close()
                    return warning
        return _LEFT_ON_DEVICES

    def _move(self, targets: dict[Tensor, torch.device]) -> None:
        groups = {weight: group for group in self._optimizer.param_groups for weight in group["params"]}
        moving = {tensor: device for tensor, device in targets.items() if tensor.device != device}
        self.moved |= bool(moving)
        for tensor, device in moving.items():
            tensor.grad = None
            if scales := getattr(tensor, "quant_state", None):  # bitsandbytes keeps them beside a 4-bit weight.
                scales.to(device)
            relocate(tensor, tensor.detach().to(device))
        # State may be away from a weight that doesn't move, if an earlier plan has offloaded it.
        for tensor, device in targets.items():
            state = self._optimizer.state.get(tensor, {})
            is_away = any(each.dim() and each.device != device for each in tensors(state))
            for key in state if tensor in moving or is_away else ():
                target = state_device(key, groups.get(tensor, {}), CPU if tensor in self.offloaded_state else device)
                state[key] = map_tensors(lambda item: item.to(target), state[key])  # noqa: B023
        for part in self._modules if moving else ():
            if isinstance(part, nn.RNNBase):
                part.flatten_parameters()
            elif hasattr(weight := part._parameters.get("weight"), "SCB"):
                _follow_8_bit_weight(weight, part.state)


def _follow_8_bit_weight(weight: Any, state: Any) -> None:
    """bitsandbytes keeps the weight's values and scales on the weight at first, and on the layer's state later."""
    for holder in (weight, state):
        if getattr(holder, "CB", None) is not None:
            holder.CB, holder.SCB = weight.data, holder.SCB.to(weight.device)


def state_device(key: str, settings: dict[str, Any], device: torch.device) -> torch.device:
    """Fused and capturable optimizers keep the count of steps on the weight's `device`. Others keep it on the CPU."""
    return device if key != "step" or settings.get("fused") or settings.get("capturable") else CPU


def relocate(tensor: Tensor, moved: Tensor) -> None:
    """Gives `tensor` the memory of `moved`, which is on another device."""
    if type(moved) is type(tensor.data):
        with suppress(RuntimeError):  # torch refuses this between some kinds of device.
            tensor.data = moved
            return
    is_weight = isinstance(tensor, nn.Parameter)
    torch.utils.swap_tensors(tensor, nn.Parameter(moved, tensor.requires_grad) if is_weight else moved)


def autocast(device: torch.device, precision: torch.dtype | None) -> AbstractContextManager[Any]:
    if precision is None:
        return nullcontext()
    # No cache: a cached cast of a weight would join the autograd graphs of two chunks.
    return torch.autocast(device.type, precision, cache_enabled=False)
