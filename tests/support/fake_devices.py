"""Devices cpu:0, cpu:1, ... that compute on the CPU and, like GPUs, refuse an operation across two of them.

Also like GPUs, each has a default generator of its own, a backward pass on them runs in another thread, and they
raise an error when their memory is full.
"""

import sys
import weakref
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import torch
from torch._subclasses import FakeTensor
from torch.utils._pytree import tree_leaves, tree_map_only

from dlnb.pipeline.common import autograd_graphs
from dlnb.pipeline.rng import per_thread, random_ops

_real_to, _real_call = torch.Tensor.to, torch._ops.OpOverload.__call__
_real_backward, _real_default, _real_fork = torch.autograd.backward, per_thread.process_generator, torch.random.fork_rng
_real_attention = torch.nn.functional.scaled_dot_product_attention
_generators = defaultdict(torch.Generator)


capacity = {}  # Bytes, by a device's name. A test may set it.
peak = Counter()
_storages = defaultdict(weakref.WeakSet)


def _allocate(storage, device):
    if device in capacity and storage not in _storages[device]:
        used = sum(each.nbytes() for each in list(_storages[device])) + storage.nbytes()
        if used > capacity[device]:
            raise torch.OutOfMemoryError(f"{device} is out of memory.")
        _storages[device].add(storage)
        peak[device] = max(peak[device], used)


class Placed(torch.Tensor):
    """A real tensor drops the index of a CPU device, and a wrapper keeps it."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, inner, device):
        layout = {"strides": inner.stride(), "storage_offset": inner.storage_offset(), "dtype": inner.dtype}
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, device=device, **layout)
        wrapper.payload = inner
        _allocate(inner.untyped_storage(), str(device))
        return wrapper

    def __repr__(self):
        return f"{self.payload} on {self.device}"

    def tolist(self):
        return self.payload.tolist()

    def cpu(self):
        return self.to("cpu")

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        given = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        devices = {tensor.device for tensor in given if isinstance(tensor, cls) or tensor.dim()}
        if func is torch.ops.aten.copy_.default:  # The one operation that crosses devices.
            devices = {args[0].device}
        if len(devices) > 1:
            raise RuntimeError(f"{func} got tensors on {sorted(map(str, devices))}")
        (device,) = devices
        inner_args, inner_kwargs = tree_map_only(cls, lambda tensor: tensor.payload, (args, kwargs or {}))
        draws = torch.Tag.nondeterministic_seeded in func.tags and not random_ops.has_generator(args, inner_kwargs)
        if draws and (overload := random_ops.with_generator(func)):
            func, inner_kwargs = overload, inner_kwargs | {"generator": _generators[device]}
        with torch._C.DisableTorchFunction():  # A function mode doesn't see what a real device does inside.
            result = _real_call(func, *inner_args, **inner_kwargs)
        if func._schema.is_mutable and result is inner_args[0]:
            return args[0]
        return tree_map_only(torch.Tensor, lambda tensor: cls(tensor, device), result)


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, target):
        ctx.source = tensor.device
        copy = getattr(tensor, "payload", tensor).detach().clone()
        return copy if target.index is None else Placed(copy, target)

    @staticmethod
    def backward(ctx, gradient):
        return gradient.to(ctx.source), None


def to(tensor, *args, **kwargs):
    """Stands in for Tensor.to."""
    named = args[0] if args and isinstance(args[0], str | torch.device) else kwargs.get("device")
    target = torch.device(named or tensor.device)
    if isinstance(tensor, FakeTensor) or target == tensor.device:
        return _real_to(tensor, *args, **kwargs)
    dtype = next((each for each in (*args, kwargs.get("dtype")) if isinstance(each, torch.dtype)), tensor.dtype)
    return _real_to(_Move.apply(tensor, target), dtype)


def call(operator, /, *args, **kwargs):
    """Stands in for an operator's call, so that a traced model's new tensors land where it asks."""
    result, device = _real_call(operator, *args, **kwargs), kwargs.get("device")
    return (
        Placed(result, device)
        if type(result) is torch.Tensor and getattr(device, "index", None) is not None
        else result
    )


def factory(make):
    """Stands in for a function such as torch.arange, so that the new tensor lands where the model asks."""

    def placed(*args, **kwargs):
        device = torch.device(kwargs.get("device") or "cpu")
        if device.index is None or torch.compiler.is_compiling():
            return make(*args, **kwargs)
        result = make(*args, **kwargs)
        return result if isinstance(result, Placed) else Placed(result, device).requires_grad_(result.requires_grad)

    return placed


def attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
    """Stands in for scaled_dot_product_attention, which would make its causal mask on the plain CPU."""
    if is_causal:
        attn_mask = torch.ones(query.shape[-2], key.shape[-2], dtype=torch.bool, device=query.device).tril()
    return _real_attention(query, key, value, attn_mask, dropout_p, **options)


def backward(roots, *args, **kwargs):
    """Stands in for torch.autograd.backward. Python's thread-local state doesn't reach a GPU's thread."""
    if torch.autograd.is_multithreading_enabled() and any(isinstance(root, Placed) for root in tree_leaves(roots)):
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(_real_backward, roots, *args, **kwargs).result()
    return _real_backward(roots, *args, **kwargs)


