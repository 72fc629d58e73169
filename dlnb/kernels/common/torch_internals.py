"""The private names of torch that counting uses (it uses none of Triton). Calls on arrays must not import this."""

import torch

from dlnb.core.private_names import PrivateNames

# Without these, every call is taken to be recorded, and so goes through the operators, which is right but slower.
# Adding integer weights to `out` is then refused, because the check for overflow can't run in a recorded call.
RECORDING = PrivateNames(
    "torch",
    "tell whether a call is being recorded",
    functorch="torch._C._are_functorch_transforms_active",
    dispatch_mode="torch._C._len_torch_dispatch_stack",
    jit_trace="torch._C._get_tracing_state",
    forward_ad="torch.autograd.forward_ad._current_level",
)

# Without this, a CUDA graph can capture only the calls that can't raise: integer input with `out_of_range="drop"`.
DEVICE_ASSERT = PrivateNames("torch", "check values inside a CUDA graph", assert_async="torch._assert_async")

# torch's own functions, with no wrapper: each small call asks them, and torch.compile recognises them.
_IS_KNOWN = not RECORDING.problem
in_functorch, in_dispatch_mode, in_jit_trace = (
    (RECORDING.functorch, RECORDING.dispatch_mode, RECORDING.jit_trace) if _IS_KNOWN else [lambda: True] * 3
)


def in_forward_ad() -> bool:
    return not _IS_KNOWN or torch.autograd.forward_ad._current_level >= 0
