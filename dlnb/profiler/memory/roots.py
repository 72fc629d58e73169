"""Collects the variables from which a snapshot of the memory starts."""

import linecache
import math
import re
import sys
import traceback
from dataclasses import dataclass, field
from types import CodeType, FrameType, FunctionType, ModuleType, TracebackType
from typing import Any

from dlnb.profiler.memory.objects import Found, attributes, globals_of, is_a, outputs_of
from dlnb.profiler.source.frames import is_users, variables

TRACEBACK = "the last traceback"


@dataclass
class Roots:
    groups: list[list[Found]]  # Memory that several groups reach counts toward the first.
    is_paused: bool  # Whether the loop stands still. Otherwise a backward pass may be changing graphs and gradients.
    model: Any = None  # The outermost module that is running, or that ran last.
    layer: Any = None  # The innermost module that is running.
    first_node: float = math.inf  # The number of the first autograd node of the model's latest call.
    used: set[str] = field(default_factory=set)  # The global names that the cell may read.


def collect(frames: list[FrameType], own_thread: bool, model: Any = None, output: Any = None) -> Roots:
    """`frames` lead from the cell to where its code is. Before Python 3.13, only their own thread reads them."""
    users = [frame for frame in frames if is_users(frame.f_code.co_filename)]
    main = vars(sys.modules["__main__"])
    spaces = {id(each): each for each in (main, *(frame.f_globals for frame in users))}.values()
    roots = Roots([[found for space in spaces for found in globals_of(space)], outputs_of(main)], own_thread, model)
    roots.used = _names_in_use(users, list(spaces))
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


def _names_in_use(frames: list[FrameType], spaces: list[dict[str, Any]]) -> set[str]:
    """Every word of the running cell, and the names in the user's functions and classes that those words lead to."""
    waiting, found = [name for frame in frames for name in _names_in(frame.f_code)], set[str]()
    for frame in frames:
        if frame.f_code.co_name == "<module>":
            waiting += re.findall(r"\w+", "".join(linecache.getlines(frame.f_code.co_filename)))
    while waiting:
        if (name := waiting.pop()) not in found:
            found.add(name)
            values = (space[name] for space in spaces if name in space)
            for value in (each for each in values if type(each) is not ModuleType):
                kind = value if issubclass(type(value), type) else type(value)
                own = (base for base in kind.__mro__ if vars(base).get("__module__") == "__main__")
                for each in (
                    value,
                    *list(attributes(value).values()),
                    *(x for base in own for x in vars(base).values()),
                ):
                    if type(each) is FunctionType and is_users(each.__code__.co_filename):
                        waiting += _names_in(each.__code__)
    return found


def _names_in(code: CodeType) -> list[str]:
    return [*code.co_names, *(name for each in code.co_consts if type(each) is CodeType for name in _names_in(each))]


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