def default_generator(device):
    return _real_default(device) if device.index is None else _generators[device]


class _States:
    """What torch.utils.checkpoint uses of torch.cuda, which dlnb routes by thread, for the devices' generators."""

    @staticmethod
    def get(*args):
        devices = list({each.device for each in tree_leaves(args) if isinstance(each, Placed)})
        return devices, [per_thread.default_generator(device).get_state() for device in devices]

    @staticmethod
    def set(devices, states, **_):
        for device, state in zip(devices, states, strict=True):
            per_thread.default_generator(device).set_state(state)

    @staticmethod
    @contextmanager
    def fork(devices, **_):
        states = [per_thread.default_generator(device).get_state() for device in devices]
        with _real_fork(devices=[]):
            try:
                yield
            finally:
                _States.set(devices, states)


def swap_tensors(first, second):
    """A move between real devices assigns to `.data`, which works while an old graph still holds the weight."""
    first.__class__, second.__class__ = second.__class__, first.__class__
    first.__dict__, second.__dict__ = second.__dict__, first.__dict__
    torch._C._swap_tensor_impl(first, second)


def install(monkeypatch):
    for name, empty in [("capacity", {}), ("peak", Counter()), ("_storages", defaultdict(weakref.WeakSet))]:
        monkeypatch.setattr(sys.modules[__name__], name, empty)
    for name in ("arange", "empty", "full", "ones", "rand", "randn", "tensor", "zeros"):
        monkeypatch.setattr(torch, name, factory(getattr(torch, name)))
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", attention)
    monkeypatch.setattr(torch.autograd, "backward", backward)
    monkeypatch.setattr(per_thread, "process_generator", default_generator)
    monkeypatch.setattr(torch.cpu, "_initialized", True, raising=False)
    monkeypatch.setattr("torch.utils.checkpoint.get_device_states", _States.get)
    monkeypatch.setattr("torch.utils.checkpoint.set_device_states", _States.set)
    monkeypatch.setattr("torch.utils.checkpoint.DefaultDeviceType._default_device_type", "cpu")
    monkeypatch.setattr(torch.random, "fork_rng", _States.fork)
    monkeypatch.setattr(torch.Tensor, "to", to)
    monkeypatch.setattr(torch._ops.OpOverload, "__call__", call)
    # A move to a fake device swaps the tensor's insides, which the weak references of a finished trace would block.
    monkeypatch.setattr(torch.utils, "weakref", SimpleNamespace(getweakrefs=lambda _: []))
    # A real move is one of torch's own operations.
    is_custom = autograd_graphs.is_custom
    monkeypatch.setattr(autograd_graphs, "is_custom", lambda node: is_custom(node) and node.name() != "_MoveBackward")
