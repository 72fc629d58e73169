"""Replays a loop's steps on copies, with or without changes, and times them.

A change is a dict of settings, such as {"threads": 4}. The user's loss is code of the cell, so unless the model
returns its own loss, the backward pass starts from fixed random gradients of its outputs.
"""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dlnb.profiler.torch_internals import TREES
from dlnb.profiler.tuning.observed_loop import Call, Model

Settings = dict[str, Any]
_COMPARED = 2**24  # The most entries of weights on which optimizers are compared.
_GRADIENT = 1e-3


class Replay:
    def __init__(self, models: list[Model], optimizers: list[Any], steps: list[list[Call]], compiled: list[bool]):
        self._models = [each.module for each in models]
        self._was_compiled = {id(each.module) for each, flag in zip(models, compiled, strict=True) if flag}
        self.device = next((each.device for each in models if each.device.type != "cpu"), torch.device("cpu"))
        for each in models:
            if all(weight.device.type == "cpu" for weight in each.module.parameters()):  # Lightning moves it back.
                each.module.to(each.device)
            for part, training in zip(each.module.modules(), each.training, strict=False):
                part.training = training
        self._optimizers, self._steps = optimizers, [list(map(_on_its_devices, step)) for step in steps]
        calls = (call for step in self._steps for call in step)
        self._with_gradients = {
            id(call) for call in calls if any(getattr(x, "requires_grad", 0) for x in TREES.leaves(call.inputs))
        }
        self._groups = [(group, dict(group)) for each in optimizers for group in each.param_groups]
        for group, _ in self._groups:  # The weights must not drift, since NaNs and tiny numbers take other times.
            group["lr"] = 0.0
        self._weights = [weight for group, _ in self._groups for weight in group["params"]]
        self._place_state()
        self._compiled: dict[int, Any] = {}
        self._gradients: dict[Any, Tensor] = {}
        self._settings: Settings = {}

    @contextmanager
    def changed(self, settings: Settings) -> Iterator[None]:
        with ExitStack() as stack:
            if threads := settings.get("threads"):
                stack.callback(torch.set_num_threads, torch.get_num_threads())
                torch.set_num_threads(threads)
            if settings.get("tf32"):
                stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
                torch.set_float32_matmul_precision("high")
            if settings.get("channels_last"):
                stack.callback(self._lay_out, torch.contiguous_format)
                self._lay_out(torch.channels_last)
            if settings.get("fused"):
                stack.callback(self._fuse, False)
                self._fuse(True)
            self._settings = settings
            yield

    def parts(self, number: int) -> list[Callable[[], Any]]:
        """What step `number` does, in order."""
        return [*(partial(self._pass, call) for call in self._steps[number % len(self._steps)]), self._update]

    def warm_up(self, every_shape: bool) -> None:
        for number in range(len(self._steps) if every_shape else 1):
            for part in self.parts(number):
                part()

    def seconds(self, first: int, count: int) -> float:
        """The mean time of `count` steps."""
        start = self.now()
        for number in range(first, first + count):
            for part in self.parts(number):
                part()
        return (self.now() - start) / count

    def now(self) -> float:
        for index in range(torch.cuda.device_count()) if self.device.type == "cuda" else ():
            if torch.cuda.memory_reserved(index):
                torch.cuda.synchronize(index)
        return time.perf_counter()

    def result(self) -> tuple[list[Tensor], bool]:
        """A sample of one step's outputs and gradients, and whether the step draws random numbers."""
        buffers = [(each, each.clone()) for model in self._models for each in model.buffers()]
        torch.manual_seed(0)
        before, outputs = self._random_state(), list[Tensor]()
        for call in self._steps[0]:
            outputs += map(_sample, self._pass(call))
        weights = (weight for model in self._models for weight in model.parameters())
        gradients = [_sample(weight.grad) for weight in weights if weight.grad is not None]
        self._clear_gradients()
        for buffer, value in buffers:
            buffer.detach().copy_(value)
        found = [torch.cat(each) for each in (outputs, gradients) if each]
        return found, not torch.equal(before, self._random_state())

    def update_of_weights(self) -> Tensor:
        """What one step of the optimizers changes in some weights. It leaves them and their state as they were."""
        torch.manual_seed(0)
        kept, entries = list[tuple[Any, Any, Tensor, Any]](), 0
        for optimizer in self._optimizers:
            for weight in (each for group in optimizer.param_groups for each in group["params"]):
                if weight.requires_grad and (not kept or entries + weight.numel() < _COMPARED):
                    state = TREES.map_only(Tensor, Tensor.clone, dict(optimizer.state.get(weight, {})))
                    kept.append((optimizer, weight, weight.detach().clone(), state))
                    weight.grad, entries = _GRADIENT * torch.randn_like(weight), entries + weight.numel()
        for group, given in self._groups:
            group["lr"] = float(given["lr"]) or 1e-3  # A schedule may have ended at 0.
        self._update()
        for group, _ in self._groups:
            group["lr"] = 0.0
        found = torch.cat([_sample(weight) for _, weight, _, _ in kept])
        for optimizer, weight, value, state in kept:
            weight.detach().copy_(value)
            optimizer.state[weight] = state
        return found

    def _pass(self, call: Call) -> list[Tensor]:
        module, (args, keywords) = call.module, call.inputs
        if self._settings.get("compile") or id(module) in self._was_compiled:
            if id(module) not in self._compiled:
                self._compiled[id(module)] = torch.compile(module)
            module = self._compiled[id(module)]
        dtype = call.autocast or getattr(torch, self._settings.get("autocast", ""), None)
        if id(call) in self._with_gradients:  # Otherwise the gradient would accumulate in the input.
            args, keywords = TREES.map_only(Tensor, _fresh, (args, keywords))
        if call.with_grad and dtype is None:  # In a small model, even a context that does nothing shows.
            output = module(*args, **keywords)
        else:
            with torch.set_grad_enabled(call.with_grad), torch.autocast(self.device.type, dtype, dtype is not None):
                output = module(*args, **keywords)
        leaves = [output] if isinstance(output, Tensor) else TREES.leaves(_without_wrapper(output))
        found = [each for each in leaves if isinstance(each, Tensor)]
        trained = [each for each in found if each.requires_grad]
        if losses := [each for each in trained if each.numel() == 1]:
            losses[0].backward()
        elif trained:
            trained[0].backward(self._gradient_for(trained[0]))
        return [each for each in found[:2] if each.is_floating_point()]

    def _gradient_for(self, output: Tensor) -> Tensor:
        key = output.shape, output.dtype, output.device
        if key not in self._gradients:
            entries = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
            self._gradients[key] = (_GRADIENT * entries).to(output)
        return self._gradients[key]

    def _update(self) -> None:
        for optimizer in self._optimizers:
            optimizer.step()
        self._clear_gradients()

    def _clear_gradients(self) -> None:
        """Quicker than `zero_grad`, whose time is part of the loop's other time already."""
        for weight in self._weights:
            weight.grad = None

    def _fuse(self, is_on: bool) -> None:
        for group, given in self._groups:
            group["fused"], group["foreach"] = (True, None) if is_on else (given["fused"], given["foreach"])
        self._place_state()

    def _place_state(self) -> None:
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                for weight in group["params"]:
                    for name, value in (state := optimizer.state.get(weight, {})).items():
                        on_host = name == "step" and not (group.get("fused") or group.get("capturable"))
                        if isinstance(value, Tensor):
                            state[name] = value.to("cpu" if on_host else weight.device)

    def _lay_out(self, layout: torch.memory_format) -> None:
        for model in self._models:
            for weight in (each for each in model.parameters() if each.dim() == 4):
                weight.data = weight.data.to(memory_format=layout)
        for state in (each for optimizer in self._optimizers for each in optimizer.state.values()):
            found = [(name, each) for name, each in state.items() if isinstance(each, Tensor) and each.dim() == 4]
            state.update({name: each.to(memory_format=layout) for name, each in found})

    def _random_state(self) -> Tensor:
        return torch.cuda.get_rng_state(self.device) if self.device.type == "cuda" else torch.get_rng_state()


