"""Sends one thread's random operators, and no others, to a handler function.

A dispatch mode would take every operator through Python, which costs a transformer layer half a
millisecond. So the random ones get a kernel under a dispatch key that a thread can switch on.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch

from dlnb.pipeline.common.torch_internals import FREE_KEY, RANDOM_OPS, schema

Handler = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]  # Gets the operator and its arguments.

_KEY: Any = None if RANDOM_OPS.problem else RANDOM_OPS.parse_key(FREE_KEY)
_NEVER_DRAWS = "_scaled_dot_product_flash_attention_for_cpu"  # It is tagged as random, and refuses dropout.
_HERE = threading.local()
_INSTALLING = threading.Lock()


@contextmanager
def random_operators(handler: Handler | None) -> Iterator[None]:
    """Inside, this thread's random operators go to `handler`. With None, they run unchanged."""
    if RANDOM_OPS.problem:
        yield
        return
    with _INSTALLING:
        _install()
    outer, _HERE.handler = getattr(_HERE, "handler", None), handler
    try:
        with RANDOM_OPS.including(_KEY):
            yield
    finally:
        _HERE.handler = outer


def set_default_handler(handler: Handler | None) -> None:
    """From now on, sends this thread's random operators to `handler` outside `random_operators`. None ends that."""
    with _INSTALLING:
        _install()
    _HERE.handler = handler
    RANDOM_OPS.set_included(_KEY, handler is not None)


def call_intercepting(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], handler: Handler) -> Any:
    """Call this in a handler. It runs `operator`, and sends the random operators that it calls to `handler`."""
    with RANDOM_OPS.set_excluding(_KEY, False), random_operators(handler):
        return operator.redispatch(_HERE.keys.remove(_KEY), *args, **kwargs)


def device_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.device:
    return torch.device(kwargs.get("device") or next((a.device for a in args if isinstance(a, torch.Tensor)), "cpu"))


def has_generator(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return any(isinstance(item, torch.Generator) for item in (*args, *kwargs.values()))


@cache
def with_generator(operator: Any) -> Any:
    """The overload of `operator` that takes a generator, if it has one."""

    def signature(overload: Any) -> set[tuple[str, str]]:
        return {(argument.name, str(argument.type)) for argument in schema(overload).arguments}

    wanted = signature(operator) | {("generator", "Optional[Generator]")}
    packet = operator.overloadpacket
    overloads = (getattr(packet, name) for name in packet.overloads())
    return next((overload for overload in overloads if signature(overload) == wanted), None)


@cache
def _install() -> list[torch.library.Library]:
    everything, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    everything.fallback(torch.library.fallthrough_kernel, FREE_KEY)
    for name in RANDOM_OPS.operator_names():
        packet, _, overload = name.removeprefix("aten::").partition(".")
        if name.startswith("aten::") and not RANDOM_OPS.has_kernel(name, "CompositeImplicitAutograd"):
            found = RANDOM_OPS.overload(f"aten::{packet}", overload)
            if found and torch.Tag.nondeterministic_seeded in found[2] and packet != _NEVER_DRAWS:
                operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
                aten.impl(operator, partial(_kernel, operator), FREE_KEY, with_keyset=True)
    return [everything, aten]  # The kernels last as long as these do.


def _kernel(operator: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    handler, _HERE.keys = getattr(_HERE, "handler", None), keys
    with RANDOM_OPS.excluding(RANDOM_OPS.key_set(_KEY)):
        return handler(operator, args, kwargs) if handler else operator(*args, **kwargs)
