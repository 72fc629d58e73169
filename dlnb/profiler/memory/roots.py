"""Collects the variables from which a snapshot of the memory starts."""

import math
import sys
import traceback
from dataclasses import dataclass, field
from types import FrameType, TracebackType
from typing import Any

from dlnb.profiler.memory.objects import Found, globals_of, is_a, outputs_of
from dlnb.profiler.source.frames import is_users, variables

TRACEBACK = "the last traceback"


@dataclass
class Roots:
    groups: list[list[Found]]  # Memory that several groups reach counts toward the first.
    is_paused: bool  # Whether the loop stands still. Otherwise a backward pass may be changing graphs and gradients.
    model: Any = None  # The outermost module that is running, or that ran last.
    layer: Any = None  # The innermost module that is running.
    first_node: float = math.inf  # The number of the first autograd node of the model's latest call.
    used: set[str] = field(default_factory=set)  # The global names that the running code reads.


def collect(frames: list[FrameType], own_thread: bool, model: Any = None, output: Any = None) -> Roots:
    """`frames` lead from the cell to where its code is. Before Python 3.13, only their own thread reads them."""
    users = [frame for frame in frames if is_users(frame.f_code.co_filename)]
    main = vars(sys.modules["__main__"])
    spaces = {id(each): each for each in (main, *(frame.f_globals for frame in users))}.values()
    roots = Roots([[found for space in spaces for found in globals_of(space)], outputs_of(main)], own_thread, model)
    roots.used = {name for frame in users for name in frame.f_code.co_names}
    outer, inner = list[Found](), [Found(output, "the model's output", kind="activations", is_inside=True)]
    for frame in frames if own_thread or sys.version_info >= (3, 13) else ():
        found, function = variables(frame), frame.f_code.co_name
        if function in ("forward", "_call_impl") and is_a(found.get("self"), "torch.nn", "Module"):
            roots.model, roots.layer = roots.model if roots.layer is not None else found["self"], found["self"]
        if roots.layer is not None:
            inner += [Found(each, "the running layers", kind="activations", is_inside=True) for each in found.values()]
        elif not frame.f_globals.get("__name__", "").startswith(("dlnb.", "IPython.")):
            outer += [Found(value, name, f"{function}()") for name, value in found.items() if name.isidentifier()]
    outer.sort(key=lambda each: not is_a(each.value, "torch.nn", "Module"))
    running = Found(roots.model, f"the {type(roots.model).__name__}", "the cell", is_inside=True)
    roots.groups += [outer, [running], _in_last_traceback(frames), inner]
    return roots


def _in_last_traceback(running: list[FrameType]) -> list[Found]:
    frames = [frame for frame in last_frames() if frame not in running]
    return [Found(value, TRACEBACK, is_inside=True) for frame in frames for value in variables(frame).values()]


def last_frames() -> list[FrameType]:
    return list(dict.fromkeys(frame for trace in last_tracebacks() for frame, _ in traceback.walk_tb(trace)))


def last_tracebacks() -> list[TracebackType]:
    """Those that Python keeps: of the last error, and of the errors that led to it."""
    error, traces = getattr(sys, "last_value", None), [getattr(sys, "last_traceback", None)]
    while isinstance(error, BaseException) and len(traces) < 10:
        traces.append(error.__traceback__)
        error = error.__cause__ or error.__context__
    return [each for each in traces if each]