def difference(first: list[Tensor], second: list[Tensor]) -> float:
    """The largest relative difference between two results."""
    if [each.shape for each in first] != [each.shape for each in second]:
        return math.inf
    pairs = zip(first, second, strict=True)
    found = [float((a - b).norm() / a.norm().clamp(min=1e-30)) for a, b in pairs]
    return math.inf if any(map(math.isnan, found)) else max(found, default=0.0)


def _on_its_devices(call: Call) -> Call:
    devices = iter(call.devices)
    call.inputs = TREES.map_only(
        Tensor, lambda each: each.detach().to(next(devices)).requires_grad_(each.requires_grad), call.inputs
    )
    return call


def _fresh(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_().clone() if tensor.requires_grad else tensor


def _without_wrapper(output: Any) -> Any:
    """An output class that torch's trees don't know is read through its attributes."""
    is_known = isinstance(output, Tensor | tuple | list | dict)
    return dict(output) if isinstance(output, dict) else output if is_known else getattr(output, "__dict__", output)


def _sample(tensor: Tensor) -> Tensor:
    entries = (tensor.to_dense() if tensor.is_sparse else tensor).detach().reshape(-1)
    return entries[:: len(entries) // 10_000 | 1].to("cpu", torch.float64).nan_to_num(math.nan, 0, 0)
